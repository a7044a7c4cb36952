// Arrays whose rows are not contiguous, without a whole copy. Both ways rest on the plan's
// separable sizes, along which its slices are independent.
#include <stdlib.h>
#include <string.h>

#include "runtime/library/steps.h"
#include "runtime/threads/threads.h"

namespace aot {
namespace {

// A block's share of all arrays, which should stay in the second-level cache.
constexpr int64_t kBlockBytes = 1 << 19;
// Kernels stream through their rows, and so want spans this many times as long as a copy does.
constexpr int64_t kStreamedSpans = 128;
// A block is not cut where that would split cache lines. Past this, one whole copy is better.
constexpr int64_t kMostRepackedBytes = 1 << 22;

// One array, by the dimensions of the frame.
struct Slices {
  const Operand& array;
  const ArraySlot& slot;
  const int8_t* sizes;
  int rank = 0;
  int64_t extents[kMaxFrameRank];

  Slices(const Call& call, int at)
      : array(call.operands[call.binding->arrays[at].operand]),
        slot(call.binding->arrays[at]),
        sizes(slot.separable_sizes) {
    const Shape& shape = *call.variant->shapes[slot.operand];
    for (int dim = 0; dim < shape.rank; ++dim) {
      if (dim != shape.leading) {
        extents[rank++] = array.shape[position(array, shape, dim)];
        continue;
      }
      for (int part = 1; part <= kLeadingParts; ++part) {
        extents[rank++] = call.integers[kLeading + part];
      }
    }
  }

  // Narrows it to a block with these sizes. A stencil's margin stays.
  Slices& within(const Call& call, const int64_t* block) {
    for (int dim = 0; dim < rank; ++dim) {
      if (sizes[dim] < 0) continue;
      extents[dim] += (block[sizes[dim]] - call.integers[sizes[dim]]) * pieces(dim);
    }
    return *this;
  }

  int pieces(int dim) const { return dim == rank - 1 ? slot.pieces : 1; }

  // The elements that a dimension takes in a copy. Rows that were a multiple of 1 KiB apart would
  // compete for a few sets of the cache.
  int64_t room(int dim) const {
    const bool is_row = dim == rank - 1 && rank > 1 && slot.dense_rank == 1;
    const bool is_padded = is_row && extents[dim] * array.itemsize() % 1024 == 0;
    return extents[dim] + (is_padded ? kLineBytes / array.itemsize() : 0);
  }

  int64_t bytes() const {
    int64_t bytes = array.itemsize();
    for (int dim = 0; dim < rank; ++dim) bytes *= room(dim);
    return bytes;
  }

  int dim_of(int size) const {
    for (int dim = 0; dim < rank; ++dim) {
      if (sizes[dim] == size) return dim;
    }
    return -1;
  }
};

int64_t aligned(int64_t bytes) { return (bytes + kWorkspaceAlignment - 1) & -kWorkspaceAlignment; }

void join_leading_parts(int64_t* integers) {
  integers[kLeading] = 1;
  for (int part = 1; part <= kLeadingParts; ++part) integers[kLeading] *= integers[kLeading + part];
}

// The largest power of two below the extent, so that blocks start on whole cache lines.
int64_t halved(int64_t extent) { return int64_t{1} << (63 - __builtin_clzll(extent - 1)); }

// The shortest span of memory that halving the block along a size would leave in any array. That of
// an array which is not repacked is first divided by the discount.
int64_t span_if_halved(const Call& call, int size, int64_t discount) {
  if (call.block[size] < 2) return 0;
  int64_t span = kMaxBytes;
  for (int at = 0; at < call.binding->arrays.count; ++at) {
    const Slices slices(call, at);
    const int dim = slices.dim_of(size);
    if (dim < 0) continue;
    const bool is_repacked = slices.array.packed_at >= 0;
    // Only a copy can bring the parts of several pieces together.
    if (slices.pieces(dim) > 1 && !is_repacked) return 0;
    const int64_t stride = magnitude(call.arrays[at].strides[dim]) * slices.array.itemsize();
    if (stride)
      span = minimum(span, stride * halved(call.block[size]) / (is_repacked ? 1 : discount));
  }
  return span;
}

int64_t block_bytes(const Call& call, const int64_t* block, bool only_repacked) {
  int64_t bytes = 0;
  for (int at = 0; at < call.binding->arrays.count; ++at) {
    Slices slices(call, at);
    if (only_repacked && slices.array.packed_at < 0) continue;
    bytes = minimum(bytes + aligned(slices.within(call, block).bytes()), kMaxBytes);
  }
  return bytes;
}

int64_t block_bytes(const Call& call, bool only_repacked) {
  return block_bytes(call, call.block, only_repacked);
}

int64_t blocks_along(const Call& call, int size) {
  const int64_t whole = call.integers[size], part = call.block[size];
  return part == whole ? 1 : (whole + part - 1) / part;
}

// The bytes that all blocks move if one size is halved. An array that lacks a size, as each operand
// of a product does, is read again for every block along it.
double traffic_if_halved(Call& call, int halved_size) {
  const int64_t before = call.block[halved_size];
  call.block[halved_size] = halved(before);
  double bytes = block_bytes(call, false);
  for (int size = 0; size < call.op->integer_names.count; ++size) {
    if (call.block[size] != call.integers[size])
      bytes *= 1.0 * call.integers[size] / call.block[size];
  }
  call.block[halved_size] = before;
  return bytes;
}

// Memory that one thread uses for block after block.
class Scratch {
 public:
  ~Scratch() { free(memory_); }

