// The table of kernels that each instruction set fills in, and the plain records that they take.
// This header is compiled under every set of flags, so it holds no code that the linker could merge.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats.h"

namespace drafttree {

constexpr int kGroup = 32;       // Inner indices per step of a matmul. Every width is padded to this.
constexpr int kPanel = 32;       // Output columns per call of a quantized matmul kernel. A float kernel may take fewer.
constexpr int kTileRows = 64;    // The most rows in one such call.
constexpr int kPageTokens = 32;  // Slots in one page of the KV cache.
constexpr int kMostLanes = 16;   // Floats in the widest vector of any instruction set.

constexpr int kSlice = 16;  // Columns of a recurrent state that one walk of the tree updates.

// `softcap` is tanh(x / scale), with the epilogue's scale.
// The last two are gpt-oss's, for an MLP's gate and for its up projection.
enum class Activation { none, silu, relu, gelu, gelu_tanh, sigmoid, softcap, relu2, clamped_swiglu, clamped_plus_one };

// The elementwise work fused into a matmul: out = activation(factor * sum + bias) * scale * multiply + residual.
// Null operands are skipped.
struct Epilogue {
  const float* bias = nullptr;  // [column]
  Activation activation = Activation::none;
  float scale = 1;
  const float* multiply = nullptr;  // Laid out like the output.
  const float* residual = nullptr;  // Laid out like the output.
  float factor = 1;
};

// How a weight lies in memory, and how it is prefetched. Only speed depends on it: see `backends/weight_layout.py`.
struct WeightLayout {
  int streams = 1;        // Far-apart regions that consecutive blocks go to in rotation. A power of two.
  int lead_bytes = 4096;  // How far past the block in hand a matmul prefetches, in each stream.
  bool bf12 = false;      // Whether bf16 weights are compressed to 12 bits: see `bf12.h`.
};

// A compressed bf16 weight whose high byte has no code.
struct Escape {
  int group;       // -1 ends a panel's list.
  uint16_t index;  // Among the values of the block as bf16.
  uint16_t value;
};

// One call of a matmul kernel: rows of activations times one panel of output columns. `weight.h` has the layout.
struct Tile {
  const std::byte* weights;  // The start of the first stream.
  WeightLayout layout;
  size_t stream_bytes;          // The distance between streams.
  size_t first_block;           // The panel's first block, counted over the whole weight.
  const std::byte* superblock;  // For K-quants: the panel's superblock scales.
  const CodeTable* table;       // For non-uniform formats.
  const uint8_t* high_bytes;    // For compressed bf16: the high byte of each of the 16 codes...
  const Escape* escapes;        // ...and the panel's escapes, in the order of their groups.
  const std::byte* inputs;      // [group][row], in the format's encoding
  int rows;
  int groups;
  float* out;  // [rows][panel_columns], with rows `out_stride` apart
  size_t out_stride;
  Epilogue epilogue;
};

// The matmul kernels of one weight format. The format and the instruction set decide how activations are encoded.
// The number of rows never does, so that a row's bits do not depend on the batch.
struct Matmul {
  void (*tile)(const Tile&);
  int panel_columns;
  void (*encode)(const float* row, int groups, std::byte* out, size_t group_stride);
  size_t encoded_bytes;  // Of one group of one row.
  // Quantizes one block from [kGroup][kPanel] values. Null for the formats that we only read.
  void (*quantize)(const float* values, std::byte* block);
  // A benchmark: loops on the tile's multiply-add instruction, with no loads. Returns the number of multiply-adds.
  double (*peak_throughput)(int rounds);
};

enum class CacheType { F32, F16, Int8 };

// One of attention's two products, Q K^T or P V, over one page.
// out[r][c] += sum over i, in order, of left[i / kGroup][r][i % kGroup] * right[i][c]
struct Product {
  const float* left;
  const std::byte* right;  // A page's keys or values.
  CacheType type;
  int rows, inner, columns;
  float* out;                 // [rows][columns]
  bool overwrite;             // Start from zero rather than from `out`.
  const std::byte* prefetch;  // The next `right`.
};

// One step on a slice of a recurrent state. In Mamba-2, `writes` is B, `reads` is C, and `inputs` is dt * x.
// In DeltaNet, `writes` is the key and `inputs` the delta.
// to[n][i] = decay * from[n][i] + writes[n] * inputs[i], and out[i] = the sum over n of reads[n] * to[n][i].
struct Recurrence {
  const float* from;  // [size][kSlice]. It may be `to`.
  float* to;
  float decay;
  const float *inputs, *writes;
  const float* reads;  // Null leaves `out` alone.
  int size;
  float* out;
};

// The kernels of one instruction set. Unless stated, `size` is a multiple of kGroup.
struct Kernels {
  const char* name;
  int lanes;
  Matmul matmul[kFormats];
  // The mean is over `count` values; the rest of `size` is zero padding.
  void (*rms_norm)(const float* row, const float* weight, float epsilon, int count, int size, float* out);
  // Subtracts the mean of `count` values, and leaves the padding zero.
  void (*center)(const float* row, int count, int size, float* out);
  // out = row * scale + plus
  void (*add)(const float* row, float scale, const float* plus, int size, float* out);
  // out = activation(bias + the sum of window[tap] * weights[tap])
  void (*convolve)(const float* const* window, const float* weights, const float* bias, int taps, int size,
                   Activation activation, float* out);
  // out = values * activation(gates)
  void (*gate)(const float* values, const float* gates, int size, Activation activation, float* out);
  void (*recur)(const Recurrence&);
  // Reads a slice of a state, [size][kSlice], with two vectors: by_key[i] = the sum over n of key[n] * state[n][i].
  void (*recall)(const float* state, const float* key, const float* query, int size, float* by_key, float* by_query);
  // The dot product of two vectors of any size.
  float (*dot)(const float* first, const float* second, int size);
  // RoPE: rotates pairs (i, i + half) and scales them. `cos_sin` holds `half` cosines, then `half` sines. Any size.
  void (*rotate)(const float* head, const float* cos_sin, int half, float scale, float* out);
  void (*to_half)(const float* values, int size, uint16_t* out);
  void (*product)(const Product&);
  // For a page's scores, [rows][kPageTokens]: multiplies each column by its scale.
  void (*scale_page)(float* scores, int rows, const float* scales);
  // Sets a score to -inf if its bit is clear in visible[row], unless that is null.
  // Then raises peaks[row][lane] to the scores of that lane.
  void (*mask_page)(float* scores, int rows, const uint32_t* visible, float* peaks);
  // Turns each score into exp(score - shifts[row]), and adds them in order to sums[row][slot % lanes].
  void (*exponentiate_page)(float* scores, int rows, const float* shifts, float* sums);
  float (*maximum)(const float* values, int size);
  // out = exp((values - shift) * scale). Returns their sum.
  float (*exponentiate)(const float* values, int size, float shift, float scale, float* out);
  // values[i] += scale * gumbel(key, ids[i]). A value at or below `floor` may be left as it is.
  void (*add_noise)(float* values, const int* ids, int size, uint64_t key, float scale, float floor);
  // The first index from `start` whose value exceeds `threshold`, or `size`.
  int (*find_above)(const float* values, int start, int size, float threshold);
  // A benchmark: only reads memory, as a matmul with this layout does. `size` is a multiple of 4096.
  uint32_t (*read)(const std::byte* data, size_t size, const WeightLayout& layout);
};

}  // namespace drafttree
