// The steps of a call, in order. Their errors lack the op's name, which the call adds.
#pragma once

#include "runtime/call.h"
#include "runtime/error.h"
#include "runtime/gpu.h"
#include "runtime/library/text.h"

namespace aot {

inline constexpr int64_t kLineBytes = 64;

// Checks an array by itself, and fills in its elements and span.
aot_status measure(const Call&, int operand);
// Finds the variant, and binds the call's integers.
aot_status choose_variant(Call&);
// Describes each fresh result, and checks each one that was passed.
aot_status check_results(Call&);
aot_status check_overlaps(const Call&);
// Gives the frame its strides, and a place in the workspace to each array that needs repacking.
aot_status lay_out(Call&);

// Where arrays need repacking only for their strides, these may spare a whole copy. The first
// reorders the dimensions of an elementwise op, if all its arrays agree on a contiguous one.
bool permute_axes(Call&);
// The second plans a call on one block after another, with each repacked by itself.
bool cut_into_blocks(Call&);
uint32_t run_in_blocks(const Call&, const Frame&);
inline constexpr int kMostArraysInBlocks = 32;

// Orders the dimensions by the target's strides, and merges those that both sides allow.
void simplify(Copy&);
void copy_on_cpu(const Copy&);

// The CPU target in use, or -1 with the error set.
int cpu_target();

inline const char* name_of(const Call& call, int operand) {
  return call.op->operands[operand].name;
}

// Where one of the shape's dimensions, other than its `...`, is in the array.
inline int position(const Operand& array, const Shape& shape, int dim) {
  return dim > shape.leading ? dim + array.rank - shape.rank : dim;
}

inline Text shape_text(const Operand& array) { return Text().add_shape(array.shape, array.rank); }

inline int64_t magnitude(int64_t value) { return value < 0 ? -value : value; }

// extents.cpp, for calls from C
size_t room_for_report(const Call&);
aot_status run_and_set_shapes(Call&, aot_call, DLTensor* const* results);

}  // namespace aot
