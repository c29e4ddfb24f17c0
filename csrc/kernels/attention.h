// Attention's work on one page: its two products, and the softmax between them.
#pragma once

template <CacheType Type>
struct Cached {
  static constexpr size_t kBytes = Type == CacheType::F32 ? 4 : Type == CacheType::F16 ? 2 : 1;

  static INLINE Floats read(const std::byte* source) {
    if constexpr (Type == CacheType::Int8) return to_floats(load_bytes(source));
    return Type == CacheType::F16 ? load_half(source) : load<Floats>(source);
  }
};

// Adds one inner index to a register tile.
template <CacheType Type, int Rows, int Vectors>
INLINE void add_outer_product(Floats (&sums)[Rows][Vectors], const float* left, const std::byte* right) {
  Floats cached[Vectors];
  UNROLL for (int c = 0; c < Vectors; ++c) {
    cached[c] = Cached<Type>::read(right + c * kLanes * Cached<Type>::kBytes);
    pin(cached[c]);
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    const Floats factor = splat(left[r * kGroup]);
    UNROLL for (int c = 0; c < Vectors; ++c)
      sums[r][c] = fma(cached[c], factor, sums[r][c]);
  }
}

// Computes the rows from `row` on. Unless `ahead` is null, it prefetches as many bytes there as it reads.
template <CacheType Type, int Rows>
[[gnu::noinline]] void product_rows(const Product& job, int row, const std::byte* ahead) {
  constexpr int vectors = tile_vectors(Rows), unrolled = 4;
  constexpr size_t size = Cached<Type>::kBytes, step_bytes = unrolled * vectors * kLanes * size;
  const size_t columns = job.columns, inner = job.inner, row_bytes = columns * size;
  for (size_t column = 0; column < columns; column += vectors * kLanes) {
    float* out = job.out + row * columns + column;
    Floats sums[Rows][vectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int c = 0; c < vectors; ++c)
        sums[r][c] = job.overwrite ? Floats{} : load<Floats>(out + r * columns + c * kLanes);
    }
    const std::byte* right = job.right + column * size;
    for (size_t start = 0; start < inner; start += kGroup) {
      const float* left = job.left + start * job.rows + row * kGroup;
      const float* end = left + (inner - start < kGroup ? inner - start : kGroup);
      _Pragma("GCC unroll 1") for (; end - left >= unrolled; left += unrolled, right += unrolled * row_bytes) {
        if (ahead) {
          UNROLL for (size_t line = 0; line < step_bytes; line += 64)
            __builtin_prefetch(ahead + line);
          ahead += step_bytes;
        }
        UNROLL for (int i = 0; i < unrolled; ++i)
          add_outer_product<Type>(sums, left + i, right + i * row_bytes);
      }
      _Pragma("GCC unroll 1") for (; left < end; ++left, right += row_bytes) add_outer_product<Type>(sums, left, right);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int c = 0; c < vectors; ++c)
        store(out + r * columns + c * kLanes, sums[r][c]);
    }
  }
}

void product(const Product& job) {
  RowTiles(job.rows).for_each([&]<int Rows>(int row, int index) {
    const std::byte* ahead = index ? nullptr : job.prefetch;
    switch (job.type) {
      case CacheType::F32: return product_rows<CacheType::F32, Rows>(job, row, ahead);
      case CacheType::F16: return product_rows<CacheType::F16, Rows>(job, row, ahead);
      case CacheType::Int8: return product_rows<CacheType::Int8, Rows>(job, row, ahead);
    }
  });
}

void scale_page(float* scores, int rows, const float* scales) {
  for (int r = 0; r < rows; ++r, scores += kPageTokens) {
    UNROLL for (int i = 0; i < kPageTokens; i += kLanes)
      store(scores + i, load<Floats>(scores + i) * load<Floats>(scales + i));
  }
}

void mask_page(float* scores, int rows, const uint32_t* visible, float* peaks) {
  Words lane_bits;
  UNROLL for (int lane = 0; lane < kLanes; ++lane)
    lane_bits[lane] = 1u << lane;
  for (int r = 0; r < rows; ++r, scores += kPageTokens, peaks += kLanes) {
    if (visible) {
      UNROLL for (int i = 0; i < kPageTokens; i += kLanes) {
        const auto is_visible = (splat(visible[r] >> i) & lane_bits) != 0;
        store(scores + i, is_visible ? load<Floats>(scores + i) : splat(-__builtin_inff()));
      }
    }
    Floats peak = load<Floats>(peaks);
    UNROLL for (int i = 0; i < kPageTokens; i += kLanes)
      peak = larger(load<Floats>(scores + i), peak);
    store(peaks, peak);
  }
}

void exponentiate_page(float* scores, int rows, const float* shifts, float* sums) {
  for (int r = 0; r < rows; ++r, scores += kPageTokens, sums += kLanes) {
    const Floats shift = splat(shifts[r]);
    Floats sum = load<Floats>(sums);
    UNROLL for (int i = 0; i < kPageTokens; i += kLanes) {
      const Floats weight = exp(load<Floats>(scores + i) - shift);
      store(scores + i, weight);
      sum += weight;
    }
    store(sums, sum);
  }
}
