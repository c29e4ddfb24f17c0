// The table of kernels that each instruction set fills in, and the plain records that they take.
// This header is compiled under every set of flags, so it holds no code that the linker could merge.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats.h"

namespace drafttree {

constexpr int kGroup = 32;       // Inner indices per step of a matmul. Every width is padded to this.
constexpr int kPageTokens = 32;  // Slots in one page of the KV cache.

constexpr int kStreams = 4;  // Regions of memory that a matmul reads in rotation. See `weight.h`.

constexpr int kSlice = 16;  // Columns of a Mamba-2 state that one walk of the tree updates.

enum class Activation { none, silu, relu, gelu, gelu_tanh };

// The elementwise work fused into a matmul: out = activation(sum + bias) * scale * multiply + residual.
// Null operands are skipped.
struct Epilogue {
  const float* bias = nullptr;  // [column]
  Activation activation = Activation::none;
  float scale = 1;
  const float* multiply = nullptr;  // Laid out like the output.
  const float* residual = nullptr;  // Laid out like the output.
};

// One call of a matmul kernel: a few rows of activations times one panel of output columns. `weight.h` has the layout.
struct Tile {
  const std::byte* weights;     // The start of the first stream.
  size_t stream_bytes;          // The distance between streams.
  size_t first_block;           // The panel's first block, counted over the whole weight.
  const std::byte* superblock;  // The panel's superblock scales, for K-quants.
  const std::byte* inputs;      // [group][row], in the format's encoding
  int rows;
  int groups;
  const std::byte* prefetch;  // The weights to prefetch, as an address in the first stream.
  size_t prefetch_step;       // Bytes to prefetch per group.
  float* out;                 // [rows][panel_columns], with rows `out_stride` apart
  size_t out_stride;
  Epilogue epilogue;
};

// The matmul kernels of one weight format. The format and the instruction set decide how activations are encoded.
// The number of rows never does, so that a row's bits do not depend on the batch.
struct Matmul {
  void (*tile)(const Tile&);
  int max_rows;
  void (*encode)(const float* row, int groups, std::byte* out, size_t group_stride);
  size_t encoded_bytes;  // Of one group of one row.
  // Quantizes one block from [kGroup][panel_columns] values. Null for the formats that we only read.
  void (*quantize)(const float* values, std::byte* block);
  // A benchmark: loops on the tile's multiply-add instruction, with no loads. Returns the number of multiply-adds.
  double (*peak_throughput)(int rounds);
};

// One of attention's two products, Q K^T or P V, over one page.
// out[r][c] += sum over i, in order, of left[r][i] * right[i][c]. `right` is part of a cache page.
struct Product {
  const float* left;
  size_t left_stride;
  const std::byte* right;
  bool half;  // fp16 rather than fp32
  int rows, inner, columns;
  float* out;
  size_t out_stride;
  bool overwrite;             // Start from zero rather than from `out`.
  const std::byte* prefetch;  // The next `right`.
};

// One Mamba-2 step on a slice of the state. `writes` is B, `reads` is C, and `inputs` is dt * x.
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
  int panel_columns;
  Matmul matmul[kFormats];
  // The mean is over `count` values; the rest of `size` is zero padding.
  void (*rms_norm)(const float* row, const float* weight, float epsilon, int count, int size, float* out);
  // Subtracts the mean of `count` values, and leaves the padding zero.
  void (*center)(const float* row, int count, int size, float* out);
  // out = row * scale + plus
  void (*add)(const float* row, float scale, const float* plus, int size, float* out);
  // out = silu(bias + the sum of window[tap] * weights[tap])
  void (*convolve)(const float* const* window, const float* weights, const float* bias, int taps, int size, float* out);
  // values *= silu(gates)
  void (*gate)(const float* gates, int size, float* values);
  void (*recur)(const Recurrence&);
  // RoPE: rotates pairs (i, i + half) and scales them. `cos_sin` holds `half` cosines, then `half` sines. Any size.
  void (*rotate)(const float* head, const float* cos_sin, int half, float scale, float* out);
  void (*to_half)(const float* values, int size, uint16_t* out);
  void (*product)(const Product&);
  float (*maximum)(const float* values, int size);
  // out = exp((values - shift) * scale). Returns their sum.
  float (*exponentiate)(const float* values, int size, float shift, float scale, float* out);
  // sums[i % lanes] = the sum, in order, of values[i]. `size` is a multiple of `lanes`.
  void (*lane_sums)(const float* values, int size, float* sums);
  // values[i] += scale * gumbel(key, i). A value at or below `floor` may be left as it is.
  void (*add_noise)(float* values, int size, uint64_t key, float scale, float floor);
  // The first index from `start` whose value exceeds `threshold`, or `size`.
  int (*find_above)(const float* values, int start, int size, float threshold);
  // A benchmark: reads memory as fast as possible. `size` is a multiple of 4096.
  uint32_t (*read)(const std::byte* data, size_t size);
};

}  // namespace drafttree
