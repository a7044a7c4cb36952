// A call from Python: read the arguments, let the library check them, allocate, run.
#include "runtime/extension/extension.h"
#include "runtime/gpu.h"

namespace aot::python {
namespace {

class Invocation {
 public:
  Invocation(const Function& function, Operand* operands, Held* held, Array* arrays)
      : function_(function),
        package_(function.package),
        op_(*function.op),
        operands_(operands),
        held_(held) {
    for (int at = 0; at < op_.operands.count; ++at) held_[at] = {};
    call_.op = &op_;
    call_.operands = operands;
    call_.arrays = arrays;
    call_.planning = false;
  }

  ~Invocation() {
    for (int at = 0; at < op_.operands.count; ++at) held_[at].release();
    workspace_.release();
  }

  PyObject* operator()(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
    if (!match_arguments(function_, arguments, count, keywords, held_, out_)) return nullptr;
    if (!read_operands()) return nullptr;
    if (const int traced = torch_ < 0 ? 0 : torch_is_traced()) {
      return traced < 0 ? nullptr : hand_over("_operators", "trace_plain_call");
    }
    if (const int recorded = torch_ < 0 ? 0 : concerns_autograd()) {
      return recorded < 0 ? nullptr : hand_over("_autograd", "record_plain_call");
    }
    const bool ran = choose_stream() && (!has_others_ || read_others()) &&
                     package_.succeeded(package_.library->prepare(call_)) && allocate() && run();
    return ran ? results() : nullptr;
  }

 private:
  Place place(int at) const { return {op_.name, op_.operands[at].name}; }

  // All but the arrays that must be told the stream.
  bool read_operands() {
    for (int at = 0; at < op_.operands.count; ++at) {
      const Parameter& parameter = op_.operands[at];
      Held& held = held_[at];
      Operand& operand = operands_[at];
      operand.present = held.object && (held.object != Py_None || !parameter.optional);
      if (!operand.present) continue;
      if (parameter.kind != Kind::kArray) {
        if (!read_scalar(function_, at, held.object, operand)) return false;
        continue;
      }
      if (!classify(place(at), held)) return false;
      if (held.family == Family::kOther) {
        has_others_ = true;
        continue;
      }
      if (held.family == Family::kTorch && torch_ < 0) torch_ = at;
      if (!read_array(place(at), held, nullptr, operand)) return false;
    }
    return true;
  }

  int concerns_autograd() const {
    for (int at = torch_; at < op_.operands.count; ++at) {
      if (held_[at].family != Family::kTorch) continue;
      const int requires_grad = torch_requires_grad(held_[at].object);
      if (const int enabled = requires_grad > 0 ? torch_grad_enabled() : requires_grad)
        return enabled;
      if (requires_grad) break;
    }
    if (!torch_in_forward_mode()) return 0;
    const Ref check(helper("_tensors", "refuse_dual"));
    for (int at = torch_; check && at < op_.operands.count; ++at) {
      if (held_[at].family != Family::kTorch) continue;
      if (!Ref(PyObject_CallFunction(check, "ssO", op_.name, place(at).name, held_[at].object))) {
        return -1;
      }
    }
    return check ? 0 : -1;
  }

  // Leaves the call to one of the package's Python functions.
  PyObject* hand_over(const char* module, const char* name) const {
    const Ref arguments(PyTuple_New(op_.parameter_count));
    if (!arguments) return nullptr;
    for (int at = 0; at < op_.parameter_count; ++at) {
      PyTuple_SetItem(arguments, at, Py_NewRef(held_[at].object));
    }
    const Ref taker(package_.attribute(module, name));
    return taker ? PyObject_CallFunction(taker, "sOOO", op_.name, arguments.get(), out_,
                                         function_.weights)
                 : nullptr;
  }

  // torch's current stream, else that of the first array whose library has one. If some library
  // is left that does not order its later work after that stream, the call must wait for itself.
  bool choose_stream() {
    bool chosen = torch_ >= 0 && operands_[torch_].device != kCpu;
    if (chosen && !torch_stream(operands_[torch_].device, stream_)) return false;
    for (int at = 0; has_others_ && at < op_.operands.count; ++at) {
      if (held_[at].family != Family::kOther) continue;
      const Ref handle(PyObject_CallMethod(held_[at].kind, "stream", "(O)", held_[at].object));
      if (!handle) return false;
      if (handle == Py_None) {
        must_wait_ = true;
      } else if (chosen) {
        must_wait_ |= stream_ != PyLong_AsVoidPtr(handle);
      } else {
        stream_ = PyLong_AsVoidPtr(handle);
        chosen = true;
      }
    }
    return true;
  }

  bool read_others() {
    for (int at = 0; at < op_.operands.count; ++at) {
      if (held_[at].family != Family::kOther) continue;
      if (!read_array(place(at), held_[at], stream_, operands_[at])) return false;
    }
    return true;
  }

