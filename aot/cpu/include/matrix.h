// The instructions that multiply several pairs of numbers into one sum.
#pragma once

#include "cpu/include/memory.h"

namespace aot {
namespace {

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

// The loop IR's MultiplyTiles. T is int8_t, or the bits of a bfloat16.
template <class Sum, class T>
AOT_INLINE void multiply_tiles(Sum* sums, int64_t sums_pitch, const T* left, int64_t left_pitch,
                               const T* right, int64_t steps, bool is_first, const T* upcoming,
                               int64_t upcoming_pitch, int64_t upcoming_rows) {
  constexpr int kDepth = 4 * kTileWords / sizeof(T);
  const int64_t sums_bytes = 4 * sums_pitch, left_bytes = sizeof(T) * left_pitch;
  const int64_t right_bytes = 4 * kTileSide;
  Sum* const lower = sums + 16 * sums_pitch;
  if (is_first) {
    asm volatile("tilezero %%tmm0; tilezero %%tmm1; tilezero %%tmm2; tilezero %%tmm3" ::);
  } else {
    AOT_LOAD_TILE(0, sums, sums_bytes);
    AOT_LOAD_TILE(1, sums + 16, sums_bytes);
    AOT_LOAD_TILE(2, lower, sums_bytes);
    AOT_LOAD_TILE(3, lower + 16, sums_bytes);
  }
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
  AOT_STORE_TILE(0, sums, sums_bytes);
  AOT_STORE_TILE(1, sums + 16, sums_bytes);
  AOT_STORE_TILE(2, lower, sums_bytes);
  AOT_STORE_TILE(3, lower + 16, sums_bytes);
}
#else
// The same in plain loops, so that any processor can test the code around it.
struct TileRegisters {
  TileRegisters() {}
};

AOT_INLINE int32_t widened(int8_t x) { return x; }
AOT_INLINE float widened(uint16_t bits) { return __builtin_bit_cast(float, uint32_t{bits} << 16); }

template <class Sum, class T>
void multiply_tiles(Sum* sums, int64_t sums_pitch, const T* left, int64_t left_pitch,
                    const T* right, int64_t steps, bool is_first, const T*, int64_t, int64_t) {
  constexpr int kGroup = 4 / sizeof(T);
  for (int row = 0; row < kTileSide; ++row) {
    for (int column = 0; column < kTileSide; ++column) {
      Sum sum = is_first ? 0 : sums[row * sums_pitch + column];
      for (int64_t k = 0; k < steps * kTileWords * kGroup; ++k) {
        const T other = right[(k / kGroup * kTileSide + column) * kGroup + k % kGroup];
        sum += widened(left[row * left_pitch + k]) * widened(other);
      }
      sums[row * sums_pitch + column] = sum;
    }
  }
}
#endif

}  // namespace
}  // namespace aot
