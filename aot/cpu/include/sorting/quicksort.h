// A quicksort of int32 or int64 that leaves unsorted the parts in which no wanted rank lies.
#pragma once

#include "cpu/include/sorting/network.h"
#include "cpu/include/sorting/partition.h"

namespace aot {
namespace {
namespace sorting {

constexpr int kMostVectors = 16;
template <class T>
constexpr int64_t kMostInRegisters = kMostVectors * kLanes<Keys<T>>;
template <class T>
constexpr T kGreatest = ~uint64_t(0) >> (65 - 8 * sizeof(T));
template <class T>
constexpr T kLeast = ~kGreatest<T>;

template <class T>
struct Range {
  T* begin;
  T* end;

  int64_t size() const { return end - begin; }
};

// Sorts a short part of a row. It is partitioned from the rest, so a network that is longer than it
// may take in its neighbours, and needs no masks.
template <int Count, class T>
AOT_INLINE void sort_short(Range<T> part, Range<T> row) {
  constexpr int64_t kKeys = Count * kLanes<Keys<T>>;
  if constexpr (Count > 1) {
    if (part.size() <= kKeys / 2) return sort_short<Count / 2>(part, row);
  }
  if (row.size() >= kKeys) {
    sort_vectors<Count, Keys<T>>(row.end - part.begin < kKeys ? row.end - kKeys : part.begin);
    return;
  }
  alignas(64) T padded[kKeys];
  for (int at = kKeys / 2 * (Count > 1); at < kKeys; ++at) padded[at] = kGreatest<T>;
  __builtin_memcpy(padded, part.begin, part.size() * sizeof(T));
  sort_vectors<Count, Keys<T>>(padded);
  __builtin_memcpy(part.begin, padded, part.size() * sizeof(T));
}

// In each lane, a median of medians of 3^Depth keys from all over the part.
template <int Depth, class T>
AOT_INLINE Keys<T> sample(const T* begin, int64_t size, uint64_t& noise) {
  if constexpr (Depth == 0) {
    noise = noise * 6364136223846793005 + 1;
    return load_keys(begin + ((noise >> 33) * (size - kLanes<Keys<T>>) >> 31));
  } else {
    const int64_t third = size / 3;
    Keys<T> low = sample<Depth - 1>(begin, third, noise);
    Keys<T> middle = sample<Depth - 1>(begin + third, third, noise);
    Keys<T> high = sample<Depth - 1>(begin + 2 * third, third, noise);
    exchange(low, high);
    exchange(low, middle);
    exchange(middle, high);
    return middle;
  }
}

template <class T>
T choose_pivot(Range<T> part) {
  uint64_t noise = part.size();
  const Keys<T> medians = part.size() < 16 * kMostInRegisters<T>
                              ? sample<1>(part.begin, part.size(), noise)
                              : sample<3>(part.begin, part.size(), noise);
  return sort_lanes(medians)[kLanes<Keys<T>> / 2 - 1];
}

// The part's keys lie from `least` to `greatest`. Each split narrows that, so equal keys end at
// once. When `patience` has run out, it is halved, which bounds the depth whatever the input.
template <class T>
void sort_part(Range<T> part, Range<T> wanted, Range<T> row, T least, T greatest, int patience) {
  while (least < greatest && part.begin < wanted.end && wanted.begin < part.end) {
    if (part.size() <= kMostInRegisters<T>) return sort_short<kMostVectors>(part, row);
    T pivot = --patience > 0 ? choose_pivot(part) : (least & greatest) + ((least ^ greatest) >> 1);
    pivot -= pivot == greatest;
    T* const split = partition(part.begin, part.end, pivot);
    sort_part<T>({part.begin, split}, wanted, row, least, pivot, patience);
    part.begin = split;
    least = pivot + 1;
  }
}

}  // namespace sorting

// Permutes the keys so that those of the ranks from `first` to `end` are in their places.
template <class T>
void sort_keys(T* keys, int64_t length, int64_t first, int64_t end) {
  using namespace sorting;
  first = first < 0 ? 0 : first;
  end = end > length ? length : end;
  if (first >= end) return;
  const Range<T> row = {keys, keys + length}, wanted = {keys + first, keys + end};
  sort_part(row, wanted, row, kLeast<T>, kGreatest<T>, 2 * (64 - __builtin_clzll(length)));
}

// Permutes some keys so that none before the returned place is above any from it on.
template <class T>
int64_t split_keys(T* keys, int64_t start, int64_t end) {
  using namespace sorting;
  if (end - start <= kMostInRegisters<T>) return end;
  return partition(keys + start, keys + end, choose_pivot<T>({keys + start, keys + end})) - keys;
}

}  // namespace
}  // namespace aot
