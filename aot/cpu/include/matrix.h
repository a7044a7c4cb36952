// The instructions that multiply several pairs of numbers into one sum.
#pragma once

#include "cpu/include/memory.h"
#include "cpu/include/native.h"

namespace aot {
namespace {

// A multiply-add that overwrites the sum. With a whole tile of sums to place, GCC would overwrite
// factors instead, and then move and spill the sums.
template <class V>
AOT_INLINE V add_product(V a, V b, V sum) {
#if defined(__FMA__) && !defined(__clang__)
  if constexpr (sizeof(V) > kRegisterBytes) {
    return fma(a, b, sum);
  } else if constexpr (sizeof(Lane<V>) == 4) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    asm("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
  return sum;
#else
  return fma(a, b, sum);
#endif
}

// Each lane is two int16. Gives the sum of the products of the low ones and of the high ones.
template <class V>
AOT_INLINE Vec<int32_t, kLanes<V>> pair_products(V a, V b) {
  using I = Vec<int32_t, kLanes<V>>;
#ifdef __AVX2__
  I sums;
  asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return ((I)(a << 16) >> 16) * ((I)(b << 16) >> 16) + ((I)a >> 16) * ((I)b >> 16);
#endif
}

// Four tiles of sums make a square of this side. A row of any tile is 16 words.
constexpr int kTileSide = 32;
constexpr int kTileWords = 16;
// The terms in one step. T is int8_t, or the bits of a bfloat16.
template <class T>
constexpr int kTileDepth = 4 * kTileWords / sizeof(T);

#ifdef __AMX_TILE__
// Makes all eight tiles 16 rows of 64 bytes, until it ends. Others may want them otherwise.
struct TileRegisters {
  AOT_INLINE TileRegisters() {
    struct alignas(64) Configuration {
      uint8_t palette, start_row, reserved[14];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    static constexpr Configuration kWhole = {
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("ldtilecfg %0" : : "m"(kWhole));
  }
  AOT_INLINE ~TileRegisters() { asm volatile("tilerelease"); }
};

#define AOT_LOAD_TILE(tile, from, pitch) \
  asm volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(from), "r"(pitch) : "memory")
// For what is read once, and must not push the rest out of the first cache.
#define AOT_STREAM_TILE(tile, from, pitch) \
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm" #tile : : "r"(from), "r"(pitch) : "memory")
#define AOT_STORE_TILE(tile, to, pitch) \
  asm volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"(pitch) : "memory")
#define AOT_MULTIPLY_TILE(sums, left, right)                                  \
  if constexpr (sizeof(T) == 2) {                                             \
    asm volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums::); \
  } else {                                                                    \
    asm volatile("tdpbssd %%tmm" #right ", %%tmm" #left ", %%tmm" #sums::);   \
  }

template <class Sum>
AOT_INLINE void load_sums(const Sum* sums, int64_t pitch, bool is_first) {
  if (is_first) {
    asm volatile("tilezero %%tmm0; tilezero %%tmm1; tilezero %%tmm2; tilezero %%tmm3" ::);
    return;
  }
  AOT_LOAD_TILE(0, sums, 4 * pitch);
  AOT_LOAD_TILE(1, sums + 16, 4 * pitch);
  AOT_LOAD_TILE(2, sums + 16 * pitch, 4 * pitch);
  AOT_LOAD_TILE(3, sums + 16 * pitch + 16, 4 * pitch);
}

template <class Sum>
AOT_INLINE void store_sums(Sum* sums, int64_t pitch) {
  AOT_STORE_TILE(0, sums, 4 * pitch);
  AOT_STORE_TILE(1, sums + 16, 4 * pitch);
  AOT_STORE_TILE(2, sums + 16 * pitch, 4 * pitch);
  AOT_STORE_TILE(3, sums + 16 * pitch + 16, 4 * pitch);
}

// The loop IR's MultiplyTiles.
template <class Sum, class T>
AOT_INLINE void multiply_tiles(Sum* sums, int64_t sums_pitch, const T* left, const T* right,
                               int64_t steps, bool is_first, int64_t left_pitch, const T* upcoming,
                               int64_t upcoming_pitch, int64_t upcoming_rows) {
  constexpr int kDepth = kTileDepth<T>;
  const int64_t left_bytes = sizeof(T) * left_pitch, right_bytes = 4 * kTileSide;
  load_sums(sums, sums_pitch, is_first);
  for (; steps > 0; --steps, left += kDepth, right += kDepth * kTileSide, upcoming += kDepth) {
    AOT_LOAD_TILE(4, left, left_bytes);
    AOT_STREAM_TILE(6, right, right_bytes);
    AOT_MULTIPLY_TILE(0, 4, 6)
    AOT_STREAM_TILE(7, right + kDepth, right_bytes);
    AOT_MULTIPLY_TILE(1, 4, 7)
    AOT_LOAD_TILE(5, left + 16 * left_pitch, left_bytes);
    AOT_MULTIPLY_TILE(2, 5, 6)
    AOT_MULTIPLY_TILE(3, 5, 7)
    for (int64_t row = 0; row < upcoming_rows; ++row) prefetch<1>(upcoming + row * upcoming_pitch);
  }
  store_sums(sums, sums_pitch);
}

// The loop IR's MultiplyWindows.
template <class Sum, class T>
AOT_INLINE void multiply_windows(Sum* sums, int64_t sums_pitch, const T* left, const T* right,
                                 int64_t steps, bool is_first, int64_t right_pitch,
                                 const int64_t* places) {
  constexpr int kDepth = kTileDepth<T>;
  const int64_t left_bytes = 4 * kTileWords, right_bytes = sizeof(T) * right_pitch;
  load_sums(sums, sums_pitch, is_first);
  for (int64_t step = 0; step < steps; ++step, left += kDepth * kTileSide) {
    const T* const window = right + places[step];
    AOT_STREAM_TILE(4, left, left_bytes);
    AOT_LOAD_TILE(6, window, right_bytes);
    AOT_MULTIPLY_TILE(0, 4, 6)
    AOT_LOAD_TILE(7, window + kDepth, right_bytes);
    AOT_MULTIPLY_TILE(1, 4, 7)
    AOT_STREAM_TILE(5, left + 16 * kDepth, left_bytes);
    AOT_MULTIPLY_TILE(2, 5, 6)
    AOT_MULTIPLY_TILE(3, 5, 7)
  }
  store_sums(sums, sums_pitch);
}
#else
// The same in plain loops, so that any processor can test the code around it.
struct TileRegisters {
  TileRegisters() {}
};

AOT_INLINE int32_t widened(int8_t x) { return x; }
AOT_INLINE float widened(uint16_t bits) { return __builtin_bit_cast(float, uint32_t{bits} << 16); }

template <class Sum, class T>
void multiply_step(Sum* sums, int64_t sums_pitch, const T* left, int64_t left_pitch, const T* right,
                   int64_t right_pitch) {
  constexpr int kGroup = 4 / sizeof(T);
  for (int row = 0; row < kTileSide; ++row) {
    for (int column = 0; column < kTileSide; ++column) {
      for (int k = 0; k < kTileDepth<T>; ++k) {
        const T other = right[k / kGroup * right_pitch + column * kGroup + k % kGroup];
        sums[row * sums_pitch + column] += widened(left[row * left_pitch + k]) * widened(other);
      }
    }
  }
}

template <class Sum>
void clear_sums(Sum* sums, int64_t pitch) {
  for (int row = 0; row < kTileSide; ++row) __builtin_memset(sums + row * pitch, 0, 4 * kTileSide);
}

template <class Sum, class T>
void multiply_tiles(Sum* sums, int64_t sums_pitch, const T* left, const T* right, int64_t steps,
                    bool is_first, int64_t left_pitch, const T*, int64_t, int64_t) {
  if (is_first) clear_sums(sums, sums_pitch);
  for (; steps > 0; --steps, left += kTileDepth<T>, right += kTileDepth<T> * kTileSide) {
    multiply_step(sums, sums_pitch, left, left_pitch, right, 4 / sizeof(T) * kTileSide);
  }
}

template <class Sum, class T>
void multiply_windows(Sum* sums, int64_t sums_pitch, const T* left, const T* right, int64_t steps,
                      bool is_first, int64_t right_pitch, const int64_t* places) {
  if (is_first) clear_sums(sums, sums_pitch);
  for (int64_t step = 0; step < steps; ++step, left += kTileDepth<T> * kTileSide) {
    multiply_step(sums, sums_pitch, left, kTileDepth<T>, right + places[step], right_pitch);
  }
}
#endif

}  // namespace
}  // namespace aot