  char* reserve(int64_t bytes) {
    if (bytes > bytes_) {
      free(memory_);
      memory_ = malloc(bytes + kWorkspaceAlignment);
      bytes_ = memory_ ? bytes : -1;
    }
    return reinterpret_cast<char*>(aligned(reinterpret_cast<intptr_t>(memory_)));
  }

 private:
  void* memory_ = nullptr;
  int64_t bytes_ = -1;
};

// Points the frame's array at a contiguous copy, which this describes but does not make.
Copy repack(const Call& call, const Slices& slices, Array& array, char* packed) {
  Copy copy;
  copy.target = packed;
  copy.source = static_cast<char*>(array.data);
  copy.itemsize = slices.array.itemsize();
  copy.rank = slices.rank;
  int64_t stride = 1;
  for (int dim = slices.rank - 1; dim >= 0; stride *= slices.room(dim--)) {
    copy.shape[dim] = slices.extents[dim];
    copy.source_strides[dim] = array.strides[dim] * copy.itemsize;
    copy.target_strides[dim] = stride * copy.itemsize;
    array.strides[dim] = stride;
  }
  if (const int pieces = slices.slot.pieces; pieces > 1) {
    const int last = copy.rank++ - 1;
    copy.shape[last] /= pieces;
    copy.shape[last + 1] = pieces;
    copy.source_strides[last + 1] = copy.source_strides[last] * call.integers[slices.sizes[last]];
    copy.target_strides[last + 1] = copy.target_strides[last] * copy.shape[last];
  }
  array.data = packed;
  return copy;
}

void make_copy(Copy copy, bool backwards) {
  if (backwards) {
    char* const original = const_cast<char*>(copy.source);
    copy.source = copy.target;
    copy.target = original;
    for (int dim = 0; dim < copy.rank; ++dim) {
      const int64_t stride = copy.source_strides[dim];
      copy.source_strides[dim] = copy.target_strides[dim];
      copy.target_strides[dim] = stride;
    }
  }
  simplify(copy);
  copy_on_cpu(copy);
}

uint32_t run_block(const Call& call, Frame frame, int64_t number, Scratch* scratch) {
  const Binding& binding = *call.binding;
  int64_t starts[kMaxIntegers], block[kMaxIntegers], integers[kMaxIntegers];
  for (int size = call.op->integer_names.count - 1; size >= 0; --size) {
    const int64_t count = blocks_along(call, size);
    starts[size] = number % count * call.block[size];
    block[size] = call.block[size];
    if (count > 1) block[size] = minimum(block[size], call.integers[size] - starts[size]);
    number /= count;
  }
  join_leading_parts(block);
  for (int at = 0; at < binding.integers.count; ++at) integers[at] = block[binding.integers[at]];
  frame.integers = integers;

  // A last block may take more than a whole one, if only its rows are padded.
  char* packed = scratch[0].reserve(block_bytes(call, block, true));
  if (!packed) return kOutOfMemory;
  Array arrays[kMostArraysInBlocks];
  Copy outward[kMostArraysInBlocks];
  int written = 0;
  for (int at = 0; at < binding.arrays.count; ++at) {
    Slices slices(call, at);
    Array& array = arrays[at] = call.arrays[at];
    int64_t offset = 0;
    for (int dim = 0; dim < slices.rank; ++dim) {
      if (slices.sizes[dim] >= 0) offset += starts[slices.sizes[dim]] * array.strides[dim];
    }
    array.data = slices.array.data + offset * slices.array.itemsize();
    if (slices.array.packed_at < 0) continue;
    const int operand = binding.arrays[at].operand;
    const Copy copy = repack(call, slices.within(call, block), array, packed);
    packed += aligned(slices.bytes());
    if (operand < call.op->parameter_count) make_copy(copy, false);
    if (call.op->operands[operand].written) outward[written++] = copy;
  }
  frame.arrays = arrays;
  frame.workspace = scratch[1].reserve(call.executable->code->workspace_bytes(frame));
  if (!frame.workspace) return kOutOfMemory;
  if (const uint32_t faults = call.executable->code->run(frame)) return faults;
  for (int at = 0; at < written; ++at) make_copy(outward[at], true);
  return 0;
}

uint32_t run_blocks(const Call& call, const Frame& frame, int64_t begin, int64_t end) {
  Scratch scratch[2];
  uint32_t faults = 0;
  for (; begin < end && !faults; ++begin) faults = run_block(call, frame, begin, scratch);
  return faults;
}

}  // namespace

bool permute_axes(Call& call) {
  const List<ArraySlot>& slots = call.binding->arrays;
  const Slices first(call, 0);
  const int rank = first.rank;
  // From the longest stride to the shortest, after the dimensions of one element.
  int order[kMaxFrameRank];
  auto stride = [&](int dim) {
    return first.extents[dim] == 1 ? kMaxBytes : magnitude(call.arrays[0].strides[dim]);
  };
  for (int dim = 0; dim < rank; ++dim) {
    int place = dim;
    for (; place && stride(order[place - 1]) < stride(dim); --place)
      order[place] = order[place - 1];
    order[place] = dim;
  }
  for (int at = 0; at < slots.count; ++at) {
    const Slices slices(call, at);
    if (!rank || slices.rank != rank || slots[at].dense_rank != 1) return false;
    if (call.arrays[at].strides[order[rank - 1]] != 1) return false;
    for (int dim = 0; dim < rank; ++dim) {
      const int size = slices.sizes[dim];
      if (size < 0 || size != first.sizes[dim]) return false;
      if (slices.extents[dim] != call.integers[size]) return false;
    }
  }
  for (int at = 0; at < slots.count; ++at) {
    const Array given = call.arrays[at];
    int64_t continued = 1;
    for (int dim = rank - 1; dim >= 0; --dim) {
      const int64_t extent = first.extents[order[dim]];
      call.arrays[at].strides[dim] = extent == 1 ? continued : given.strides[order[dim]];
      continued = call.arrays[at].strides[dim] * extent;
    }
    call.operands[slots[at].operand].packed_at = -1;
  }
  for (int dim = 0; dim < rank; ++dim) call.integers[first.sizes[dim]] = first.extents[order[dim]];
  join_leading_parts(call.integers);
  return true;
}

bool cut_into_blocks(Call& call) {
  const List<ArraySlot>& slots = call.binding->arrays;
  if (call.device != kCpu || slots.count > kMostArraysInBlocks) return false;
  uint64_t separable = 0;
  for (int at = 0; at < slots.count; ++at) {
    const Slices slices(call, at);
    if (!slices.array.elements) return false;
    for (int dim = 0; dim < slices.rank; ++dim) {
      if (slices.sizes[dim] >= 0) separable |= uint64_t{1} << slices.sizes[dim];
    }
  }
  if (!separable) return false;
  memcpy(call.block, call.integers, sizeof call.block);
  const double most_traffic = 1.2 * block_bytes(call, false);
  while (block_bytes(call, false) > kBlockBytes) {
    int best = -1;
    // Memory delivers lines faster in pairs.
    const bool overflows = block_bytes(call, true) > kBlockBytes + kBlockBytes / 8;
    const int64_t shortest = (overflows ? 1 : 2) * kLineBytes;
    int64_t longest = -1;
    for (int size = 0; size < kMaxIntegers; ++size) {
      if (!(separable >> size & 1) || span_if_halved(call, size, 1) < shortest) continue;
      const int64_t span = span_if_halved(call, size, kStreamedSpans);
      if (span <= longest || traffic_if_halved(call, size) > most_traffic) continue;
      longest = span;
      best = size;
    }
    if (best < 0) break;
    call.block[best] = halved(call.block[best]);
  }
  return block_bytes(call, true) <= kMostRepackedBytes;
}

uint32_t run_in_blocks(const Call& call, const Frame& frame) {
  int64_t count = 1;
  for (int size = 0; size < call.op->integer_names.count; ++size) count *= blocks_along(call, size);
  // With few blocks, threads share each one instead.
  if (count < 2 * threads_for_call()) return run_blocks(call, frame, 0, count);
  auto tasks = [](const Word* arguments, int64_t begin, int64_t end) {
    const Team team = use_team(kNoThreads);
    const uint32_t faults =
        run_blocks(*static_cast<const Call*>(arguments[0].pointer),
                   *static_cast<const Frame*>(arguments[1].pointer), begin, end);
    use_team(team);
    return faults;
  };
  return launch(tasks, count, count * (block_bytes(call, false) / 8),
                static_cast<void*>(const_cast<Call*>(&call)),
                static_cast<void*>(const_cast<Frame*>(&frame)));
}

}  // namespace aot
