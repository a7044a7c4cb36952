// From the caller's strides to the frame's: coalesces the `...`, and decides what to repack.
#include "runtime/library/steps.h"

namespace aot {
namespace {

// A copy of this size stays in the cache whole.
constexpr int64_t kSmallCopyBytes = 1 << 15;

// Where the `...` is cut into parts. Bit d is a cut after its dimension d.
using Cuts = uint32_t;

// The cuts without which the array's `...` has no single stride.
Cuts cuts_of(const Call& call, const int64_t* strides) {
  Cuts cuts = 0;
  int previous = -1;
  for (int dim = 0; dim < call.leading_rank; ++dim) {
    if (call.leading_shape[dim] == 1) continue;
    if (previous >= 0 && strides[previous] != strides[dim] * call.leading_shape[dim]) {
      cuts |= 1u << previous;
    }
    previous = dim;
  }
  return cuts;
}

struct Parts {
  int64_t extents[kLeadingParts] = {1, 1, 1};
  int innermost[kLeadingParts] = {};  // the dimension that gives each its stride

  Parts(const Call& call, Cuts cuts) {
    int part = kLeadingParts - 1;
    for (int dim = call.leading_rank - 1; dim >= 0; --dim) {
      part -= cuts >> dim & 1;
      if (extents[part] == 1) innermost[part] = dim;
      extents[part] *= call.leading_shape[dim];
    }
  }
};

enum Fit { kFits, kNotDense, kSplitsElements };

// Fills in the frame's strides, and says whether kernels can work with them.
Fit fit(const Operand& array, const int64_t* strides, const Shape& shape, const Parts& parts,
        int dense_rank, Array& frame) {
  const int shift = __builtin_ctz(array.itemsize());
  int at = shape.rank + (shape.leading < 0 ? 0 : kLeadingParts - 1);
  const int first_dense = at - dense_rank;
  int64_t continued = 1;
  bool is_whole = true, is_dense = true;
  auto add = [&](int64_t extent, int dim) {
    int64_t stride = continued;
    if (extent != 1 && array.elements) {
      stride = strides[dim] >> shift;
      is_whole &= !(strides[dim] & (array.itemsize() - 1));
    }
    frame.strides[--at] = stride;
    is_dense &= at < first_dense || stride == continued;
    continued = stride * extent;
  };
  for (int dim = shape.rank - 1; dim >= 0; --dim) {
    if (dim != shape.leading) {
      const int actual = position(array, shape, dim);
      add(array.shape[actual], actual);
      continue;
    }
    for (int part = kLeadingParts - 1; part >= 0; --part) {
      add(parts.extents[part], dim + parts.innermost[part]);
    }
  }
  return !is_whole ? kSplitsElements : is_dense ? kFits : kNotDense;
}

// Whether the code has a schedule for the array as it lies. Fewer rows would leave lanes idle.
bool is_read_transposed(const Call& call, int at, const Parts& parts) {
  constexpr int64_t kFewestRows = 8;
  const ArraySlot& slot = call.binding->arrays[at];
  const bool is_tuned =
      call.device == kCpu && call.executable != &call.variant->executables[kBaseline];
  if (!slot.may_be_transposed || !is_tuned) return false;
  const Operand& array = call.operands[slot.operand];
  const Shape& shape = *call.variant->shapes[slot.operand];
  const int dim = shape.rank - 2, in_frame = dim + (shape.leading < 0 ? 0 : kLeadingParts - 1);
  const int64_t rows = dim == shape.leading ? parts.extents[kLeadingParts - 1]
                                            : array.shape[position(array, shape, dim)];
  return rows >= kFewestRows && call.arrays[at].strides[in_frame] == 1;
}

// Gives the array a row-major copy, and returns its bytes. Dimensions that repeat the rest, ahead
// of those that must be dense, stay at stride 0: a broadcast row is copied once.
int64_t pack(const Call& call, Operand& array, const Shape& shape, int dense_rank) {
  int repeated = 0;
  while (repeated < array.rank && (!array.strides[repeated] || array.shape[repeated] == 1)) {
    ++repeated;
  }
  int loose = shape.rank - dense_rank;
  if (shape.leading >= 0) {
    const int after = shape.leading + call.leading_rank;
    loose += kLeadingParts - 1;
    const int past = loose - shape.leading - kLeadingParts;
    loose = past >= 0 && repeated >= after ? after + past : minimum(loose, shape.leading);
  }
  int64_t bytes = array.itemsize();
  for (int dim = array.rank - 1; dim >= 0; --dim) {
    const bool shared = dim < repeated && dim < loose;
    array.packed_strides[dim] = shared ? 0 : bytes;
    if (!shared) bytes *= array.shape[dim];
  }
  return bytes;
}

}  // namespace

aot_status lay_out(Call& call) {
  const List<ArraySlot>& slots = call.binding->arrays;
  Cuts cuts = 0;
  for (const ArraySlot& slot : slots) {
    Operand& array = call.operands[slot.operand];
    const int leading = call.variant->shapes[slot.operand]->leading;
    bool usable = !(reinterpret_cast<uintptr_t>(array.data) & (array.itemsize() - 1));
    if (usable && leading >= 0 && call.leading_rank > 1 && array.elements) {
      const Cuts joint = cuts | cuts_of(call, array.strides + leading);
      usable = __builtin_popcount(joint) < kLeadingParts;
      if (usable) cuts = joint;
    }
    array.packed_at = usable || !array.elements ? -1 : 0;
  }
  const Parts parts(call, cuts);
  for (int part = 0; part < kLeadingParts; ++part) {
    call.integers[kLeading + 1 + part] = parts.extents[part];
  }
  call.packed_bytes = 0;
  Fit worst = kFits;
  bool is_large = false;
  for (int at = 0; at < slots.count; ++at) {
    Operand& array = call.operands[slots[at].operand];
    const Shape& shape = *call.variant->shapes[slots[at].operand];
    const Fit found = array.packed_at < 0 ? fit(array, array.strides, shape, parts,
                                                slots[at].dense_rank, call.arrays[at])
                                          : kSplitsElements;
    if (found == kFits || (found == kNotDense && is_read_transposed(call, at, parts))) continue;
    array.packed_at = 0;
    is_large |= pack(call, array, shape, slots[at].dense_rank) > kSmallCopyBytes;
    if (found > worst) worst = found;
  }
  if (worst == kNotDense && permute_axes(call)) worst = kFits;
  call.runs_in_blocks = worst == kNotDense && is_large && cut_into_blocks(call);
  if (worst == kFits || call.runs_in_blocks) return AOT_OK;
  for (int at = 0; at < slots.count; ++at) {
    const int dense_rank = slots[at].dense_rank;
    Operand& array = call.operands[slots[at].operand];
    const Shape& shape = *call.variant->shapes[slots[at].operand];
    Array& frame = call.arrays[at];
    if (array.packed_at < 0) continue;
    array.packed_at = call.packed_bytes;
    const int64_t bytes = pack(call, array, shape, dense_rank);
    call.packed_bytes += (bytes + kWorkspaceAlignment - 1) & -kWorkspaceAlignment;
    if (call.packed_bytes > kMaxBytes) {
      return fail(AOT_VALUE_ERROR, "the sizes overflow: copies would take over 2^56 bytes");
    }
    fit(array, array.packed_strides, shape, parts, dense_rank, frame);
  }
  return AOT_OK;
}

}  // namespace aot
