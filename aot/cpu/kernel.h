// What a generated kernel includes.
#pragma once

#include "cpu/libm.h"
#include "cpu/memory.h"
#include "cpu/tile.h"
#include "runtime/frame.h"

namespace aot {
namespace {

// Counts through a grid of tasks in row-major order, dividing only to find the first.
template <int Rank>
struct Odometer {
  int64_t extent[Rank];
  int64_t at[Rank] = {};

  AOT_INLINE void start(int64_t task) {
    AOT_UNROLL for (int dim = Rank - 1; dim >= 0; --dim) {
      if (!task) return;
      at[dim] = task % extent[dim];
      task /= extent[dim];
    }
  }

  // Moves to the start of the last dimension's next run.
  AOT_INLINE void next_run() {
    at[Rank - 1] = 0;
    AOT_UNROLL for (int dim = Rank - 2; dim >= 0; --dim) {
      if (++at[dim] < extent[dim]) return;
      at[dim] = 0;
    }
  }
};

// A row that one pass keeps for the next, with room for a last whole vector. Null if memory is out.
template <class T>
class RowCache {
 public:
  explicit RowCache(int64_t count) {
    if (count + kSpare > kSmall) {
      heap_ = __builtin_malloc((count + kSpare) * sizeof(T) + 64);
      data_ = heap_ ? reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(heap_) | 63) + 1) : nullptr;
    }
  }
  RowCache(const RowCache&) = delete;
  ~RowCache() { __builtin_free(heap_); }

  T* data() const { return data_; }

 private:
  static constexpr int64_t kSpare = 64;
  static constexpr int64_t kSmall = 8192 / sizeof(T);
  alignas(64) T small_[kSmall];
  void* heap_ = nullptr;
  T* data_ = small_;
};

}  // namespace
}  // namespace aot
