#include "memory.h"

#include <sys/mman.h>

#include <algorithm>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace drafttree {

void Buffer::grow(size_t size) {
  data_.reset(new std::byte[size + 64]);
  size_ = size;
#ifdef __SANITIZE_ADDRESS__  // The slack for alignment must not hide an overrun.
  ASAN_POISON_MEMORY_REGION(data() + size, data_.get() + 64 - data());
#endif
}

Matrix::Matrix(int rows, int columns) : rows_(rows), columns_(columns) {
  require(rows >= 0 && columns > 0 && columns <= 1 << 28, "a matrix needs a positive width");
  data_.reserve<float>(size_t(rows) * stride());
  if (columns == stride()) return;
  for (int r = 0; r < rows; ++r) std::fill(row(r) + columns, row(r) + stride(), 0.0f);
}

std::shared_ptr<std::byte> Arena::take(size_t size) {
  size = round_up(size, 64);
#ifdef __SANITIZE_ADDRESS__
  return {new std::byte[size](), std::default_delete<std::byte[]>()};  // So that each piece gets its red zones.
#endif
  constexpr int kHugePage = 2 << 20;
  if (!chunk_ || used_ + size > size_) {
    const size_t mapped = round_up(std::max(size, size_t{256} << 20), kHugePage) + kHugePage;
    void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(base, mapped, MADV_HUGEPAGE);
#endif
    chunk_.reset(static_cast<std::byte*>(base), [mapped](std::byte* start) { munmap(start, mapped); });
    used_ = -reinterpret_cast<uintptr_t>(base) % kHugePage;
    size_ = mapped;
  }
  used_ += size;
  return {chunk_, chunk_.get() + used_ - size};
}

}  // namespace drafttree
