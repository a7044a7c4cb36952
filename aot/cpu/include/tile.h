// Transposing a 2-D tile through registers, for elements of 1, 2, 4 and 8 bytes.
#pragma once

#include "cpu/include/memory.h"

namespace aot {
namespace {

// Interleaves the low (or high) halves of a and b, within each 16 bytes: one cheap instruction.
template <int Side, int High>
struct Unpacked {
  static constexpr int at(int i, int lanes) {
    return i % 2 * lanes + i / Side * Side + High * Side / 2 + i % Side / 2;
  }
};

// 16 bytes from each of Pieces rows, which lie Side rows apart.
template <int Pieces, int Side, class T, class Row>
AOT_INLINE auto load_pieces(Row row, int first) {
  if constexpr (Pieces == 1) {
    return load<Vec<T, Side>>(row(first));
  } else {
    return join(load_pieces<Pieces / 2, Side, T>(row, first),
                load_pieces<Pieces / 2, Side, T>(row, first + Pieces / 2 * Side));
  }
}

template <int Side, class T, class V, class Row>
AOT_INLINE void store_pieces(Row row, int first, V x) {
  if constexpr (kLanes<V> == Side) {
    store(row(first), x);
  } else {
    store_pieces<Side, T>(row, first, half<0>(x));
    store_pieces<Side, T>(row, first + kLanes<V> / 2, half<1>(x));
  }
}

// kSide elements from each of kRows rows of an array, which are kSide rows of a tile. The loads and
// stores themselves do the moves between 16-byte pieces.
template <class T, int Bytes = kRegisterBytes>
struct Block {
  static constexpr int kSide = 16 / sizeof(T);
  static constexpr int kPieces = sizeof(T) < 4 && Bytes > 32 ? 2 : Bytes / 16;
  static constexpr int kRows = kSide * kPieces;
  Vec<T, kRows> x[kSide];

  AOT_INLINE void transpose_pieces() {
    AOT_UNROLL for (int round = 1; round < kSide; round *= 2) {
      const Block old = *this;
      AOT_UNROLL for (int i = 0; i < kSide / 2; ++i) {
        x[2 * i] = shuffle<Unpacked<kSide, 0>>(old.x[i], old.x[i + kSide / 2]);
        x[2 * i + 1] = shuffle<Unpacked<kSide, 1>>(old.x[i], old.x[i + kSide / 2]);
      }
    }
  }

  template <class Row>
  AOT_INLINE void to_tile(T* tile, int64_t width, Row row) {
    AOT_UNROLL for (int i = 0; i < kSide; ++i) x[i] = load_pieces<kPieces, kSide, T>(row, i);
    transpose_pieces();
    AOT_UNROLL for (int i = 0; i < kSide; ++i) store(tile + i * width, x[i]);
  }

  template <class Row>
  AOT_INLINE void from_tile(const T* tile, int64_t width, Row row) {
    AOT_UNROLL for (int i = 0; i < kSide; ++i) x[i] = load<Vec<T, kRows>>(tile + i * width);
    transpose_pieces();
    AOT_UNROLL for (int i = 0; i < kSide; ++i) store_pieces<kSide, T>(row, i, x[i]);
  }
};

// Where the next block along an edge starts: the last one moves back over its neighbour.
AOT_INLINE int64_t block_start(int64_t next, int64_t extent, int64_t block) {
  return next < extent - block ? next : extent - block;
}

// Before the block at element i of some of an array's rows: fetches that line of the rows that come
// next. The processor does not fetch ahead across such long steps by itself.
template <class B, class T>
AOT_INLINE void prefetch_rows(const T* next, int64_t stride, int64_t i, int64_t length) {
  constexpr int64_t kLine = 64 / sizeof(T);
  if (i % kLine) return;
  next += (i + kLine < length ? i + kLine : length) - 1;
  AOT_UNROLL for (int row = 0; row < B::kRows; ++row) prefetch<1, true>(next + row * stride);
}

// What to fetch during the rows from j on. Whole long rows would not stay in the first cache.
template <class B, class T>
AOT_INLINE int64_t next_rows(int64_t j, int64_t stride, int64_t height, int64_t width,
                             int64_t onward) {
  if (height * sizeof(T) > 1024) return j * stride + 256 / sizeof(T);
  return j + B::kRows < width ? (j + B::kRows) * stride : onward;
}

// Sets tile[i * pitch + j] to array[j * stride + i]. The tile has at least 16 rows and then 64
// spare elements. The next tile is likely to begin `onward` elements further into the array.
template <class T>
__attribute__((noinline)) void fill_tile(T* tile, const T* array, int64_t stride, int64_t height,
                                         int64_t width, int64_t pitch, int64_t onward) {
  using B = Block<T>;
  const auto strip = [&](int64_t j, int64_t rows, auto row_offset) AOT_ALWAYS {
    const T* const ahead = array + next_rows<B, T>(j, stride, height, width, onward);
    for (int64_t next = 0; next < rows; next += B::kSide) {
      const int64_t i = block_start(next, rows, B::kSide);
      const T* corner = array + j * stride + i;
      prefetch_rows<B>(ahead, stride, next, rows);
      B().to_tile(tile + i * pitch + j, pitch,
                  [&](int row) AOT_ALWAYS { return corner + row_offset(row); });
    }
  };
  const auto whole = [&](int row) AOT_ALWAYS { return row * stride; };
  int64_t j = 0;
  if (height >= B::kSide && width >= B::kRows) {
    for (; j < width; j += B::kRows) strip(block_start(j, width, B::kRows), height, whole);
    return;
  }
  if (height >= B::kSide && width) {
    // A narrow strip repeats its final row. It spills into the tile's next, which is written later.
    strip(0, height, [&](int row) AOT_ALWAYS { return (row < width ? row : width - 1) * stride; });
    return;
  }
  // A piece may run on into the rows that follow, if those leave no gaps.
  for (; stride == height && j + B::kRows + B::kSide <= width; j += B::kRows) {
    strip(j, B::kSide, whole);
  }
  for (int64_t i = 0; i < height; ++i) {
    AOT_ROLLED for (int64_t k = j; k < width; ++k) tile[i * pitch + k] = array[k * stride + i];
  }
}

// The inverse of fill_tile.
template <class T>
__attribute__((noinline)) void drain_tile(const T* tile, T* array, int64_t stride, int64_t height,
                                          int64_t width, int64_t pitch, int64_t onward) {
  using B = Block<T>;
  if (height < B::kSide || width < B::kRows) {
    for (int64_t i = 0; i < height; ++i) {
      AOT_ROLLED for (int64_t j = 0; j < width; ++j) array[j * stride + i] = tile[i * pitch + j];
    }
    return;
  }
  for (int64_t next_j = 0; next_j < width; next_j += B::kRows) {
    const T* const ahead = array + next_rows<B, T>(next_j, stride, height, width, onward);
    for (int64_t next_i = 0; next_i < height; next_i += B::kSide) {
      const int64_t i = block_start(next_i, height, B::kSide);
      const int64_t j = block_start(next_j, width, B::kRows);
      T* corner = array + j * stride + i;
      prefetch_rows<B>(ahead, stride, next_i, height);
      B().from_tile(tile + i * pitch + j, pitch,
                    [&](int row) AOT_ALWAYS { return corner + row * stride; });
    }
  }
}

}  // namespace
}  // namespace aot
