// Splits integers about a pivot, in place and a vector at a time.
#pragma once

#include "cpu/include/memory.h"

namespace aot {
namespace {
namespace sorting {

template <class T>
using Keys = Vec<T, kRegisterBytes / sizeof(T)>;

template <class T>
AOT_INLINE Keys<T> load_keys(const T* from) {
  Keys<T> x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

// For each set of lanes: the order of a vector's 8 parts that puts those lanes last, a nibble each.
template <int Lanes>
struct Orders {
  uint32_t nibbles[1 << Lanes] = {};

  constexpr Orders() {
    for (int set = 0; set < 1 << Lanes; ++set) {
      for (int place = 0, turn = 0; turn < 16; ++turn) {
        const int part = turn % 8;
        if ((set >> part * Lanes / 8 & 1) == turn / 8) nibbles[set] |= part << 4 * place++;
      }
    }
  }
};
template <int Lanes>
constexpr Orders<Lanes> kOrders;

// One bit for each lane that is above the pivot.
template <class V>
AOT_INLINE uint32_t lanes_above(V x, V pivot) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  uint32_t bits;
  if constexpr (kLanes<V> == 8) {
    asm("vmovmskps %1, %0" : "=r"(bits) : "x"(x > pivot));
  } else {
    asm("vmovmskpd %1, %0" : "=r"(bits) : "x"(x > pivot));
  }
  return bits;
#elif defined(__AVX512F__)
  uint16_t bits;
  if constexpr (kLanes<V> == 16) {
    asm("vpcmpgtd %2, %1, %0" : "=k"(bits) : "v"(x), "v"(pivot));
  } else {
    asm("vpcmpgtq %2, %1, %0" : "=k"(bits) : "v"(x), "v"(pivot));
  }
  return bits;
#else
  uint32_t bits = 0;
  AOT_UNROLL for (int lane = 0; lane < kLanes<V>; ++lane) bits |= (x[lane] > pivot[0]) << lane;
  return bits;
#endif
}

AOT_INLINE int64_t count_lanes(uint64_t set) {
#ifdef __AVX2__
  asm("popcnt %0, %0" : "+r"(set) : : "cc");  // which no tier's flags name, and all with AVX2 have
  return set;
#else
  return 0x4332322132212110 >> 4 * set & 7;
#endif
}

// The vector with the lanes of the set last. The others keep their order.
template <class V>
AOT_INLINE V with_last(V x, uint32_t set) {
#ifdef __AVX512F__
  if constexpr (kLanes<V> == 16) {
    V moved;
    asm("vpcompressd %1, %0%{%2%}%{z%}" : "=v"(moved) : "v"(x), "Yk"(uint16_t(set)));
    moved = shuffle<Ramp<15, -1>>(moved, moved);
    asm("vpcompressd %1, %0%{%2%}" : "+v"(moved) : "v"(x), "Yk"(uint16_t(~set)));
    return moved;
  } else {
    const V order = V(splat<Vec<uint32_t, 16>>(kOrders<8>.nibbles[set])) >> iota<V>() * 4;
    asm("vpermq %0, %1, %0" : "+v"(x) : "v"(order));
    return x;
  }
#elif defined(__AVX2__)
  using Parts = Vec<uint32_t, 8>;
  const Parts order = splat<Parts>(kOrders<kLanes<V>>.nibbles[set]) >> iota<Parts>() * 4;
  asm("vpermd %0, %1, %0" : "+x"(x) : "x"(order));
  return x;
#else
  const uint32_t order = kOrders<kLanes<V>>.nibbles[set];
  constexpr int kParts = 8 / kLanes<V>;
  return from_lanes<V>([&](int lane) { return x[(order >> 4 * kParts * lane & 7) / kParts]; });
#endif
}

// The two ends of the gap between the keys that have been put left and right.
template <class T>
struct Gap {
  using V = Keys<T>;
  T* left;
  T* right;

  // Stores a whole vector at each end, so the gap must be one vector wide, or at least two.
  AOT_INLINE void take(V x, V pivot) { put(x, lanes_above(x, pivot), kLanes<V>); }
  AOT_INLINE void take_first(int count, V x, V pivot) {
    put(x, lanes_above(x, pivot) & ((1u << count) - 1), count);
  }

  AOT_INLINE void put(V x, uint32_t above, int count) {
    x = with_last(x, above);
    __builtin_memcpy(left, &x, sizeof x);
    __builtin_memcpy(right - kLanes<V>, &x, sizeof x);
    const int64_t moved = count_lanes(above);
    left += count - moved;
    right -= moved;
  }
};

// Vectors are read so many at a time, from whichever end has less room to write.
constexpr int kBatch = 4;
template <class T>
constexpr int64_t kFewestToPartition = 2 * kBatch * kLanes<Keys<T>>;

// Puts the keys that are above the pivot last, and returns the first of them.
template <class T>
__attribute__((noinline)) T* partition(T* begin, T* end, T pivot_key) {
  using V = Keys<T>;
  constexpr int kStep = kBatch * kLanes<V>;
  constexpr int kAhead = 2048 / sizeof(T);
  const V pivot = splat<V>(pivot_key);
  Gap<T> gap = {begin, end};
  // These make the room. Each batch is read a turn early, so that no load waits for the last
  // counts.
  V held[kBatch], batch[kBatch];
  AOT_UNROLL for (int at = 0; at < kBatch; ++at) {
    held[at] = load_keys(begin + at * kLanes<V>);
    batch[at] = load_keys(end - kStep + at * kLanes<V>);
  }
  T* unread = begin + kStep;
  T* unread_end = end - kStep;
  while (unread_end - unread >= kStep) {
    const intptr_t from_left = -intptr_t(unread - gap.left <= kStep);
    const T* from = unread_end - kStep + ((unread - (unread_end - kStep)) & from_left);
    unread += kStep & from_left;
    unread_end -= kStep & ~from_left;
    prefetch<kStep * sizeof(T), true>(from - kAhead + (2 * kAhead & from_left));
    V next[kBatch];
    AOT_UNROLL for (int at = 0; at < kBatch; ++at) next[at] = load_keys(from + at * kLanes<V>);
    AOT_UNROLL for (int at = 0; at < kBatch; ++at) {
      gap.take(batch[at], pivot);
      batch[at] = next[at];
    }
  }
  V rest[kBatch];
  AOT_UNROLL for (int at = 0; at < kBatch; ++at) rest[at] = load_keys(unread + at * kLanes<V>);
  AOT_UNROLL for (int at = 0; at < kBatch; ++at) {
    const int count = unread_end - unread - at * kLanes<V>;
    gap.take_first(count < 0 ? 0 : count < kLanes<V> ? count : kLanes<V>, rest[at], pivot);
  }
  AOT_UNROLL for (int at = 0; at < kBatch; ++at) {
    gap.take(batch[at], pivot);
    gap.take(held[at], pivot);
  }
  return gap.left;
}

}  // namespace sorting
}  // namespace
}  // namespace aot
