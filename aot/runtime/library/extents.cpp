// Gives results whose shapes depend on data their true shapes, for calls from C.
#include <string.h>

#include "runtime/library/steps.h"

namespace aot {
namespace {

enum { kIsMet, kCapacityNeeded, kFirstExtent };

struct Download {
  int64_t* words;
  const Operand& report;
  void* stream;
};

aot_status download(void* data) {
  const auto& [words, report, stream] = *static_cast<Download*>(data);
  const size_t bytes = report.elements * sizeof *words;
  return package.gpu->download(words, report.data, bytes, stream) ? AOT_OK : last_status();
}

aot_status set_shapes(const Call& call, const int64_t* words, int count, DLTensor* const* results) {
  const Op& op = *call.op;
  for (int at = 0; at < op.parameter_count && words[kCapacityNeeded]; ++at) {
    if (strcmp(op.operands[at].name, "capacity")) continue;
    if (call.operands[at].integer >= words[kCapacityNeeded]) break;
    return fail(AOT_RUNTIME_ERROR, "%s: capacity is %ld, but this call needs at least %ld", op.name,
                call.operands[at].integer, words[kCapacityNeeded]);
  }
  if (!words[kIsMet]) {
    return fail(AOT_RUNTIME_ERROR,
                "%s: a size that depends on the data does not suit the ops that use it", op.name);
  }
  for (const int64_t* entry = words + kFirstExtent; entry < words + count; entry += 3) {
    DLTensor& result = *results[entry[0]];
    const int dim = (entry[1] + result.ndim) % result.ndim;
    if (dim && !result.strides) {
      return fail(AOT_RUNTIME_ERROR, "%s: %s needs strides, since its rows keep their places",
                  op.name, name_of(call, op.parameter_count + entry[0]));
    }
    result.shape[dim] = entry[2];
  }
  return AOT_OK;
}

}  // namespace

// On a GPU it lies at the start of the workspace.
size_t room_for_report(const Call& call) {
  if (!call.op->has_report || call.device == kCpu) return 0;
  return (call.operands[call.op->operands.count - 1].elements * sizeof(int64_t) +
          kWorkspaceAlignment);
}

aot_status run_and_set_shapes(Call& call, aot_call options, DLTensor* const* results) {
  Operand& report = call.operands[call.op->operands.count - 1];
  auto* words = static_cast<int64_t*>(__builtin_alloca(report.elements * sizeof(int64_t)));
  report.data = reinterpret_cast<char*>(words);
  if (const size_t room = room_for_report(call)) {
    if (!options.workspace || options.workspace_bytes < call.workspace_bytes + room) {
      return fail(AOT_VALUE_ERROR, "%s: this call needs a workspace of %zu bytes; ask _plan",
                  call.op->name, call.workspace_bytes + room);
    }
    char* const start = static_cast<char*>(options.workspace);
    report.data = start + (-reinterpret_cast<uintptr_t>(start) & (kWorkspaceAlignment - 1));
    options.workspace = start + room;
    options.workspace_bytes -= room;
  }
  aot_status status = run(call, options, Team{});
  Download job = {words, report, options.stream};
  if (!status && call.device != kCpu) status = package.gpu->within(call.device, download, &job);
  return status ? status : set_shapes(call, words, report.elements, results);
}

}  // namespace aot
