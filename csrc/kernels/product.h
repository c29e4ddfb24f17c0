// Attention's two products, against one page of keys or values.
#pragma once

template <bool Half, int Rows, int Vectors>
INLINE void product_block(const Product& job, int row, int column) {
  constexpr size_t size = Half ? 2 : 4;
  const float* left = job.left + row * job.left_stride;
  float* out = job.out + row * job.out_stride + column;
  Floats sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int c = 0; c < Vectors; ++c) {
      sums[r][c] = job.overwrite ? Floats{} : load<Floats>(out + r * job.out_stride + c * kLanes);
    }
  }
  size_t offset = column * size;
  for (int i = 0; i < job.inner; ++i, offset += job.columns * size) {
    UNROLL for (size_t line = 0; line < Vectors * kLanes * size; line += 64) {
      __builtin_prefetch(job.prefetch + offset + line);
    }
    Floats right[Vectors];
    UNROLL for (int c = 0; c < Vectors; ++c) {
      const std::byte* source = job.right + offset + c * kLanes * size;
      right[c] = Half ? load_half(source) : load<Floats>(source);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats factor = splat(left[r * job.left_stride + i]);
      UNROLL for (int c = 0; c < Vectors; ++c)
        sums[r][c] = fma(right[c], factor, sums[r][c]);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int c = 0; c < Vectors; ++c)
      store(out + r * job.out_stride + c * kLanes, sums[r][c]);
  }
}

template <bool Half, int Rows>
void product_rows(const Product& job, int row, int rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return product_rows<Half, Rows - 1>(job, row, rows);
  }
  // Few rows take more columns at once, to have enough independent sums.
  constexpr int vectors = Rows <= 2 && kLanes <= 8 ? 4 : kPanelVectors;
  for (int column = 0; column < job.columns; column += vectors * kLanes) {
    product_block<Half, Rows, vectors>(job, row, column);
  }
}

void product(const Product& job) {
  constexpr int most = kFloatRows < 6 ? kFloatRows : 6;
  for (int row = 0; row < job.rows; row += most) {
    (job.half ? product_rows<true, most> : product_rows<false, most>)(job, row, job.rows - row);
  }
}
