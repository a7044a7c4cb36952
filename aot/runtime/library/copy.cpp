// The one strided copy, which repacks any layout that kernels cannot take.
#include <string.h>

#include "runtime/library/steps.h"

namespace aot {
namespace {

// A task is a block of the last two dimensions. For a transpose it is a tile whose cache lines,
// on both sides, are used up before they are evicted.
struct Blocks {
  Copy copy;
  int64_t height, width;
  int64_t down, across;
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

template <int kBytes>
uint32_t copy_blocks(const Frame& frame, int64_t begin, int64_t end) {
  const Blocks& blocks = *reinterpret_cast<const Blocks*>(frame.workspace);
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
  constexpr int64_t kTile = 32, kBlockElements = 4096;
  Blocks blocks = {simplified, 0, 0, 0, 0};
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
  const int64_t widest = narrow ? 8 * kTile : nearest != columns ? kTile : kBlockElements;
  blocks.width = minimum(copy.shape[columns], widest);
  blocks.height = kBlockElements / blocks.width;
  blocks.across = (copy.shape[columns] + blocks.width - 1) / blocks.width;
  blocks.down = (copy.shape[rows] + blocks.height - 1) / blocks.height;
  int64_t planes = 1;
  for (int dim = 0; dim < rows; ++dim) planes *= copy.shape[dim];

  constexpr Tasks kByItemsize[] = {copy_blocks<1>, copy_blocks<2>, copy_blocks<4>, copy_blocks<8>};
  Frame frame = {};
  frame.workspace = reinterpret_cast<char*>(&blocks);
  parallel_for(kByItemsize[__builtin_ctz(copy.itemsize)], frame,
               planes * blocks.down * blocks.across,
               planes * copy.shape[rows] * copy.shape[columns] / 2);
}

}  // namespace aot
