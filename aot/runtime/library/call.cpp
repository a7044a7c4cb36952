// A call from end to end: `prepare` refuses whatever is wrong, so that `run` only has to work.
#include "runtime/library/arena.h"
#include "runtime/library/constants.h"
#include "runtime/library/steps.h"
#include "runtime/threads/floating_point.h"
#include "runtime/threads/interrupts.h"
#include "runtime/threads/threads.h"

namespace aot {
namespace {

Text device_text(int device) {
  return device == kCpu ? Text().add("the CPU") : Text().add("cuda:%d", device);
}

aot_status check_operands(Call& call) {
  int first_array = -1;
  call.device = kCpu;
  for (int at = 0; at < call.op->operands.count; ++at) {
    const Parameter& parameter = call.op->operands[at];
    Operand& operand = call.operands[at];
    operand.fresh = false;
    if (!operand.present) {
      if (parameter.optional || at >= call.op->parameter_count) continue;
      return fail(AOT_TYPE_ERROR, "%s is missing, but is not optional", parameter.name);
    }
    if (parameter.kind == Kind::kChoice &&
        (operand.integer < 0 || operand.integer >= parameter.choice_count)) {
      return fail(AOT_VALUE_ERROR, "%s is %ld, but must be one of its enum's values, 0 to %d",
                  parameter.name, operand.integer, parameter.choice_count - 1);
    }
    if (parameter.kind != Kind::kArray) continue;
    if (const aot_status status = measure(call, at)) return status;
    if (first_array < 0) {
      first_array = at;
      call.device = operand.device;
    } else if (operand.device != call.device) {
      return fail(AOT_VALUE_ERROR, "%s is on %s, but %s is on %s; move them to one device",
                  parameter.name, device_text(operand.device).get(), name_of(call, first_array),
                  device_text(call.device).get());
    }
  }
  return AOT_OK;
}

aot_status choose_code(Call& call) {
  const int target = call.device == kCpu ? cpu_target() : kCuda;
  if (target < 0) return last_status();
  call.binding = target == kCuda ? call.variant->gpu : call.variant->cpu;
  call.executable = &call.variant->executables[target];
  if (call.executable->code) return AOT_OK;
  return fail(AOT_RUNTIME_ERROR, "has no GPU kernel, since %s; or move the arrays to the CPU",
              call.binding->calls_externs
                  ? "it calls C++ that runs on the CPU: give it a cuda_function"
                  : "the package was built without CUDA: rebuild it with --cuda sm_80,sm_90");
}

Frame frame_of(const Call& call) {
  return {call.frame_integers, call.frame_reals, call.arrays, nullptr, nullptr,
          call.device,         nullptr};
}

// Few elements, and no long loop over sizes that no array shows.
bool is_tiny(const Call& call) {
  constexpr int64_t kElements = 4096, kPoints = 1 << 16;
  const Binding& binding = *call.binding;
  if (call.device != kCpu || binding.calls_externs || binding.has_loops) return false;
  int64_t elements = call.workspace_bytes / sizeof(double), points = 1;
  for (const ArraySlot& slot : binding.arrays) {
    elements += minimum(call.operands[slot.operand].elements, kElements);
  }
  elements += call.executable->constant_bytes / sizeof(float);
  for (int at = 0; at < call.op->integer_names.count && points < kPoints; ++at) {
    if (at > kLeading && at <= kLeading + kLeadingParts) continue;
    points *= maximum(1, minimum(call.integers[at], kPoints));
  }
  return elements < kElements && points < kPoints;
}

aot_status size_workspace(Call& call) {
  const Binding& binding = *call.binding;
  if (binding.temporary_bytes) {
    const int64_t bytes = binding.temporary_bytes(call.integers);
    if (bytes == kOverflow || bytes > kMaxBytes) {
      return fail(AOT_VALUE_ERROR, "the sizes overflow: temporaries would take over 2^56 bytes");
    }
  }
  for (int at = 0; at < binding.integers.count; ++at) {
    call.frame_integers[at] = call.integers[binding.integers[at]];
  }
  for (int at = 0; at < binding.reals.count; ++at) {
    call.frame_reals[at] = call.operands[binding.reals[at]].real;
  }
  const Code& code = *call.executable->code;
  const size_t bytes =
      call.runs_in_blocks ? 0 : call.packed_bytes + code.workspace_bytes(frame_of(call));
  // With room to align it, so that the caller need not.
  call.workspace_bytes = bytes ? bytes + kWorkspaceAlignment : 0;
  call.tiny = is_tiny(call);
  return AOT_OK;
}

bool copy_array(const Operand& array, char* packed, bool inward, void* stream) {
  Copy copy;
  copy.target = inward ? packed : array.data;
  copy.source = inward ? array.data : packed;
  copy.itemsize = array.itemsize();
  copy.rank = array.rank;
  for (int dim = 0; dim < array.rank; ++dim) {
    copy.shape[dim] = array.shape[dim];
    copy.target_strides[dim] = inward ? array.packed_strides[dim] : array.strides[dim];
    copy.source_strides[dim] = inward ? array.strides[dim] : array.packed_strides[dim];
  }
  simplify(copy);
  if (array.device != kCpu) return package.gpu->copy(copy, stream);
  copy_on_cpu(copy);
  return true;
}

aot_status explain(uint32_t faults) {
  if (faults & kReported) return last_status();
  if (faults & kInterrupted) return fail(AOT_RUNTIME_ERROR, "the call was interrupted");
  return fail(AOT_MEMORY_ERROR, "cannot allocate a copy of a row");
}

// A call of many kernels starts its threads, or goes to the GPU's driver, once for all of them.
uint32_t run_code(const Call& call, const Frame& frame) {
  constexpr int64_t kStepsOfRegion = 8, kBytesOfRegion = 256 << 10, kStepsOfGraph = 16;
  const Binding& binding = *call.binding;
  const auto run = call.executable->code->run;
  if (call.device != kCpu) {
    const bool has_graph = binding.steps >= kStepsOfGraph && !binding.has_loops;
    return has_graph ? package.gpu->run_as_graph(run, frame) : run(frame);
  }
  const bool is_large = call.executable->constant_bytes + call.workspace_bytes >= kBytesOfRegion;
  // An extern may have threads of its own.
  const bool has_many = binding.steps >= (binding.has_loops ? 2 : kStepsOfRegion);
  const bool has_region = has_many && is_large && !binding.calls_externs;
  return has_region ? run_in_region(run, frame) : run(frame);
}

struct Launch {
  Call& call;
  char* workspace;
  void* stream;
  aot_weights* weights;
};

aot_status launch(void* data) {
  const auto& [call, workspace, stream, weights] = *static_cast<Launch*>(data);
  const Binding& binding = *call.binding;
  Frame frame = frame_of(call);
  if (call.executable->constants.count) {
    frame.constants = constants_for(*call.executable, weights, call.device);
    if (!frame.constants) return last_status();
  }
  if (call.runs_in_blocks) {
    const uint32_t faults = run_in_blocks(call, frame);
    return faults ? explain(faults) : AOT_OK;
  }
  for (int at = 0; at < binding.arrays.count; ++at) {
    const int operand = binding.arrays[at].operand;
    const Operand& array = call.operands[operand];
    char* memory = array.packed_at < 0 ? array.data : workspace + array.packed_at;
    call.arrays[at].data = memory;
    if (array.packed_at < 0 || operand >= call.op->parameter_count) continue;
    if (!copy_array(array, memory, true, stream)) return last_status();
  }
  frame.workspace = workspace + call.packed_bytes;
  frame.stream = stream;
  if (const uint32_t faults = run_code(call, frame)) return explain(faults);
  for (const ArraySlot& slot : binding.arrays) {
    const Operand& array = call.operands[slot.operand];
    if (array.packed_at < 0 || !call.op->operands[slot.operand].written) continue;
    if (!copy_array(array, workspace + array.packed_at, false, stream)) return last_status();
  }
  return AOT_OK;
}

aot_status run_with(Call& call, void* workspace, const aot_call& options, Team team) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(workspace);
  const uintptr_t aligned = (address + kWorkspaceAlignment - 1) & -kWorkspaceAlignment;
  Launch data = {call, reinterpret_cast<char*>(aligned), options.stream, options.weights};
  const DefaultFloatingPoint floating_point;
  use_team(call.tiny ? kNoThreads : team);
  Watch watch(call.interrupter);
  const Watching watching(call.binding->has_loops && call.interrupter.ask ? &watch : nullptr, true);
  return call.device == kCpu ? launch(&data) : package.gpu->within(call.device, launch, &data);
}

aot_status named(const Call& call, aot_status status) {
  return status ? fail(status, "%s: %s", call.op->name, last_error()) : AOT_OK;
}

aot_status load_everything(void* device) {
  if (!package.gpu->load_all()) return last_status();
  for (const Constant& constant : package.constants.items) {
    if (constant.weight >= 0 && constant.offset < 0) return AOT_OK;  // `load` has yet to bring it
  }
  for (const Op* op : package.ops) {
    for (const Variant& variant : op->variants) {
      const Executable& executable = variant.executables[kCuda];
      if (executable.constants.count &&
          !constants_for(executable, nullptr, *static_cast<int*>(device))) {
        return last_status();
      }
    }
  }
  return AOT_OK;
}

}  // namespace

