// Transposing a 2-D tile through registers, for elements of 1, 2, 4 and 8 bytes.
#pragma once

#include "cpu/memory.h"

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

template <class T>
struct Block {
  static constexpr int kSide = 16 / sizeof(T);
  static constexpr int kPieces = sizeof(T) < 4 && kRegisterBytes > 32 ? 2 : kRegisterBytes / 16;
  static constexpr int kRows = kSide * kPieces;

  // Turns kSide elements of kRows rows. The loads themselves do the moves between 16-byte pieces.
  template <class Row>
  static AOT_INLINE void transpose(T* to, int64_t pitch, Row row) {
    Vec<T, kRows> x[kSide], y[kSide];
    AOT_UNROLL for (int i = 0; i < kSide; ++i) x[i] = load_pieces<kPieces, kSide, T>(row, i);
    AOT_UNROLL for (int round = 1; round < kSide; round *= 2) {
      AOT_UNROLL for (int i = 0; i < kSide / 2; ++i) {
        y[2 * i] = shuffle<Unpacked<kSide, 0>>(x[i], x[i + kSide / 2]);
        y[2 * i + 1] = shuffle<Unpacked<kSide, 1>>(x[i], x[i + kSide / 2]);
      }
      AOT_UNROLL for (int i = 0; i < kSide; ++i) x[i] = y[i];
    }
    AOT_UNROLL for (int i = 0; i < kSide; ++i) store(to + i * pitch, x[i]);
  }
};

// Sets tile[i * width + j] to from[j * stride + i]. The tile needs 64 spare elements at its end.
//
// Edges take no masks. A last block along i moves back over its neighbour. A last block along j
// repeats its final row and spills into the next row of the tile, so it goes first.
template <class T>
__attribute__((noinline)) void transpose_tile(T* tile, const T* from, int64_t stride,
                                              int64_t height, int64_t width) {
  using B = Block<T>;
  if (height < B::kSide) {
    for (int64_t j = 0; j < width; ++j) {
      for (int64_t i = 0; i < height; ++i) tile[i * width + j] = from[j * stride + i];
    }
    return;
  }
  const auto strip = [&](int64_t j, auto row_offset) AOT_ALWAYS {
    for (int64_t next = 0; next < height; next += B::kSide) {
      const int64_t i = next < height - B::kSide ? next : height - B::kSide;
      const T* corner = from + j * stride + i;
      B::transpose(tile + i * width + j, width,
                   [&](int row) AOT_ALWAYS { return corner + row_offset(row); });
    }
  };
  const int64_t ragged = width % B::kRows;
  if (ragged) {
    strip(width - ragged,
          [&](int row) AOT_ALWAYS { return (row < ragged ? row : ragged - 1) * stride; });
  }
  for (int64_t j = 0; j < width - ragged; j += B::kRows) {
    strip(j, [&](int row) AOT_ALWAYS { return row * stride; });
  }
}

}  // namespace
}  // namespace aot
