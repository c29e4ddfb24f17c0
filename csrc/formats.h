// The ways in which weights are held. Compiled under every set of flags, so it holds only constants.
#pragma once

namespace drafttree {

// The quantized ones are GGUF's. Their values are kept exactly, and their bytes rearranged: see `ggml_blocks.h`.
// clang-format off
enum class Format {
  F32, F16, BF16,
  Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q6_0,
  Q2_K, Q3_K, Q4_K, Q5_K, Q6_K,
  IQ4_NL, IQ4_XS, MXFP4, NVFP4,
  IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_S, IQ1_M,  // The grid formats: see `grid_blocks.h`.
};
// clang-format on
constexpr int kFormats = int(Format::IQ1_M) + 1;

// How a group's unsigned integer levels become values. `middle` is half of the levels' range.
// K-quants have two tiers of scales: an fp16 `d` and `dmin` per superblock, and a small `scale` and `min` below that.
enum class Scaling {
  None,         // Floats.
  Symmetric,    // scale * (level - middle)
  PowerOfTwo,   // The same, with the scale in bf16, since it may lie outside fp16's range
  Fp8Scale16,   // The same, with a scale in E4M3 for every 16 values
  Affine,       // scale * level + offset
  KScale,       // d * scale * (level - middle), with a signed `scale`
  KScale16,     // The same, with a `scale` for every 16 values
  KScaleMin,    // d * scale * level - dmin * min
  KScaleMin16,  // The same, with four bits of `scale` and of `min` for every 16 values
};

constexpr int kSuperblockGroups = 8;  // Groups in a K-quant's superblock of 256 values.

// The integers that a non-uniform format's 4-bit codes stand for. A level is one of them plus `middle`.
struct CodeTable {
  int level_bits;  // Enough for every level.
  float unit;      // A power of two that multiplies every value.
  signed char values[16];
};

constexpr CodeTable kNonLinear{8, 1, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
constexpr CodeTable kFp4{5, 1, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};  // Twice E2M1's values.
// A grid format's code has three bits for its place in the grid's alphabet, and the sign above them.
constexpr CodeTable kIq3S{8, 1, {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};
constexpr CodeTable kIq3Xxs{8, 0.25f, {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}};
constexpr CodeTable kIq2{8, 0.125f, {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43}};
constexpr CodeTable kIq1{8, 0.125f, {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7}};  // -1, 0 or 1, plus or minus an eighth.

struct FormatInfo {
  const char* name;
  int bits;  // Per value in memory, without the scales.
  Scaling scaling;
  int stored_values, stored_bytes;  // A file holds blocks of this many values in this many bytes.
  CodeTable table = {0, 1, {}};     // With no `level_bits`, the bits are the level itself.
  int grid_bytes = 0;               // The size of a grid format's codebook.
};

constexpr FormatInfo kFormatInfo[kFormats] = {
    {"f32", 32, Scaling::None, 1, 4},
    {"f16", 16, Scaling::None, 1, 2},
    {"bf16", 16, Scaling::None, 1, 2},
    {"q8_0", 8, Scaling::Symmetric, 32, 34},
    {"q4_0", 4, Scaling::Symmetric, 32, 18},
    {"q4_1", 4, Scaling::Affine, 32, 20},
    {"q5_0", 5, Scaling::Symmetric, 32, 22},
    {"q5_1", 5, Scaling::Affine, 32, 24},
    {"q6_0", 6, Scaling::Symmetric, 32, 26},
    {"q2_k", 2, Scaling::KScaleMin16, 256, 84},
    {"q3_k", 3, Scaling::KScale16, 256, 110},
    {"q4_k", 4, Scaling::KScaleMin, 256, 144},
    {"q5_k", 5, Scaling::KScaleMin, 256, 176},
    {"q6_k", 6, Scaling::KScale16, 256, 210},
    {"iq4_nl", 4, Scaling::Symmetric, 32, 18, kNonLinear},
    {"iq4_xs", 4, Scaling::KScale, 256, 136, kNonLinear},
    {"mxfp4", 4, Scaling::PowerOfTwo, 32, 17, kFp4},
    {"nvfp4", 4, Scaling::Fp8Scale16, 64, 36, kFp4},
    {"iq3_s", 4, Scaling::KScale, 256, 110, kIq3S, 512 * 4},
    {"iq3_xxs", 4, Scaling::KScale, 256, 98, kIq3Xxs, 256 * 4},
    {"iq2_s", 4, Scaling::KScale16, 256, 82, kIq2, 1024 * 8},
    {"iq2_xs", 4, Scaling::KScale16, 256, 74, kIq2, 512 * 8},
    {"iq2_xxs", 4, Scaling::KScale, 256, 66, kIq2, 256 * 8},
    {"iq1_s", 4, Scaling::KScale, 256, 50, kIq1, 2048 * 8},
    {"iq1_m", 4, Scaling::KScale16, 256, 56, kIq1, 2048 * 8},
};

// A format's constants at compile time. Its column block (`column_block.h`) is `kUnits` 32-bit units of levels or
// values, and then `kHalves` 16-bit fields of scales or fp16 values.
template <Format F>
struct Traits {
  static constexpr int kBits = kFormatInfo[int(F)].bits;
  static constexpr Scaling kScaling = kFormatInfo[int(F)].scaling;
  static constexpr bool kHasTable = kFormatInfo[int(F)].table.level_bits > 0;
  static constexpr int kLevelBits = kHasTable ? kFormatInfo[int(F)].table.level_bits : kBits;
  static constexpr int kMiddle = kScaling == Scaling::None ? 0 : 1 << (kLevelBits - 1);
  static constexpr bool kHasMin = kScaling == Scaling::KScaleMin || kScaling == Scaling::KScaleMin16;
  static constexpr bool kHasOffset = kHasMin || kScaling == Scaling::Affine;
  static constexpr bool kHasScale16 =
      kScaling == Scaling::Fp8Scale16 || kScaling == Scaling::KScale16 || kScaling == Scaling::KScaleMin16;

  static constexpr int kUnits = F == Format::F16 ? 0 : kBits;
  static constexpr int kHalves = F == Format::F16                                           ? 32
                                 : kScaling == Scaling::None || kScaling == Scaling::KScale ? 0
                                 : kScaling == Scaling::Affine                              ? 2
                                                                                            : 1;
  static constexpr int kColumnBlockBytes = 4 * kUnits + 2 * kHalves;
  // A superblock's 16-bit fields: `d`, and then `dmin` or, for KScale, a byte of `scale` for each group.
  static constexpr int kSuperblockHalves = kHasMin                         ? 2
                                           : kScaling == Scaling::KScale   ? 1 + kSuperblockGroups / 2
                                           : kScaling == Scaling::KScale16 ? 1
                                                                           : 0;
  static constexpr bool kHasSuperblock = kSuperblockHalves > 0;
};

}  // namespace drafttree
