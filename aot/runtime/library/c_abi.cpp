// Calls that come as DLTensors.
#include <stdio.h>
#include <string.h>

#include "runtime/exact.h"
#include "runtime/library/steps.h"

namespace aot {
namespace {

[[gnu::cold]] void name_unsupported(DLDataType dtype, Operand& array) {
  constexpr const char* kCodes[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  char* name = array.unsupported_dtype;
  const int size = sizeof array.unsupported_dtype;
  const int used = dtype.code <= kDLBool
                       ? snprintf(name, size, "%s%d", kCodes[dtype.code], dtype.bits)
                       : snprintf(name, size, "DLPack code %d", dtype.code);
  if (dtype.lanes != 1) snprintf(name + used, size - used, "x%d", dtype.lanes);
}

DType dtype_of(DLDataType dtype) {
  for (int at = kDTypeCount - 1; at >= 0 && dtype.lanes == 1; --at) {
    if (kDTypes[at].code == dtype.code && kDTypes[at].bytes * 8 == dtype.bits) return DType(at);
  }
  return DType::unsupported;
}

aot_status read_operands(Call& call, const void* const* arguments, DLTensor* const* results) {
  const Op& op = *call.op;
  for (int at = 0; at < op.operands.count; ++at) {
    Operand& operand = call.operands[at];
    const bool is_result = at >= op.parameter_count;
    const void* value = is_result ? results[at - op.parameter_count] : arguments[at];
    const auto* tensor = static_cast<const DLTensor*>(value);
    // An output that has memory already is planned with its own layout.
    operand.present = value && !(is_result && call.planning && !tensor->data);
    if (!operand.present) continue;
    switch (op.operands[at].kind) {
      case Kind::kReal:
        operand.real = *static_cast<const double*>(value);
        break;
      case Kind::kInteger:
        operand.integer = *static_cast<const int64_t*>(value);
        break;
      case Kind::kBool:
        operand.integer = *static_cast<const bool*>(value);
        break;
      case Kind::kChoice:
        operand.integer = *static_cast<const int*>(value);
        break;
      case Kind::kArray:
        if (const char* problem = read_tensor(*tensor, operand)) {
          return fail(AOT_VALUE_ERROR, "%s: %s %s", op.name, name_of(call, at), problem);
        }
    }
  }
  return AOT_OK;
}

void describe(const Operand& result, DLTensor& tensor) {
  tensor.device = result.device == kCpu ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, result.device};
  tensor.ndim = result.rank;
  tensor.dtype = {info(result.dtype).code, static_cast<uint8_t>(8 * result.itemsize()), 1};
  for (int dim = 0; dim < result.rank; ++dim) {
    if (tensor.shape) tensor.shape[dim] = result.shape[dim];
    if (tensor.strides) tensor.strides[dim] = result.strides[dim] / result.itemsize();
  }
}

// Prepares the call, whose storage is on this stack, and hands it over.
template <class Body>
aot_status with_call(const Op& op, const void* const* arguments, DLTensor* const* results,
                     bool planning, Body body) {
  Call call;
  call.op = &op;
  call.operands = static_cast<Operand*>(__builtin_alloca(op.operands.count * sizeof(Operand)));
  call.arrays = static_cast<Array*>(__builtin_alloca(op.most_arrays * sizeof(Array)));
  call.planning = planning;
  aot_status status = read_operands(call, arguments, results);
  if (!status) status = prepare(call);
  return status ? status : body(call);
}

}  // namespace

const char* read_tensor(const DLTensor& tensor, Operand& array) {
  switch (tensor.device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
      array.device = kCpu;
      break;
    case kDLCUDA:
    case kDLCUDAManaged:
      array.device = tensor.device.device_id;
      if (array.device >= 0) break;
      [[fallthrough]];
    default:
      return "is on an unsupported device; move it to the CPU or a CUDA device";
  }
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data);
  array.data = reinterpret_cast<char*>(address ? address + tensor.byte_offset : 0);
  array.read_only = false;
  array.rank = tensor.ndim;
  array.dtype = dtype_of(tensor.dtype);
  if (array.dtype == DType::unsupported) name_unsupported(tensor.dtype, array);
  if (array.rank > AOT_MAX_RANK) return nullptr;
  if (array.rank > 0 && !tensor.shape) return "has dimensions, but its shape is NULL";
  // A stride that overflows here is refused later, along with any other that reaches too far.
  const int itemsize = tensor.dtype.bits / 8;
  Exact row_major = 1;
  for (int dim = maximum(array.rank, 0) - 1; dim >= 0; --dim) {
    array.shape[dim] = tensor.shape[dim];
    array.strides[dim] = ((tensor.strides ? tensor.strides[dim] : row_major) * itemsize).value;
    row_major = row_major * tensor.shape[dim];
  }
  return nullptr;
}

int call_from_c(const Op& op, const void* const* arguments, DLTensor* const* results,
                const aot_call* options) {
  // The first release's `aot_call` ended here.
  constexpr size_t kShortest = offsetof(aot_call, weights);
  if (options && options->size < kShortest) {
    return fail(AOT_VALUE_ERROR, "%s: call->size is %zu, but must be sizeof(aot_call)", op.name,
                options->size);
  }
  aot_call known = {};
  if (options) {
    const bool has_weights = package.constants.loader && options->size >= sizeof known;
    memcpy(&known, options, has_weights ? sizeof known : kShortest);
  }
  return with_call(op, arguments, results, false, [&](Call& call) {
    for (int at = op.parameter_count; at < op.operands.count - op.has_report; ++at) {
      if (!call.operands[at].fresh) continue;
      return fail(AOT_TYPE_ERROR, "%s: %s is NULL, but must be an array for the result", op.name,
                  name_of(call, at));
    }
    return op.has_report ? run_and_set_shapes(call, known, results) : run(call, known, Team{});
  });
}

int plan_from_c(const Op& op, const void* const* arguments, DLTensor* const* results,
                size_t* workspace_bytes) {
  return with_call(op, arguments, results, true, [&](Call& call) {
    for (int at = op.parameter_count; at < op.operands.count; ++at) {
      DLTensor* tensor = results[at - op.parameter_count];
      if (tensor && call.operands[at].fresh) describe(call.operands[at], *tensor);
    }
    if (workspace_bytes) *workspace_bytes = call.workspace_bytes + room_for_report(call);
    return AOT_OK;
  });
}

}  // namespace aot
