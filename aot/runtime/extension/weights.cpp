// `load`: a set of weights, as a capsule that frees it.
#include "runtime/extension/extension.h"
#include "runtime/loader.h"

namespace aot::python {
namespace {

constexpr char kCapsuleName[] = "aot.weights";

const Loader& loader_of(const Opened& package) {
  return *package.library->package->constants.loader;
}

PyObject* as_capsule(const Opened& package, aot_status status, aot_weights* weights) {
  if (PyErr_Occurred() || !package.succeeded(status)) return nullptr;
  PyObject* capsule = PyCapsule_New(weights, kCapsuleName, [](PyObject* self) {
    static_cast<Loader*>(PyCapsule_GetContext(self))->release(weights_in(self));
  });
  if (!capsule) return loader_of(package).release(weights), nullptr;
  PyCapsule_SetContext(capsule, const_cast<Loader*>(&loader_of(package)));
  return capsule;
}

// Holds the array that was found last.
struct Finder {
  PyObject* find;
  Held held = {};

  ~Finder() { let_go(); }

  void let_go() {
    held.release();
    Py_XDECREF(held.object);
    held = {};
  }

  Lookup operator()(const char* name, Operand& array) {
    let_go();
    held.object = PyObject_CallFunction(find, "s", name);
    if (held.object == Py_None) return Lookup::kMissing;
    const Place place = {"load", name};
    const bool ok = held.object && classify(place, held) && read_array(place, held, nullptr, array);
    return ok ? Lookup::kFound : Lookup::kFailed;
  }
};

}  // namespace

aot_weights* weights_in(PyObject* capsule) {
  return static_cast<aot_weights*>(PyCapsule_GetPointer(capsule, kCapsuleName));
}

PyObject* load_file(const Opened& package, PyObject* arguments) {
  const char *path, *prefix;
  if (!PyArg_ParseTuple(arguments, "ys", &path, &prefix)) return nullptr;
  aot_weights* weights;
  PyThreadState* thread = PyEval_SaveThread();
  const aot_status status = loader_of(package).load_file(path, prefix, &weights);
  PyEval_RestoreThread(thread);
  return as_capsule(package, status, weights);
}

PyObject* load_arrays(const Opened& package, PyObject* arguments) {
  Finder finder;
  const char* prefix;
  if (!PyArg_ParseTuple(arguments, "Os", &finder.find, &prefix)) return nullptr;
  const FindArray find = [](void* context, const char* name, Operand& array) {
    return (*static_cast<Finder*>(context))(name, array);
  };
  aot_weights* weights;
  const aot_status status = loader_of(package).load_arrays(find, &finder, prefix, &weights);
  return as_capsule(package, status, weights);
}

}  // namespace aot::python