  // The array whose kind results take: the first, passing over those of no dimensions.
  int model() const {
    int first = -1;
    for (int at = 0; at < op_.operands.count; ++at) {
      if (held_[at].family == Family::kNone || operands_[at].fresh) continue;
      if (operands_[at].rank) return at;
      if (first < 0) first = at;
    }
    return first;
  }

  bool make(Place place, const Operand& wanted, Held& made, char*& data) {
    if (model_ < 0) model_ = model();
    if (model_ < 0) return make_array(place, nullptr, wanted.dtype, wanted, stream_, made, data);
    return make_array(place, &held_[model_], operands_[model_].dtype, wanted, stream_, made, data);
  }

  bool allocate() {
    for (int at = op_.parameter_count; at < op_.operands.count; ++at) {
      Operand& result = operands_[at];
      if (result.fresh && !make(place(at), result, held_[at], result.data)) return false;
    }
    if (call_.device == kCpu || !call_.workspace_bytes) return true;
    // The framework's allocator orders its reuse after this stream's work, also in a CUDA graph.
    Operand bytes;
    bytes.device = call_.device;
    bytes.dtype = DType::uint8;
    bytes.rank = bytes.strides[0] = 1;
    bytes.elements = bytes.shape[0] = call_.workspace_bytes;
    return make({op_.name, "the workspace"}, bytes, workspace_, workspace_data_);
  }

  bool run() {
    Team team = {};
    if (torch_ >= 0) {
      if (!call_.tiny && call_.device == kCpu && !torch_team(team)) return false;
      // Beforehand, since a kernel that meets a bad index may have written part of its output.
      for (int at = torch_; at < op_.operands.count; ++at) {
        const bool written = op_.operands[at].written && !operands_[at].fresh;
        if (written && held_[at].family == Family::kTorch &&
            !torch_mark_written(held_[at].object)) {
          return false;
        }
      }
    }
    const aot_call options = {sizeof options, stream_, workspace_data_, call_.workspace_bytes,
                              function_.loaded};
    PyThreadState* thread = call_.tiny ? nullptr : PyEval_SaveThread();
    call_.interrupter = {run_signal_handlers, thread};
    aot_status status = package_.library->run(call_, options, team);
    if (!status && must_wait_ && call_.device != kCpu) {
      status = package_.library->package->gpu->synchronize(call_.device, stream_);
    }
    if (thread) PyEval_RestoreThread(thread);
    return !(thread && PyErr_Occurred()) && package_.succeeded(status);
  }

  // Returns whether one has raised, as Ctrl-C's does.
  static bool run_signal_handlers(void* thread) {
    PyEval_RestoreThread(static_cast<PyThreadState*>(thread));
    const bool has_raised = PyErr_CheckSignals() < 0;
    PyEval_SaveThread();
    return has_raised;
  }

  PyObject* result(int at) const {
    if (!operands_[at].fresh || model_ < 0 || held_[model_].family != Family::kOther) {
      return Py_NewRef(held_[at].object);
    }
    return PyObject_CallMethod(held_[model_].kind, "finish", "OO", held_[model_].object,
                               held_[at].object);
  }

  PyObject* results() const {
    const int first = op_.parameter_count;
    if (!op_.returns_tuple && !op_.has_report)
      return first == op_.operands.count ? Py_NewRef(Py_None) : result(first);
    int count = 0;
    for (int at = first; at < op_.operands.count; ++at) count += operands_[at].present;
    Ref tuple(PyTuple_New(count));
    for (int at = first, filled = 0; tuple && at < op_.operands.count; ++at) {
      if (!operands_[at].present) continue;
      PyObject* item = result(at);
      if (!item || PyTuple_SetItem(tuple, filled++, item)) return nullptr;
    }
    return tuple && op_.has_report ? PySequence_List(tuple) : tuple.release();
  }

  const Function& function_;
  const Opened& package_;
  const Op& op_;
  Operand* const operands_;
  Held* const held_;
  Call call_;
  PyObject* out_ = nullptr;
  int torch_ = -1;  // the first tensor
  int model_ = -1;
  bool has_others_ = false;
  bool must_wait_ = false;
  void* stream_ = nullptr;
  Held workspace_ = {};
  char* workspace_data_ = nullptr;
};

}  // namespace

PyObject* invoke(PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  const Function& function = *static_cast<Function*>(PyModule_GetState(self));
  const Op& op = *function.op;
  auto* operands = static_cast<Operand*>(__builtin_alloca(op.operands.count * sizeof(Operand)));
  auto* held = static_cast<Held*>(__builtin_alloca(op.operands.count * sizeof(Held)));
  auto* arrays = static_cast<Array*>(__builtin_alloca(op.most_arrays * sizeof(Array)));
  return Invocation(function, operands, held, arrays)(arguments, count, keywords);
}

}  // namespace aot::python
