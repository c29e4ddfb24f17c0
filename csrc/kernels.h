// The table of kernels that each instruction set fills in, and the plain records that they take.
// This header is compiled under every set of flags, so it holds no code that the linker could merge.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats.h"

namespace drafttree {

constexpr int kGroup = 32;       // Inner indices per step of a matmul. Every width is padded to this.
constexpr int kPageTokens = 32;  // Slots in one page of the KV cache.

constexpr int kStreams = 4;  // Places in memory that a matmul reads by turns. See `weight.h`.

constexpr int kSlice = 16;  // Columns of a recurrent state that go through a tree together.

enum class Activation { none, silu, relu, gelu, gelu_tanh };

// What happens to a sum on its way out, in this order.
struct Epilogue {
  const float* bias = nullptr;
  Activation activation = Activation::none;
  float scale = 1;
  const float* multiply = nullptr;  // Laid out like the output.
  const float* residual = nullptr;  // Laid out like the output.
};

// A few rows of activations against one panel of output columns.
struct Tile {
  const std::byte* weights;  // The first stream.
  size_t stream_bytes;
  size_t first_block;
  const std::byte* superblock;  // The panel's outer scales, if its format has them.
  const std::byte* inputs;      // [group][row], in the format's encoding
  int rows;
  int groups;
  const std::byte* prefetch;  // In the first stream, the weights that will be needed next...
  size_t prefetch_step;       // ...and how many bytes of them to ask for per group.
  float* out;
  size_t out_stride;
  Epilogue epilogue;
};

// The format and the instruction set decide how activations are encoded. The number of rows never does.
struct Matmul {
  void (*tile)(const Tile&);
  int max_rows;
  void (*encode)(const float* row, int groups, std::byte* out, size_t group_stride);
  size_t encoded_bytes;  // Of one group of one row.
  // Makes a block from [kGroup][panel_columns] values. Null for the formats that we only read.
  void (*quantize)(const float* values, std::byte* block);
  // Runs the tile's multiplying instruction alone, and returns the number of multiply-adds.
  double (*peak_throughput)(int rounds);
};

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

// Unless stated, `size` is a multiple of kGroup.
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
  // Rotates pairs (i, i + half) and scales them. `cos_sin` holds `half` cosines, then `half` sines. Any size.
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
  // Reads memory as fast as possible. `size` is a multiple of 4096.
  uint32_t (*read)(const std::byte* data, size_t size);
};

}  // namespace drafttree
