// Storage: matrices of activations, and an arena for weights and cache pages.
#pragma once

#include <cstdlib>
#include <memory>
#include <stdexcept>

#include "kernels.h"

namespace drafttree {

template <class T>
constexpr T round_up(T value, int unit) {
  return (value + unit - 1) / unit * unit;
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Uninitialised, cache-aligned bytes that are kept and reused.
class Buffer {
 public:
  // Earlier contents are lost if it has to grow.
  template <class T = std::byte>
  T* reserve(size_t count) {
    if (count * sizeof(T) > size_ || !data_) grow(count * sizeof(T));
    return data<T>();
  }
  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(round_up(reinterpret_cast<uintptr_t>(data_.get()), 64));
  }

 private:
  void grow(size_t size);
  std::unique_ptr<std::byte[]> data_;
  size_t size_ = 0;
};

// Rows of floats. Each row is padded with zeros to a multiple of kGroup, so kernels have no tails.
class Matrix {
 public:
  Matrix(int rows, int columns);
  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int stride() const { return round_up(columns_, kGroup); }
  float* row(int index) { return data_.data<float>() + size_t(index) * stride(); }
  const float* row(int index) const { return data_.data<float>() + size_t(index) * stride(); }

 private:
  int rows_, columns_;
  Buffer data_;
};

// Hands out zeroed memory from huge pages. A chunk goes back to the system when all of its pieces are gone.
class Arena {
 public:
  std::shared_ptr<std::byte> take(size_t size);

 private:
  std::shared_ptr<std::byte> chunk_;
  size_t used_ = 0, size_ = 0;
};

}  // namespace drafttree
