// What a generated kernel includes.
#pragma once

#include "cpu/include/compress.h"
#include "cpu/include/libm.h"
#include "cpu/include/matrix.h"
#include "cpu/include/memory.h"
#include "cpu/include/sorting/quicksort.h"
#include "cpu/include/tile.h"
#include "runtime/frame.h"

// The names of vectors of so many lanes. A mask has a lane of all ones or all zeros for each.
#define AOT_VECTORS(lanes, MaskLane) \
  using Mask = Vec<MaskLane, lanes>; \
  using F32 = Vec<float, lanes>;     \
  using F64 = Vec<double, lanes>;    \
  AOT_INTEGERS(lanes, 8);            \
  AOT_INTEGERS(lanes, 16);           \
  AOT_INTEGERS(lanes, 32);           \
  AOT_INTEGERS(lanes, 64)
#define AOT_INTEGERS(lanes, bits)            \
  using I##bits = Vec<int##bits##_t, lanes>; \
  using U##bits = Vec<uint##bits##_t, lanes>

namespace aot {
namespace {

// Whether a loop should give up. It looks for an interrupt only now and then.
struct Poll {
  uint32_t count = 0;

  AOT_INLINE bool operator()() {
    return __builtin_expect(++count % 64 == 0, 0) && is_interrupted();
  }
};

// The value in the first lane where a check has failed.
template <class V, class M>
AOT_INLINE Lane<V> first_failed(V values, M ok) {
  return values[__builtin_ctzll(lane_bits(~ok))];
}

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

}  // namespace
}  // namespace aot
