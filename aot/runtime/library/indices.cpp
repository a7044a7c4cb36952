// Finds the index that a kernel has refused, for the message.
#include <string.h>

#include "runtime/library/steps.h"

namespace aot {
namespace {

template <class T>
int64_t read(const char* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

int64_t element(const Operand& array, const int64_t* place) {
  const char* address = array.data;
  for (int dim = 0; dim < array.rank; ++dim) address += place[dim] * array.strides[dim];
  switch (array.dtype) {
    case DType::int8:
      return read<int8_t>(address);
    case DType::int16:
      return read<int16_t>(address);
    case DType::int32:
      return read<int32_t>(address);
    case DType::uint8:
      return read<uint8_t>(address);
    case DType::uint16:
      return read<uint16_t>(address);
    case DType::uint32:
      return read<uint32_t>(address);
    default:
      return read<int64_t>(address);
  }
}

// An array that is written overlaps no other, unless it is that very array.
bool is_overwritten(const Call& call, const Operand& array) {
  for (const ArraySlot& slot : call.binding->arrays) {
    const bool is_written = call.op->operands[slot.operand].written;
    if (is_written && call.operands[slot.operand].data == array.data) return true;
  }
  return false;
}

Text first_bad_element(const Call& call, const IndexArray& indices) {
  const Operand& array = call.operands[indices.operand];
  const int64_t extent = indices.extent(call.integers), lowest = indices.wraps ? -extent : 0;
  int64_t place[AOT_MAX_RANK] = {};
  Text text;
  for (int64_t count = 0; count < array.elements; ++count) {
    const int64_t value = element(array, place);
    const bool is_bad = value < lowest || value >= extent;
    if (is_bad && !(indices.ignored && value == indices.ignored(call.integers))) {
      text.add("%s", name_of(call, indices.operand));
      for (int dim = 0; dim < array.rank; ++dim) text.add("%s%ld", dim ? ", " : "[", place[dim]);
      text.add("%s = %ld, but ", array.rank ? "]" : "", value);
      if (extent <= 0) return text.add("its dimension is empty");
      return text.add("must be from %ld to %ld", lowest, extent - 1);
    }
    for (int dim = array.rank - 1; dim >= 0 && ++place[dim] == array.shape[dim]; --dim) {
      place[dim] = 0;
    }
  }
  return text;
}

}  // namespace

aot_status refuse_index(const Call& call) {
  for (const IndexArray& indices : call.variant->index_arrays) {
    if (call.device != kCpu || is_overwritten(call, call.operands[indices.operand])) continue;
    const Text text = first_bad_element(call, indices);
    if (!text.empty()) return fail(AOT_INDEX_ERROR, "an index is out of range: %s", text.get());
  }
  return fail(AOT_INDEX_ERROR, "an index is out of range for the dimension that it selects from");
}

}  // namespace aot
