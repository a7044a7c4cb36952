// Vector loads and stores. None touches a byte outside the elements that it is asked for, but for
// the gaps of a small constant stride.
#pragma once

#include "cpu/include/native.h"

namespace aot {
namespace {

template <class V>
AOT_INLINE V load(const Lane<V>* from) {
  V x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

template <class V>
AOT_INLINE void store(Lane<V>* to, V x) {
  __builtin_memcpy(to, &x, sizeof x);
}

// Neighbouring narrow vectors go out together, which lets the compiler pack them in pairs.
template <class V, class... Rest>
AOT_INLINE void store(Lane<V>* to, V first, V second, Rest... rest) {
  if constexpr (sizeof(V) < kRegisterBytes && sizeof...(Rest) == 2) {
    store(to, join(first, second), join(rest...));
  } else if constexpr (sizeof(V) < kRegisterBytes && sizeof...(Rest) == 0) {
    store(to, join(first, second));
  } else {
    store(to, first);
    store(to + kLanes<V>, second, rest...);
  }
}

// The even or the odd elements of two vectors' span. Two 16-bit elements share a 32-bit lane, so
// bfloat16 widens by a shift or a mask alone.
template <class V, int Odd>
AOT_INLINE V load_alternate(const Lane<V>* from) {
  if constexpr (sizeof(Lane<V>) == 2) {
    using Pairs = Vec<uint32_t, kLanes<V>>;
    Pairs pairs;
    __builtin_memcpy(&pairs, from, sizeof pairs);
    return convert<V>(pairs >> 16 * Odd);
  } else {
    return shuffle<Ramp<Odd, 2>>(load<V>(from), load<V>(from + kLanes<V>));
  }
}

// Between the trips of an unrolled loop. Clang would gather their loads, and run out of registers.
AOT_INLINE void keep_loads_apart() { asm volatile("" : : : "memory"); }

// A hint, which may point anywhere.
template <int Bytes, bool Near = false>
AOT_INLINE void prefetch(const void* from) {
  AOT_UNROLL for (int at = 0; at < Bytes; at += 64) {
    __builtin_prefetch(static_cast<const char*>(from) + at, 0, Near ? 3 : 2);
  }
}

template <class T, class Flag>
__attribute__((noinline)) void copy_where(T* to, const T* from, const Flag* wanted, int count) {
  for (int i = 0; i < count; ++i) {
    if (wanted[i]) to[i] = from[i];
  }
}

template <class V, class M>
AOT_INLINE V load_where(const Lane<V>* from, M mask) {
  if constexpr (kHasMaskedMoves<V> && sizeof(V) > kRegisterBytes) {
    using Half = decltype(half<0>(V{}));
    return join(load_where<Half>(from, half<0>(mask)),
                load_where<Half>(from + kLanes<Half>, half<1>(mask)));
  } else if constexpr (kHasMaskedMoves<V>) {
    return masked_load<V>(reinterpret_cast<const char*>(from), convert<MaskOf<V>>(mask));
  } else {
    if (!any(~mask)) return load<V>(from);
    if (!any(mask)) return V{};
    V x{};
    const M wanted = mask;
    copy_where(reinterpret_cast<Lane<V>*>(&x), from, reinterpret_cast<const Lane<M>*>(&wanted),
               kLanes<V>);
    return x;
  }
}

template <class V, class M>
AOT_INLINE void store_where(Lane<V>* to, V x, M mask) {
  if constexpr (kHasMaskedMoves<V> && sizeof(V) > kRegisterBytes) {
    store_where(to, half<0>(x), half<0>(mask));
    store_where(to + kLanes<V> / 2, half<1>(x), half<1>(mask));
  } else if constexpr (kHasMaskedMoves<V>) {
    masked_store(reinterpret_cast<char*>(to), x, convert<MaskOf<V>>(mask));
  } else if (!any(~mask)) {
    store(to, x);
  } else {
    copy_where(to, reinterpret_cast<const Lane<V>*>(&x), reinterpret_cast<const Lane<M>*>(&mask),
               kLanes<V>);
  }
}

// Copies fewer than 2 * Bytes bytes, in two overlapping moves of the largest size that fits.
template <size_t Bytes>
AOT_INLINE void copy_short(void* to, const void* from, size_t bytes) {
  if (bytes >= Bytes) {
    __builtin_memcpy(to, from, Bytes);
    __builtin_memcpy(static_cast<char*>(to) + bytes - Bytes,
                     static_cast<const char*>(from) + bytes - Bytes, Bytes);
  } else if constexpr (Bytes > 1) {
    copy_short<Bytes / 2>(to, from, bytes);
  }
}

// The first `count` lanes, from one to all.
template <class V>
AOT_INLINE V load_first(const Lane<V>* from, int count) {
  if constexpr (kHasMaskedMoves<V>) {
    return load_where<V>(from, first_lanes<MaskOf<V>>(count));
  } else if constexpr (sizeof(Lane<V>) == 2 && kHasMaskedMoves<Vec<uint32_t, kLanes<V> / 2>>) {
    // Whole pairs under a mask, and then the last element by itself.
    using Pairs = Vec<uint32_t, kLanes<V> / 2>;
    const V pairs = (V)load_first<Pairs>(reinterpret_cast<const uint32_t*>(from), count / 2);
    return select(iota<V>() == splat<V>(count - 1), splat<V>(from[count - 1]), pairs);
  } else {
    if (count == kLanes<V>) return load<V>(from);
    V x{};
    copy_short<sizeof(V) / 2>(&x, from, count * sizeof(Lane<V>));
    return x;
  }
}

template <class V>
AOT_INLINE void store_first(Lane<V>* to, V x, int count) {
  if constexpr (kRegisterBytes == 64 && kHasMaskedMoves<V>) {
    store_where(to, x, first_lanes<MaskOf<V>>(count));
  } else if (count == kLanes<V>) {  // before AVX-512, AMD's masked stores are microcoded
    store(to, x);
  } else if constexpr (kHasMaskedMoves<V>) {
    store_where(to, x, first_lanes<MaskOf<V>>(count));
  } else {
    const V copy = x;
    copy_short<sizeof(V) / 2>(to, &copy, count * sizeof(Lane<V>));
  }
}

// Keeps a's lanes, but takes from b, which starts at element Start, each element that it holds.
template <int Stride, int Start>
struct Picked {
  static constexpr int at(int i, int lanes) {
    const int inside = i * Stride - Start;
    return inside >= 0 && inside < lanes ? lanes + inside : i;
  }
};

// Every Stride-th element of a and b, where b starts at element Start.
template <int Stride, int Start>
struct Overlapped {
  static constexpr int at(int i, int lanes) {
    return i * Stride < lanes ? i * Stride : lanes + i * Stride - Start;
  }
};

// Every Stride-th element. The last block is moved back, to end at the last element.
template <class V, int Stride, int Block = Stride - 1>
AOT_INLINE V load_strided(const Lane<V>* from) {
  constexpr int kSpan = (kLanes<V> - 1) * Stride + 1;
  if constexpr (Stride == -1) {
    const V x = load<V>(from - (kLanes<V> - 1));
    return shuffle<Ramp<kLanes<V> - 1, -1>>(x, x);
  } else if constexpr (Block < 0) {
    return V{};
  } else if constexpr (sizeof(V) == 8 && kSpan >= 16 / sizeof(Lane<V>) && Stride <= 4) {
    // Two whole registers cover so narrow a vector's span.
    using Whole = Vec<Lane<V>, 2 * kLanes<V>>;
    constexpr int kSecond = kSpan - kLanes<Whole>;
    return shuffle<Overlapped<Stride, kSecond>>(load<Whole>(from), load<Whole>(from + kSecond),
                                                Count<kLanes<V>>{});
  } else {
    constexpr int kLast = (kLanes<V> - 1) * (Stride - 1);
    constexpr int kStart = Block * kLanes<V> < kLast ? Block * kLanes<V> : kLast;
    return shuffle<Picked<Stride, kStart>>(load_strided<V, Stride, Block - 1>(from),
                                           load<V>(from + kStart));
  }
}

// Keeps a's lanes, but takes from b those of output vector Block that belong to Member.
template <int Members, int Block, int Member>
struct Woven {
  static constexpr int at(int i, int lanes) {
    const int element = Block * lanes + i;
    return element % Members == Member ? lanes + element / Members : i;
  }
};

template <int Block = 0, class V, int... Member>
AOT_INLINE void store_woven(Lane<V>* to, const V* members, Sequence<Member...> all) {
  if constexpr (Block < sizeof...(Member)) {
    V x{};
    ((x = shuffle<Woven<sizeof...(Member), Block, Member>>(x, members[Member])), ...);
    store(to + Block * kLanes<V>, x);
    store_woven<Block + 1>(to, members, all);
  }
}

// Stores lane 0 of each vector, then lane 1 of each, and so on.
template <class V, class... Rest>
AOT_INLINE void store_interleaved(Lane<V>* to, V first, Rest... rest) {
  const V members[] = {first, rest...};
  store_woven(to, members, Count<1 + sizeof...(Rest)>{});
}

template <class V, class... Rest>
AOT_INLINE void store_alternate(Lane<V>* to, V even, V odd, Rest... rest) {
  if constexpr (sizeof(Lane<V>) == 2) {
    using Halves = Vec<uint16_t, kLanes<V>>;
    using Pairs = Vec<uint32_t, kLanes<V>>;
    const Pairs pairs = convert<Pairs>((Halves)even) | convert<Pairs>((Halves)odd) << 16;
    __builtin_memcpy(to, &pairs, sizeof pairs);
  } else {
    store_interleaved(to, even, odd);
  }
  if constexpr (sizeof...(Rest) > 0) store_alternate(to + 2 * kLanes<V>, rest...);
}

template <class V, class... Rest>
AOT_INLINE void store_interleaved_first(Lane<V>* to, int count, V first, Rest... rest) {
  constexpr int kMembers = 1 + sizeof...(Rest);
  if (count == kLanes<V>) return store_interleaved(to, first, rest...);
  Lane<V> woven[kMembers * kLanes<V>];
  store_interleaved(woven, first, rest...);
  __builtin_memcpy(to, woven, count * kMembers * sizeof(Lane<V>));
}

template <class V, class Offset>
AOT_INLINE V gather(const Lane<V>* from, Offset offset) {
  return from_lanes<V>([&](int lane) AOT_ALWAYS { return from[offset(lane)]; });
}

// For offsets that never rise by more than 1 from lane to lane, such as those of a clamped index.
template <class V, class Offset>
AOT_INLINE V gather_run(const Lane<V>* from, Offset offset) {
  const int64_t first = offset(0);
  if (offset(kLanes<V> - 1) - first == kLanes<V> - 1) return load<V>(from + first);
  Lane<V> lanes[kLanes<V>];
  AOT_ROLLED for (int lane = 0; lane < kLanes<V>; ++lane) lanes[lane] = from[offset(lane)];
  return load<V>(lanes);
}

template <class V, class M, class Offset>
AOT_INLINE V gather_where(const Lane<V>* from, M mask, Offset offset) {
  // As for checked indices. Lanes that go through memory stall the load that joins them.
  if (!any(~mask)) return gather<V>(from, offset);
  Lane<V> lanes[kLanes<V>] = {};
  for (int lane = 0; lane < kLanes<V>; ++lane) {
    if (mask[lane]) lanes[lane] = from[offset(lane)];
  }
  return load<V>(lanes);
}

// The same, for a mask that is mostly off, as at the ends of a mirrored row.
template <class V, class M, class Offset>
AOT_INLINE V gather_few(const Lane<V>* from, M mask, Offset offset) {
  V x{};
  if (!any(mask)) return x;
  for (uint64_t bits = lane_bits(mask); bits; bits &= bits - 1) {
    const int lane = __builtin_ctzll(bits);
    x = select(iota<V>() == splat<V>(lane), splat<V>(from[offset(lane)]), x);
  }
  return x;
}

// Moves each lane of a to where its element lies in the block that begins at element Start.
template <int Stride, int Start>
struct Spread {
  static constexpr int at(int i, int lanes) {
    return (Start + i) % Stride ? lanes : (Start + i) / Stride;
  }
};

template <class V, int Stride, int Block = Stride - 1, class M>
AOT_INLINE V load_strided_where(const Lane<V>* from, M mask) {
  if constexpr (Stride == -1) {
    using Reversed = Ramp<kLanes<V> - 1, -1>;
    const V x = load_where<V>(from - (kLanes<V> - 1), shuffle<Reversed>(mask, mask));
    return shuffle<Reversed>(x, x);
  } else if constexpr (!kHasMaskedMoves<V>) {
    if (!any(~mask)) return load_strided<V, Stride>(from);
    return gather_where<V>(from, mask, [](int lane) { return lane * Stride; });
  } else if constexpr (Block < 0) {
    return V{};
  } else {
    constexpr int kStart = Block * kLanes<V>;
    return shuffle<Picked<Stride, kStart>>(
        load_strided_where<V, Stride, Block - 1>(from, mask),
        load_where<V>(from + kStart, shuffle<Spread<Stride, kStart>>(mask, M{})));
  }
}

// In the order of the lanes, so that of two writes to one element the later wins. A lane that is
// off writes to the stack, as a branch on data would often be mispredicted.
template <class V, class M, class Offset>
AOT_INLINE void scatter_where(Lane<V>* to, V x, M mask, Offset offset) {
  Lane<V> unused;
  const intptr_t nowhere = reinterpret_cast<intptr_t>(&unused);
  AOT_UNROLL for (int lane = 0; lane < kLanes<V>; ++lane) {
    const intptr_t place = reinterpret_cast<intptr_t>(to) + offset(lane) * sizeof *to;
    *reinterpret_cast<Lane<V>*>(nowhere + ((place - nowhere) & intptr_t(mask[lane]))) = x[lane];
  }
}

template <class V, class M, class Offset, class Merge>
AOT_INLINE void scatter_where(Lane<V>* to, V x, M mask, Offset offset, Merge merge) {
  for (int lane = 0; lane < kLanes<V>; ++lane) {
    if (!mask[lane]) continue;
    Lane<V>& element = to[offset(lane)];
    element = merge(splat<V>(element), splat<V>(x[lane]))[0];
  }
}

}  // namespace
}  // namespace aot
