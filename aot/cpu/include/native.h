// The few instructions that vector extensions cannot ask for.
//
// They are inline assembly, which names the right register at any width and reads the same to GCC
// and Clang; <immintrin.h> would cost each file a second.
#pragma once

#include "cpu/include/vector.h"

namespace aot {
namespace {

template <class V>
constexpr bool kIsSingle = sizeof(Lane<V>) == 4;
template <class V>
constexpr bool kFillsRegisters = sizeof(V) >= 16;

#if defined(__AVX2__) && !defined(__clang__)
// GCC would convert each half by itself.
using Doubles = Vec<double, kRegisterBytes / 8>;
using Floats = Vec<float, kRegisterBytes / 8>;

template <>
AOT_INLINE Doubles convert<Doubles, Floats>(Floats x) {
  Doubles wide;
  asm("vcvtps2pd %1, %0" : "=v"(wide) : "vm"(x));
  return wide;
}
template <>
AOT_INLINE Floats convert<Floats, Doubles>(Doubles x) {
  Floats narrow;
  asm("vcvtpd2ps %1, %0" : "=v"(narrow) : "v"(x));
  return narrow;
}
#endif

template <class M>
AOT_INLINE bool any(M mask) {
#ifdef __clang__
  return __builtin_reduce_or(mask) < 0;
#else
  if constexpr (sizeof(M) > 8) {
    return any(half<0>(mask) | half<1>(mask));
  } else {
    uint64_t bits = 0;
    __builtin_memcpy(&bits, &mask, sizeof mask);
    return bits;
  }
#endif
}

// The value, computed here. A compiler would move each register's sum down to the branch that
// stores it, and so undo the sharing of loads among them.
template <class V>
AOT_INLINE V pinned(V x) {
#ifdef __x86_64__
  if constexpr (kFillsRegisters<V> && sizeof(V) <= kRegisterBytes) asm volatile("" : "+v"(x));
#endif
  return x;
}

// The value, with no sign of how it was made. emit/selects.py says why Clang needs this.
template <class V>
AOT_INLINE V opaque(V x) {
#if defined(__clang__) && defined(__AVX512F__)
  if constexpr (sizeof(V) > kRegisterBytes) {
    x = join(opaque(half<0>(x)), opaque(half<1>(x)));
  } else if constexpr (kFillsRegisters<V>) {
    asm("" : "+v"(x));
  } else if constexpr (kLanes<V> > 1) {
    x = half<0>(opaque(join(x, x)));
  }
#endif
  return x;
}

// One bit for each lane that is on.
template <class M>
AOT_INLINE uint64_t lane_bits(M mask) {
  uint64_t bits = 0;
#ifdef __clang__
  typedef bool Flags __attribute__((ext_vector_type(kLanes<M>)));
  const Flags flags = __builtin_convertvector(mask < 0, Flags);
  __builtin_memcpy(&bits, &flags, (kLanes<M> + 7) / 8);
  return bits & ((uint64_t(1) << kLanes<M>)-1);
#else
  for (int lane = 0; lane < kLanes<M>; ++lane) bits |= uint64_t(mask[lane] & 1) << lane;
  return bits;
#endif
}

#if defined(__clang__)
#define AOT_UNARY(name, builtin, instruction)  \
  template <class V>                           \
  AOT_INLINE V name(V x) {                     \
    return __builtin_elementwise_##builtin(x); \
  }
#elif defined(__AVX2__)
#define AOT_UNARY(name, builtin, instruction)       \
  template <class V>                                \
  AOT_INLINE V name(V x) {                          \
    if constexpr (sizeof(V) > kRegisterBytes) {     \
      x = join(name(half<0>(x)), name(half<1>(x))); \
    } else if constexpr (kIsSingle<V>) {            \
      asm(instruction("ps") : "=v"(x) : "v"(x));    \
    } else {                                        \
      asm(instruction("pd") : "=v"(x) : "v"(x));    \
    }                                               \
    return x;                                       \
  }
#else
#define AOT_UNARY(name, builtin, instruction)                               \
  template <class V>                                                        \
  AOT_INLINE V name(V x) {                                                  \
    return from_lanes<V>([&](int i) { return __builtin_##builtin(x[i]); }); \
  }
#endif

#ifdef __AVX512F__
#define AOT_ROUND(type, mode) "vrndscale" type " $" #mode ", %1, %0"
#else
#define AOT_ROUND(type, mode) "vround" type " $" #mode ", %1, %0"
#endif
#define AOT_RINT(type) AOT_ROUND(type, 8)
#define AOT_FLOOR(type) AOT_ROUND(type, 9)
#define AOT_CEIL(type) AOT_ROUND(type, 10)
#define AOT_TRUNC(type) AOT_ROUND(type, 11)
#define AOT_SQRT(type) "vsqrt" type " %1, %0"

AOT_UNARY(rint, rint, AOT_RINT)
AOT_UNARY(floor, floor, AOT_FLOOR)
AOT_UNARY(ceil, ceil, AOT_CEIL)
AOT_UNARY(trunc, trunc, AOT_TRUNC)
AOT_UNARY(sqrt, sqrt, AOT_SQRT)

#ifdef __FMA__
template <class V>
AOT_INLINE V fma(V a, V b, V c) {
#ifdef __clang__
  return __builtin_elementwise_fma(a, b, c);
#else
  if constexpr (sizeof(V) > kRegisterBytes) {
    a = join(fma(half<0>(a), half<0>(b), half<0>(c)), fma(half<1>(a), half<1>(b), half<1>(c)));
  } else if constexpr (sizeof(V) == 64) {
    // Unlike an `asm`, a builtin lets GCC choose which operand to overwrite.
    constexpr int kCurrentRounding = 4;
    if constexpr (kIsSingle<V>) {
      a = __builtin_ia32_vfmaddps512_mask(a, b, c, -1, kCurrentRounding);
    } else {
      a = __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, kCurrentRounding);
    }
  } else if constexpr (sizeof(V) == 32 && kIsSingle<V>) {
    a = __builtin_ia32_vfmaddps256(a, b, c);
  } else if constexpr (sizeof(V) == 32) {
    a = __builtin_ia32_vfmaddpd256(a, b, c);
  } else if constexpr (kIsSingle<V>) {
    asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
  } else {
    asm("vfmadd213pd %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
  }
  return a;
#endif
}
#endif

#ifdef __AVX512F__
// x * 2 ** n, with overflow and gradual underflow.
template <class V>
AOT_INLINE V scale(V x, V n) {
  if constexpr (sizeof(V) > kRegisterBytes) {
    x = join(scale(half<0>(x), half<0>(n)), scale(half<1>(x), half<1>(n)));
  } else if constexpr (kIsSingle<V>) {
    asm("vscalefps %2, %1, %0" : "=v"(x) : "v"(x), "v"(n));
  } else {
    asm("vscalefpd %2, %1, %0" : "=v"(x) : "v"(x), "v"(n));
  }
  return x;
}
#endif

// `a > b ? a : b` and `a < b ? a : b`. Clang would often rearrange those into a blend.
#ifdef __AVX2__
#define AOT_EXTREMUM(name, instruction, is_first)       \
  template <class V>                                    \
  AOT_INLINE V name(V a, V b) {                         \
    if constexpr (sizeof(V) == 32 && kIsSingle<V>) {    \
      return __builtin_ia32_##instruction##ps256(a, b); \
    } else if constexpr (sizeof(V) == 32) {             \
      return __builtin_ia32_##instruction##pd256(a, b); \
    } else {                                            \
      return select(is_first, a, b);                    \
    }                                                   \
  }
#else
#define AOT_EXTREMUM(name, instruction, is_first) \
  template <class V>                              \
  AOT_INLINE V name(V a, V b) {                   \
    return select(is_first, a, b);                \
  }
#endif
AOT_EXTREMUM(greater, max, lt<MaskOf<V>>(b, a))
AOT_EXTREMUM(lesser, min, lt<MaskOf<V>>(a, b))

#ifdef __AVX2__
// The entry that the lowest three bits of each lane name.
template <class Table, class Places>
AOT_INLINE Vec<Lane<Table>, kLanes<Places>> lookup(Table table, Places places) {
  if constexpr (kLanes<Places> > 8) {
    return join(lookup(table, half<0>(places)), lookup(table, half<1>(places)));
  } else if constexpr (kLanes<Places> < 8) {
    return half<0>(lookup(table, join(places, places)));
  } else {
    return (Table)__builtin_ia32_permvarsf256((Vec<float, 8>)table, (Vec<int, 8>)places);
  }
}
#endif

#ifdef __F16C__
template <class H>
AOT_INLINE Vec<float, kLanes<H>> from_float16(H x) {
  Vec<float, kLanes<H>> wide;
  if constexpr (sizeof wide > kRegisterBytes) {
    wide = join(from_float16(half<0>(x)), from_float16(half<1>(x)));
  } else if constexpr (kFillsRegisters<H>) {
#if __clang_major__ >= 16
    // Unlike an `asm`, this takes its operand from memory where it can, which saves a shuffle.
    wide = __builtin_convertvector((Vec<_Float16, kLanes<H>>)x, decltype(wide));
    asm("" : "+v"(wide));  // or Clang would narrow what follows to float16
#else
    asm("vcvtph2ps %1, %0" : "=v"(wide) : "vm"(x));
#endif
  } else {
    wide = half<0>(from_float16(join(x, x)));
  }
  return wide;
}

template <class V>
AOT_INLINE Vec<uint16_t, kLanes<V>> to_float16(V x) {
  Vec<uint16_t, kLanes<V>> narrow;
  if constexpr (sizeof(V) > kRegisterBytes) {
    narrow = join(to_float16(half<0>(x)), to_float16(half<1>(x)));
  } else if constexpr (sizeof narrow >= 16) {
    asm("vcvtps2ph $8, %1, %0" : "=v"(narrow) : "v"(x));
  } else {
    narrow = half<0>(to_float16(join(x, x)));
  }
  return narrow;
}
#endif

// Loads and stores that touch only the lanes of a mask, where kHasMaskedMoves says so.
#if defined(__AVX512F__)
template <class V>
constexpr bool kHasMaskedMoves = kFillsRegisters<V>;

template <class V>
AOT_INLINE uint64_t byte_mask(MaskOf<V> mask) {
  uint64_t bits;
  asm("vpmovb2m %1, %0" : "=k"(bits) : "v"(mask));
  return bits;
}
template <class V>
AOT_INLINE V masked_load(const char* from, MaskOf<V> mask) {
  V x;
  asm("vmovdqu8 %1, %0%{%2%}%{z%}"
      : "=v"(x)
      : "m"(*reinterpret_cast<const char (*)[sizeof(V)]>(from)), "Yk"(byte_mask<V>(mask)));
  return x;
}
template <class V>
AOT_INLINE void masked_store(char* to, V x, MaskOf<V> mask) {
  asm("vmovdqu8 %1, %0%{%2%}"
      : "+m"(*reinterpret_cast<char (*)[sizeof(V)]>(to))
      : "v"(x), "Yk"(byte_mask<V>(mask)));
}
#else
template <class V>
constexpr bool kHasMaskedMoves = kRegisterBytes == 32 && kFillsRegisters<V> && sizeof(Lane<V>) >= 4;

template <class V>
V masked_load(const char* from, MaskOf<V> mask);
template <class V>
void masked_store(char* to, V x, MaskOf<V> mask);
#endif

#if defined(__AVX2__) && !defined(__AVX512F__)
template <class V>
AOT_INLINE V masked_load(const char* from, MaskOf<V> mask) {
  V x;
  asm("vmaskmovps %1, %2, %0"
      : "=x"(x)
      : "m"(*reinterpret_cast<const char (*)[sizeof(V)]>(from)), "x"(mask));
  return x;
}
template <class V>
AOT_INLINE void masked_store(char* to, V x, MaskOf<V> mask) {
  asm("vmaskmovps %1, %2, %0"
      : "+m"(*reinterpret_cast<char (*)[sizeof(V)]>(to))
      : "x"(x), "x"(mask));
}
#endif

}  // namespace
}  // namespace aot
