// The one strided copy, which repacks any layout that kernels cannot take.
#include <string.h>

#include "runtime/library/steps.h"

namespace aot {
namespace {

constexpr int64_t kTile = 64, kBlockElements = kTile * kTile, kWidest = 1024;

// A task is a block of the last two dimensions. Where the two sides run different ways, it is a
// tile.
struct Blocks {
  Copy copy;
  int64_t height, width;
  int64_t down, across;
  bool transposes;  // the source is contiguous down, and the target across
};

void move_dimension(Copy& copy, int from, int to) {
  int64_t* const fields[] = {copy.shape, copy.target_strides, copy.source_strides};
  for (int64_t* field : fields) {
    const int64_t moved = field[from];
    for (int dim = from; dim < to; ++dim) field[dim] = field[dim + 1];
    for (int dim = from; dim > to; --dim) field[dim] = field[dim - 1];
    field[to] = moved;
  }
}

template <int kBytes>
void copy_row(char* target, int64_t target_step, const char* source, int64_t source_step,
              int64_t count) {
  if (target_step == kBytes && source_step == kBytes) {
    memcpy(target, source, count * kBytes);
    return;
  }
#pragma GCC unroll 4
  for (int64_t at = 0; at < count; ++at) {
    memcpy(target + at * target_step, source + at * source_step, kBytes);
  }
}

using Bytes = uint8_t __attribute__((vector_size(16)));

// Byte `at` of the vector that alternates the elements in one half of two others.
constexpr int zipped(int itemsize, int half, int at) {
  const int element = at / itemsize;
  return element % 2 * 16 + half * 8 + element / 2 * itemsize + at % itemsize;
}

template <int kBytes, int kHalf, int... kAt>
Bytes zip(Bytes a, Bytes b) {
  if constexpr (sizeof...(kAt) < 16) {
    return zip<kBytes, kHalf, kAt..., sizeof...(kAt)>(a, b);
  } else {
    return __builtin_shufflevector(a, b, zipped(kBytes, kHalf, kAt)...);
  }
}

// Transposes a square with one vector a side, by zipping rows that are half the square apart.
template <int kBytes>
void transpose_square(char* target, int64_t target_step, const char* source, int64_t source_step) {
  constexpr int kSide = 16 / kBytes;
  Bytes rows[kSide], next[kSide];
#pragma GCC unroll 16
  for (int row = 0; row < kSide; ++row) memcpy(&rows[row], source + row * source_step, 16);
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
#pragma GCC unroll 8
    for (int row = 0; row < kSide / 2; ++row) {
      next[2 * row] = zip<kBytes, 0>(rows[row], rows[row + kSide / 2]);
      next[2 * row + 1] = zip<kBytes, 1>(rows[row], rows[row + kSide / 2]);
    }
    memcpy(rows, next, sizeof rows);
  }
#pragma GCC unroll 16
  for (int row = 0; row < kSide; ++row) memcpy(target + row * target_step, &rows[row], 16);
}

// In strips as wide as a cache line of the target, so that each line is used up at once. The
// processor does not fetch ahead across the source's long steps by itself.
template <int kBytes>
void transpose_tile(char* target, int64_t target_step, const char* source, int64_t source_step,
                    int64_t height, int64_t width) {
  constexpr int kSide = 16 / kBytes, kStrip = kLineBytes / kBytes, kAhead = 32;
  for (int64_t strip = 0; strip < width; strip += kStrip) {
    // The last square of each side steps back to stay inside.
    for (int64_t row = 0; row < height; row += kSide) {
      const int64_t top = minimum(row, height - kSide);
      const char* ahead = source + (strip + kAhead + row % kStrip) * source_step;
      ahead += minimum(row | (kStrip - 1), height - 1) * kBytes;
#pragma GCC unroll 16
      for (int at = 0; at < kSide; ++at) __builtin_prefetch(ahead + at * source_step, 0, 2);
      for (int64_t column = strip; column < minimum(strip + kStrip, width); column += kSide) {
        const int64_t left = minimum(column, width - kSide);
        transpose_square<kBytes>(target + top * target_step + left * kBytes, target_step,
                                 source + left * source_step + top * kBytes, source_step);
      }
    }
    if (reinterpret_cast<uintptr_t>(source) % kLineBytes == 0 && source_step % kLineBytes == 0) {
      continue;
    }
    for (int at = 0; at < kStrip; ++at) {
      __builtin_prefetch(source + (strip + kAhead + at) * source_step, 0, 2);
    }
  }
}

template <int kBytes>
uint32_t copy_blocks(const Word* arguments, int64_t begin, int64_t end) {
  const Blocks& blocks = *static_cast<const Blocks*>(arguments[0].pointer);
  const Copy& copy = blocks.copy;
  const int rows = copy.rank - 2, columns = copy.rank - 1;
  for (int64_t task = begin; task < end; ++task) {
    const int64_t left = task % blocks.across * blocks.width;
    const int64_t top = task / blocks.across % blocks.down * blocks.height;
    char* target = copy.target + left * copy.target_strides[columns];
    const char* source = copy.source + left * copy.source_strides[columns];
    int64_t outer = task / blocks.across / blocks.down;
    for (int dim = rows - 1; dim >= 0; outer /= copy.shape[dim--]) {
      target += outer % copy.shape[dim] * copy.target_strides[dim];
      source += outer % copy.shape[dim] * copy.source_strides[dim];
    }
    const int64_t bottom = minimum(top + blocks.height, copy.shape[rows]);
    const int64_t width = minimum(blocks.width, copy.shape[columns] - left);
    if (blocks.transposes && minimum(bottom - top, width) >= 16 / kBytes) {
      transpose_tile<kBytes>(target + top * copy.target_strides[rows], copy.target_strides[rows],
                             source + top * kBytes, copy.source_strides[columns], bottom - top,
                             width);
      continue;
    }
    for (int64_t row = top; row < bottom; ++row) {
      copy_row<kBytes>(target + row * copy.target_strides[rows], copy.target_strides[columns],
                       source + row * copy.source_strides[rows], copy.source_strides[columns],
                       width);
    }
  }
  return 0;
}

}  // namespace

