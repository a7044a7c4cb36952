// The one strided copy, which repacks any layout that kernels cannot take.
#include <string.h>

// Vectors wider than the baseline's pass only between inlined functions.
#pragma GCC diagnostic ignored "-Wpsabi"

#include "cpu/include/tile.h"
#include "runtime/library/steps.h"

namespace aot {
namespace {

constexpr int64_t kTile = 64, kBlockElements = kTile * kTile, kWidest = 1024;

// A task is a block of the last two dimensions, and the last along each also takes what is left.
// Where the two sides run different ways, it is a tile.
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

// Elements that are contiguous down the source and across the target. Steps count elements.
template <class T>
struct Tile {
  T* target;
  const T* source;
  int64_t target_step, source_step;
  int64_t height, width;
  bool ends_its_rows;  // so the next tile is below the first, and not beside this one
  int64_t left;
};

// Down a few of the source's runs at a time, as `fill_tile` goes. But this target is too large for
// the first-level cache, and has no room to spare.
template <class T, int kVectorBytes>
AOT_INLINE void transpose(const Tile<T> tile) {
  using B = Block<T, kVectorBytes>;
  constexpr int64_t kLine = kLineBytes / sizeof(T);
  // Of the target's lines, each strip of blocks fetches its share of those that come next.
  constexpr int kStripsInLine = kLine / B::kRows, kShare = B::kSide / kStripsInLine;
  for (int64_t column = 0; column < tile.width; column += B::kRows) {
    const int64_t left = block_start(column, tile.width, B::kRows);
    const T* const source = tile.source + left * tile.source_step;
    T* const target = tile.target + left;
    const bool wraps = tile.ends_its_rows && column + B::kRows >= tile.width;
    const T* const next_source = wraps ? tile.source - tile.left * tile.source_step + tile.height
                                       : source + B::kRows * tile.source_step;
    const int64_t first_shared = column / B::kRows % kStripsInLine * kShare;
    const T* const next_target = target + kLine + first_shared * tile.target_step;
    AOT_ROLLED for (int64_t row = 0; row < tile.height; row += B::kSide) {
      const int64_t top = block_start(row, tile.height, B::kSide);
      prefetch_rows<B>(next_source, tile.source_step, row, tile.height);
      AOT_UNROLL for (int at = 0; at < kShare; ++at) {
        prefetch<1, true>(next_target + (top + at) * tile.target_step);
      }
      B().to_tile(target + top * tile.target_step, tile.target_step,
                  [&](int at) AOT_ALWAYS { return source + top + at * tile.source_step; });
    }
  }
}

template <class T>
#ifdef __x86_64__
[[gnu::target("avx2")]]
#endif
void transpose_with_avx2(const Tile<T>& tile) {
  transpose<T, 32>(tile);
}

template <class T>
uint32_t copy_blocks(const Word* arguments, int64_t begin, int64_t end) {
  constexpr int kBytes = sizeof(T);
  const Blocks& blocks = *static_cast<const Blocks*>(arguments[0].pointer);
  const Copy& copy = blocks.copy;
  const int rows = copy.rank - 2, columns = copy.rank - 1;
  for (int64_t task = begin; task < end; ++task) {
    const int64_t across = task % blocks.across, down = task / blocks.across % blocks.down;
    const int64_t left = across * blocks.width, top = down * blocks.height;
    char* target = copy.target + left * copy.target_strides[columns];
    const char* source = copy.source + left * copy.source_strides[columns];
    int64_t outer = task / blocks.across / blocks.down;
    for (int dim = rows - 1; dim >= 0; outer /= copy.shape[dim--]) {
      target += outer % copy.shape[dim] * copy.target_strides[dim];
      source += outer % copy.shape[dim] * copy.source_strides[dim];
    }
    const int64_t bottom = down + 1 < blocks.down ? top + blocks.height : copy.shape[rows];
    const int64_t width = across + 1 < blocks.across ? blocks.width : copy.shape[columns] - left;
    if (blocks.transposes) {
      const int64_t target_step = copy.target_strides[rows] / kBytes;
      const Tile<T> tile = {reinterpret_cast<T*>(target) + top * target_step,
                            reinterpret_cast<const T*>(source) + top,
                            target_step,
                            copy.source_strides[columns] / kBytes,
                            bottom - top,
                            width,
                            across + 1 == blocks.across,
                            left};
      if (width >= Block<T, 32>::kRows && cpu_target() >= kAvx2) {
        transpose_with_avx2(tile);
      } else {
        transpose<T, 16>(tile);
      }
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
  const int64_t steps = copy.source_strides[columns] | copy.target_strides[rows];
  blocks.transposes = copy.source_strides[rows] == copy.itemsize && steps % copy.itemsize == 0 &&
                      copy.target_strides[columns] == copy.itemsize &&
                      minimum(copy.shape[rows], copy.shape[columns]) >= 16 / copy.itemsize;
  const bool tiled = nearest != columns || narrow;
  const int64_t height = blocks.transposes ? kTile : tiled ? minimum(copy.shape[rows], kTile) : 1;
  blocks.width =
      minimum(copy.shape[columns], blocks.transposes ? kWidest : kBlockElements / height);
  blocks.height = blocks.transposes ? kTile : kBlockElements / blocks.width;
  blocks.across = copy.shape[columns] / blocks.width;
  blocks.down = maximum(copy.shape[rows] / blocks.height, 1);
  int64_t planes = 1;
  for (int dim = 0; dim < rows; ++dim) planes *= copy.shape[dim];

  constexpr Tasks kByItemsize[] = {copy_blocks<uint8_t>, copy_blocks<uint16_t>,
                                   copy_blocks<uint32_t>, copy_blocks<uint64_t>};
  launch(kByItemsize[__builtin_ctz(copy.itemsize)], planes * blocks.down * blocks.across,
         planes * copy.shape[rows] * copy.shape[columns] / 2, static_cast<void*>(&blocks));
}

}  // namespace aot
