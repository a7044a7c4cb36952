// Vectors of any width over the GCC and Clang extensions. Nothing here names an instruction.
//
// Every CPU header keeps its names in an unnamed namespace, so that the linker can never hand one
// tier a function that was compiled for another.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define AOT_ALWAYS __attribute__((always_inline))
#define AOT_INLINE inline AOT_ALWAYS
#define AOT_ROLLED _Pragma("GCC unroll 1")
#define AOT_UNROLL _Pragma("GCC unroll 64")

namespace aot {
namespace {

#if defined(__AVX512F__)
constexpr size_t kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kRegisterBytes = 32;
#else
constexpr size_t kRegisterBytes = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Vec = typename VectorOf<T, N>::type;

template <class T>
T value_of(T);
template <class V>
using Lane = decltype(value_of(V{}[0]));
template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Lane<V>);
// What comparing two V gives: each lane all ones or all zeros.
template <class V>
using MaskOf = Vec<Lane<decltype(V{} == V{})>, kLanes<V>>;

template <int... I>
struct Sequence {};
#if __has_builtin(__make_integer_seq)
template <class T, T... I>
struct Counted {
  using type = Sequence<I...>;
};
template <int N>
using Count = typename __make_integer_seq<Counted, int, N>::type;
#else
template <int N>
using Count = Sequence<__integer_pack(N)...>;
#endif

template <class V, class F, int... I>
AOT_INLINE V from_lanes(F lane, Sequence<I...>) {
  return V{static_cast<Lane<V>>(lane(I))...};
}
template <class V, class F>
AOT_INLINE V from_lanes(F lane) {
  return from_lanes<V>(lane, Count<kLanes<V>>{});
}

template <class V, int... I>
AOT_INLINE V splat(Lane<V> value, Sequence<I...>) {
  return V{(static_cast<void>(I), value)...};
}
template <class V>
AOT_INLINE V splat(Lane<V> value) {
  return splat<V>(value, Count<kLanes<V>>{});
}

template <class V, int... I>
AOT_INLINE V iota(Sequence<I...>) {
  return V{I...};
}
template <class V>
AOT_INLINE V iota() {
  return iota<V>(Count<kLanes<V>>{});
}

template <class To, class From>
AOT_INLINE To convert(From x) {
  return __builtin_convertvector(x, To);
}

// The mask of the lanes in which `first + skipped + step * lane >= 0`. Only `first` is large.
template <class M>
AOT_INLINE M ramp_nonnegative(int64_t first, int32_t skipped, int32_t step) {
  using I = Vec<int32_t, kLanes<M>>;
  constexpr int64_t kFar = 1 << 30;
  const int32_t near = first < -kFar ? -kFar : first > kFar ? kFar : first;
  return convert<M>(iota<I>() * step + skipped >= -near);
}

// The floats nearest to `first + step * lane`, for a small step. Only the last sum rounds.
template <class V>
AOT_INLINE V rounded_ramp(int64_t first, int32_t step) {
  const int32_t low = first & 0xFFFFF;
  return splat<V>(first - low) + (splat<V>(low) + iota<V>() * splat<V>(step));
}

template <class M>
AOT_INLINE M first_lanes(int count) {
  return iota<M>() < splat<M>(count);
}

// Lane i of the result is lane Pattern::at(i) of a and b laid end to end.
template <class Pattern, class V, int... I>
AOT_INLINE Vec<Lane<V>, sizeof...(I)> shuffle(V a, V b, Sequence<I...>) {
  return __builtin_shufflevector(a, b, Pattern::at(I, kLanes<V>)...);
}
template <class Pattern, class V>
AOT_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, Count<kLanes<V>>{});
}

template <int First, int Step = 1>
struct Ramp {
  static constexpr int at(int i, int) { return First + i * Step; }
};

template <int Part, class V>
AOT_INLINE auto half(V x) {
  return shuffle<Ramp<Part * kLanes<V> / 2>>(x, x, Count<kLanes<V> / 2>{});
}

template <class V>
AOT_INLINE auto join(V low, V high) {
  return shuffle<Ramp<0>>(low, high, Count<2 * kLanes<V>>{});
}

// GCC would compare and select lane by lane in a vector that is wider than a register.
template <class V>
constexpr bool kGoesByHalves =
#ifdef __clang__
    false;
#else
    sizeof(V) > kRegisterBytes;
#endif

template <class M, class V>
AOT_INLINE V select(M mask, V if_true, V if_false) {
  if constexpr (kGoesByHalves<V>) {
    return join(select(half<0>(mask), half<0>(if_true), half<0>(if_false)),
                select(half<1>(mask), half<1>(if_true), half<1>(if_false)));
  } else {
    return convert<MaskOf<V>>(mask) != 0 ? if_true : if_false;
  }
}

#define AOT_COMPARISON(name, sign)                                                   \
  template <class M, class V>                                                        \
  AOT_INLINE M name(V a, V b) {                                                      \
    if constexpr (kGoesByHalves<V>) {                                                \
      using H = decltype(half<0>(M{}));                                              \
      return join(name<H>(half<0>(a), half<0>(b)), name<H>(half<1>(a), half<1>(b))); \
    } else {                                                                         \
      return convert<M>(a sign b);                                                   \
    }                                                                                \
  }
AOT_COMPARISON(eq, ==)
AOT_COMPARISON(ne, !=)
AOT_COMPARISON(lt, <)
AOT_COMPARISON(le, <=)

// Applies a scalar function to each lane, away from the loop that needs it.
template <class T, class... Rest>
__attribute__((noinline)) void call_lanes(T (*function)(T, Rest...), int count, T* x,
                                          const Rest*... rest) {
  for (int i = 0; i < count; ++i) x[i] = function(x[i], rest[i]...);
}
template <class V>
AOT_INLINE V each_lane(Lane<V> (*function)(Lane<V>), V x) {
  call_lanes(function, kLanes<V>, reinterpret_cast<Lane<V>*>(&x));
  return x;
}
template <class V>
AOT_INLINE V each_lane(Lane<V> (*function)(Lane<V>, Lane<V>), V x, V y) {
  call_lanes(function, kLanes<V>, reinterpret_cast<Lane<V>*>(&x),
             reinterpret_cast<const Lane<V>*>(&y));
  return x;
}

}  // namespace
}  // namespace aot
