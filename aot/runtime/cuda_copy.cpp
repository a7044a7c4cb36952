// The strided copy that repacks odd layouts. Its two kernels are in aot/cuda/repack.py.
#include "runtime/cuda.h"
#include "runtime/cuda_launch.h"

namespace aot::cuda {
namespace {

constexpr int kMaxRank = kMaxCopyRank + 1;  // the last is for the pieces of an unaligned element
constexpr int64_t kFlatBlock = 512, kTileSide = 32, kShortestTiled = 8;

struct Dimension {
  int64_t extent, target_stride, source_stride;
};

int64_t magnitude(int64_t value) { return value < 0 ? -value : value; }
int64_t blocks_for(int64_t count, int64_t block) { return (count + block - 1) / block; }

// Dimensions from the target's fastest to its slowest, merged where both layouts allow.
struct Walk {
  Dimension dimensions[kMaxRank];
  int rank = 0;

  void add(Dimension dimension) {
    if (dimension.extent == 1) return;
    int at = rank++;
    const int64_t step = magnitude(dimension.target_stride);
    for (; at > 0 && magnitude(dimensions[at - 1].target_stride) > step; --at) {
      dimensions[at] = dimensions[at - 1];
    }
    dimensions[at] = dimension;
  }

  void merge() {
    int last = 0;
    for (int at = 1; at < rank; ++at) {
      Dimension &inner = dimensions[last], outer = dimensions[at];
      if (outer.target_stride == inner.target_stride * inner.extent &&
          outer.source_stride == inner.source_stride * inner.extent) {
        inner.extent *= outer.extent;
      } else {
        dimensions[++last] = outer;
      }
    }
    if (rank) rank = last + 1;
  }

  // Whether tiles pay. If so, the source's fastest dimension is moved to the second place.
  bool arrange_for_tiles() {
    int fastest = 0;
    for (int at = 1; at < rank; ++at) {
      const int64_t step = magnitude(dimensions[at].source_stride);
      if (step && step < magnitude(dimensions[fastest].source_stride)) fastest = at;
    }
    if (!fastest || minimum(dimensions[0].extent, dimensions[fastest].extent) < kShortestTiled) {
      return false;
    }
    const Dimension second = dimensions[1];
    dimensions[1] = dimensions[fastest];
    dimensions[fastest] = second;
    return true;
  }
};

}  // namespace

bool copy(void* target, const int64_t* target_strides, const void* source,
          const int64_t* source_strides, const int64_t* shape, int rank, int itemsize,
          void* stream) {
  Walk walk;
  uint64_t offsets = word(target) | word(source) | itemsize;
  int64_t count = 1;
  for (int dim = 0; dim < rank; ++dim) {
    if (shape[dim] == 0) return true;
    count *= shape[dim];
    if (shape[dim] > 1) offsets |= target_strides[dim] | source_strides[dim];
    walk.add({shape[dim], target_strides[dim], source_strides[dim]});
  }
  const int64_t piece = offsets & -offsets;
  count *= itemsize / piece;
  walk.add({itemsize / piece, piece, piece});
  walk.merge();
  const bool tiled = walk.arrange_for_tiles();

  uint64_t arguments[5 + 3 * kMaxRank] = {word(target), word(source), word(piece), word(count),
                                          word(int64_t{walk.rank})};
  __builtin_memcpy(arguments + 5, walk.dimensions, walk.rank * sizeof(Dimension));
  int64_t blocks = blocks_for(count, kFlatBlock);
  if (tiled) {
    const int64_t width = walk.dimensions[0].extent, height = walk.dimensions[1].extent;
    blocks =
        count / (width * height) * blocks_for(width, kTileSide) * blocks_for(height, kTileSide);
  }
  const Kernel* kernel = tiled ? kCatalog.tiled_copy : kCatalog.flat_copy;
  return launch(*kernel, {blocks, 1, 1}, arguments, 5 + 3 * kMaxRank, stream);
}

}  // namespace aot::cuda
