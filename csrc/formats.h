// The ways in which weights are held. Compiled under every set of flags, so it holds only constants.
#pragma once

namespace drafttree {

// The quantized ones are GGUF's. Their values are kept exactly, and their bytes rearranged: see `ggml_blocks.h`.
enum class Format { F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q6_0, Q4_K, Q5_K, Q6_K };
constexpr int kFormats = 12;

// How a group's unsigned integer levels become values. `middle` is half of the levels' range.
// K-quants have two tiers of scales: an fp16 `d` and `dmin` per superblock, and a byte of `scale` and `min` per group.
enum class Scaling {
  None,       // Floats.
  Symmetric,  // scale * (level - middle)
  Affine,     // scale * level + offset
  KScaleMin,  // d * scale * level - dmin * min
  KScale16,   // d * scale * (level - middle), with a signed `scale` for every 16 values
};

constexpr int kSuperblockGroups = 8;  // Groups in a K-quant's superblock of 256 values.

struct FormatInfo {
  const char* name;
  int bits;
  Scaling scaling;
  int stored_values, stored_bytes;  // A file holds blocks of this many values in this many bytes.
};

constexpr FormatInfo kFormatInfo[kFormats] = {
    {"f32", 32, Scaling::None, 1, 4},          {"f16", 16, Scaling::None, 1, 2},
    {"bf16", 16, Scaling::None, 1, 2},         {"q8_0", 8, Scaling::Symmetric, 32, 34},
    {"q4_0", 4, Scaling::Symmetric, 32, 18},   {"q4_1", 4, Scaling::Affine, 32, 20},
    {"q5_0", 5, Scaling::Symmetric, 32, 22},   {"q5_1", 5, Scaling::Affine, 32, 24},
    {"q6_0", 6, Scaling::Symmetric, 32, 26},   {"q4_k", 4, Scaling::KScaleMin, 256, 144},
    {"q5_k", 5, Scaling::KScaleMin, 256, 176}, {"q6_k", 6, Scaling::KScale16, 256, 210},
};

// A format's constants at compile time. Its column block (`ggml_blocks.h`) is `kUnits` 32-bit units of levels or
// values, and then `kHalves` 16-bit fields of scales or fp16 values.
template <Format F>
struct Traits {
  static constexpr int kBits = kFormatInfo[int(F)].bits;
  static constexpr Scaling kScaling = kFormatInfo[int(F)].scaling;
  static constexpr bool kHasSuperblock = kScaling == Scaling::KScaleMin || kScaling == Scaling::KScale16;
  static constexpr int kMiddle = kScaling == Scaling::None ? 0 : 1 << (kBits - 1);
  static constexpr int kUnits = F == Format::F16 ? 0 : kBits;
  static constexpr int kHalves = F == Format::F16              ? 32
                                 : kScaling == Scaling::None   ? 0
                                 : kScaling == Scaling::Affine ? 2
                                                               : 1;
  static constexpr int kColumnBlockBytes = 4 * kUnits + 2 * kHalves;
};

}  // namespace drafttree
