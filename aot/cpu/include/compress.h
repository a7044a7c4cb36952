// Storing the lanes of a mask side by side.
#pragma once

#include "cpu/include/memory.h"
#include "cpu/include/sorting/partition.h"

namespace aot {
namespace {

// Returns how many there are. Nothing is written past them, as that may be another thread's.
template <class V, class M>
AOT_INLINE int64_t store_compressed(Lane<V>* to, V x, M mask) {
  if constexpr (kRegisterBytes == 16 || sizeof(Lane<V>) < 4) {
    int64_t places[kLanes<V>], count = 0;
    AOT_UNROLL for (int lane = 0; lane < kLanes<V>; ++lane) {
      places[lane] = count;
      count -= mask[lane];
    }
    scatter_where(to, x, mask, [&](int lane) AOT_ALWAYS { return places[lane]; });
    return count;
  } else if constexpr (sizeof(V) > kRegisterBytes) {
    const int64_t count = store_compressed(to, half<0>(x), half<0>(mask));
    return count + store_compressed(to + count, half<1>(x), half<1>(mask));
  } else if constexpr (sizeof(V) < kRegisterBytes) {
    return store_compressed(to, join(x, x), join(mask, M{}));
  } else {
    using Keys = MaskOf<V>;
    constexpr uint32_t kAll = (1 << kLanes<V>)-1;
    const uint32_t kept = sorting::lanes_above(Keys{}, convert<Keys>(mask));
    const int64_t count = sorting::count_lanes(kept);
    store_where(to, (V)sorting::with_last((Keys)x, kept ^ kAll), first_lanes<Keys>(count));
    return count;
  }
}

}  // namespace
}  // namespace aot