void simplify(Copy& copy) {
  int rank = 0;
  for (int dim = 0; dim < copy.rank; ++dim) {
    // A target's stride is 0 only where the source repeats too.
    if (copy.shape[dim] == 1 || !copy.target_strides[dim]) continue;
    const int64_t stride = magnitude(copy.target_strides[dim]);
    int place = rank++;
    while (place && magnitude(copy.target_strides[place - 1]) < stride) --place;
    move_dimension(copy, dim, place);
  }
  copy.rank = 0;
  for (int dim = 0; dim < rank; ++dim) {
    int64_t extent = copy.shape[dim];
    if (const int last = copy.rank - 1;
        last >= 0 && copy.target_strides[last] == copy.target_strides[dim] * extent &&
        copy.source_strides[last] == copy.source_strides[dim] * extent) {
      extent *= copy.shape[--copy.rank];
    }
    copy.shape[copy.rank] = extent;
    copy.target_strides[copy.rank] = copy.target_strides[dim];
    copy.source_strides[copy.rank++] = copy.source_strides[dim];
  }
}

void copy_on_cpu(const Copy& simplified) {
  Blocks blocks = {simplified, 0, 0, 0, 0, false};
  Copy& copy = blocks.copy;
  while (copy.rank < 2) {
    copy.shape[copy.rank] = 1;
    copy.target_strides[copy.rank] = copy.source_strides[copy.rank] = 0;
    move_dimension(copy, copy.rank++, 0);
  }
  const int rows = copy.rank - 2, columns = copy.rank - 1;
  int nearest = columns;
  for (int dim = 0; dim < columns; ++dim) {
    const int64_t stride = magnitude(copy.source_strides[dim]);
    if (stride && stride < magnitude(copy.source_strides[nearest])) nearest = dim;
  }
  if (nearest != columns) move_dimension(copy, nearest, rows);
  // The inner loop should be the long one.
  const bool narrow = copy.shape[columns] < 8 && copy.shape[rows] > copy.shape[columns];
  if (narrow) move_dimension(copy, columns, rows);
  blocks.transposes = copy.source_strides[rows] == copy.itemsize &&
                      copy.target_strides[columns] == copy.itemsize &&
                      minimum(copy.shape[rows], copy.shape[columns]) >= 16 / copy.itemsize;
  const bool tiled = nearest != columns || narrow;
  const int64_t height = blocks.transposes ? kTile : tiled ? minimum(copy.shape[rows], kTile) : 1;
  blocks.width =
      minimum(copy.shape[columns], blocks.transposes ? kWidest : kBlockElements / height);
  blocks.height = blocks.transposes ? kTile : kBlockElements / blocks.width;
  blocks.across = (copy.shape[columns] + blocks.width - 1) / blocks.width;
  blocks.down = (copy.shape[rows] + blocks.height - 1) / blocks.height;
  int64_t planes = 1;
  for (int dim = 0; dim < rows; ++dim) planes *= copy.shape[dim];

  constexpr Tasks kByItemsize[] = {copy_blocks<1>, copy_blocks<2>, copy_blocks<4>, copy_blocks<8>};
  launch(kByItemsize[__builtin_ctz(copy.itemsize)], planes * blocks.down * blocks.across,
         planes * copy.shape[rows] * copy.shape[columns] / 2, static_cast<void*>(&blocks));
}

}  // namespace aot