aot_status prepare(Call& call) {
  aot_status status = check_operands(call);
  if (!status) status = choose_variant(call);
  if (!status) status = check_results(call);
  if (!status) status = choose_code(call);
  if (!status && !call.planning) status = check_overlaps(call);
  if (!status) status = lay_out(call);
  if (!status) status = size_workspace(call);
  return named(call, status);
}

aot_status run(Call& call, const aot_call& options, Team team) {
  if (options.weights && options.weights->owner != &package) {
    return named(call, fail(AOT_VALUE_ERROR, "call->weights was loaded by another library"));
  }
  const size_t needed = call.workspace_bytes;
  if (!needed || (options.workspace && options.workspace_bytes >= needed)) {
    return named(call, run_with(call, options.workspace, options, team));
  }
  if (options.workspace || call.device != kCpu) {
    return named(call, fail(AOT_VALUE_ERROR,
                            "the workspace has %zu bytes, but this call needs %zu; ask _plan",
                            options.workspace ? options.workspace_bytes : 0, needed));
  }
  const Arena arena(needed);
  void* workspace = arena.memory();
  const aot_status status =
      workspace ? run_with(call, workspace, options, team)
                : fail(AOT_MEMORY_ERROR, "cannot allocate a workspace of %zu bytes", needed);
  return named(call, status);
}

int load(int device) {
  if (!package.gpu) {
    return fail(AOT_RUNTIME_ERROR,
                "the package has no GPU code; rebuild it with --cuda sm_80,sm_90");
  }
  if (device < 0) return fail(AOT_VALUE_ERROR, "%d is not the number of a CUDA device", device);
  const DefaultFloatingPoint floating_point;
  use_team({});
  return package.gpu->within(device, load_everything, &device);
}

const Library library = {&package,       prepare,         run,         read_tensor,  last_error,
                         load,           set_num_threads, num_threads, set_cpu_tier, cpu_tier,
                         usable_cpu_tier};

}  // namespace aot
