// Sorts a few vectors of integers in registers.
//
// While they are sorted, consecutive keys lie down a lane, from one register to the next. Most
// steps of a bitonic merge then compare whole registers, and need no shuffle.
#pragma once

#include "cpu/include/native.h"

namespace aot {
namespace {
namespace sorting {

// Only AVX-512 has a minimum of 64-bit lanes.
template <class V>
constexpr bool kHasMinimum = sizeof(Lane<V>) == 4 || kRegisterBytes == 64;

template <class V>
AOT_INLINE void exchange(V& low, V& high) {
  const V least = low < high ? low : high;
  // With AVX-512, one port takes minima and another this.
  high = kHasMinimum<V> && kRegisterBytes < 64 ? (low < high ? high : low) : low ^ high ^ least;
  low = least;
}

template <int Distance>
struct Swapped {
  static constexpr int at(int i, int) { return i ^ Distance; }
};
template <int Distance, class V>
AOT_INLINE V swap_lanes(V x) {
  return shuffle<Swapped<Distance>>(x, x);
}

// The second vector in the lanes that have the bit.
template <int Bit>
struct Blended {
  static constexpr int at(int i, int lanes) { return i & Bit ? lanes + i : i; }
};
template <int Half>
struct Zipped {
  static constexpr int at(int i, int lanes) { return (i + Half * lanes) / 2 + i % 2 * lanes; }
};

// Pairs lane i with lane i ^ Distance. The one that has the bit gets the greater key.
template <int Distance, int Bit, class V>
AOT_INLINE V exchange_lanes(V x) {
  const V partner = swap_lanes<Distance>(x);
  if constexpr (kHasMinimum<V>) {
    return shuffle<Blended<Bit>>(x < partner ? x : partner, x < partner ? partner : x);
  } else {
    return ((x > partner) ^ ((iota<V>() & Bit) != 0)) ? partner : x;
  }
}

// Batcher's odd-even merge of two sorted halves, over every Step-th of Count registers.
template <int Count, int Step, class V>
AOT_INLINE void merge_columns(V* x) {
  if constexpr (2 * Step < Count) {
    merge_columns<Count, 2 * Step>(x);
    merge_columns<Count, 2 * Step>(x + Step);
    AOT_UNROLL for (int at = Step; at + Step < Count; at += 2 * Step) exchange(x[at], x[at + Step]);
  } else {
    exchange(x[0], x[Step]);
  }
}

template <int Count, class V>
AOT_INLINE void sort_columns(V* x) {
  if constexpr (Count > 1) {
    sort_columns<Count / 2>(x);
    sort_columns<Count / 2>(x + Count / 2);
    merge_columns<Count, 1>(x);
  }
}

template <int Count, class V>
AOT_INLINE void sort_bitonic_columns(V* x) {
  if constexpr (Count > 1) {
    AOT_UNROLL for (int at = 0; at < Count / 2; ++at) exchange(x[at], x[at + Count / 2]);
    sort_bitonic_columns<Count / 2>(x);
    sort_bitonic_columns<Count / 2>(x + Count / 2);
  }
}

template <int Distance, class V>
AOT_INLINE V sort_bitonic_lanes(V x) {
  if constexpr (Distance == 0) {
    return x;
  } else {
    return sort_bitonic_lanes<Distance / 2>(exchange_lanes<Distance, Distance>(x));
  }
}

// Merges sorted runs that span Width lanes each, until one is left.
template <int Count, int Width, class V>
AOT_INLINE void merge_runs(V* x) {
  if constexpr (Width < kLanes<V>) {
    constexpr int kMirror = 2 * Width - 1;
    if constexpr (Count == 1) {
      x[0] = sort_bitonic_lanes<Width / 2>(exchange_lanes<kMirror, Width>(x[0]));
    }
    AOT_UNROLL for (int at = 0; at < Count / 2; ++at) {
      V low = x[at], high = swap_lanes<kMirror>(x[Count - 1 - at]);
      exchange(low, high);
      x[at] = sort_bitonic_lanes<Width / 2>(shuffle<Blended<Width>>(low, high));
      x[Count - 1 - at] =
          sort_bitonic_lanes<Width / 2>(swap_lanes<kMirror>(shuffle<Blended<Width>>(high, low)));
    }
    sort_bitonic_columns<Count>(x);
    merge_runs<Count, 2 * Width>(x);
  }
}

// Puts the keys into memory in their order, by one zip for each halving of the registers.
template <int Count, class V>
AOT_INLINE void store_transposed(Lane<V>* to, const V* x) {
  if constexpr (Count == 1) {
    __builtin_memcpy(to, x, sizeof(V));
  } else {
    V lower[Count / 2], upper[Count / 2];
    AOT_UNROLL for (int at = 0; at < Count / 2; ++at) {
      lower[at] = shuffle<Zipped<0>>(x[at], x[at + Count / 2]);
      upper[at] = shuffle<Zipped<1>>(x[at], x[at + Count / 2]);
    }
    store_transposed<Count / 2>(to, lower);
    store_transposed<Count / 2>(to + Count / 2 * kLanes<V>, upper);
  }
}

template <class V>
AOT_INLINE V sort_lanes(V x) {
  merge_runs<1, 1>(&x);
  return x;
}

// Sorts the keys of Count vectors in place.
template <int Count, class V>
__attribute__((noinline)) void sort_vectors(Lane<V>* keys) {
  V x[Count];
  AOT_UNROLL for (int at = 0; at < Count; ++at) {
    __builtin_memcpy(&x[at], keys + at * kLanes<V>, sizeof(V));
  }
  sort_columns<Count>(x);
  merge_runs<Count, 1>(x);
  store_transposed<Count>(keys, x);
}

}  // namespace sorting
}  // namespace
}  // namespace aot
