// The module `_native`: opens the library, and makes each op's function.
#include <dlfcn.h>

#include "runtime/extension/extension.h"
#include "runtime/gpu.h"

namespace aot::python {

Opened any_package;

namespace {

constexpr PyModuleDef module_with(const char* name, Py_ssize_t state_bytes, PyMethodDef* methods) {
  return {PyModuleDef_HEAD_INIT,
          name,
          nullptr,
          state_bytes,
          methods,
          nullptr,
          nullptr,
          nullptr,
          nullptr};
}

const Opened& package_of(PyObject* self) { return *static_cast<Opened*>(PyModule_GetState(self)); }

// A builtin whose `self` is a module prints and pickles as a plain function does. So each op's
// state is kept in a module of its own.
PyModuleDef function_state = module_with("aot.op", sizeof(Function), nullptr);

PyObject* make_function(PyObject* self, PyObject* arguments) {
  int position, positional;
  PyObject *doc, *defaults, *choices, *weights;
  if (!PyArg_ParseTuple(arguments, "iiUO!O!O", &position, &positional, &doc, &PyDict_Type,
                        &defaults, &PyDict_Type, &choices, &weights)) {
    return nullptr;
  }
  aot_weights* loaded = weights == Py_None ? nullptr : weights_in(weights);
  if (PyErr_Occurred()) return nullptr;
  const Op& op = *package_of(self).library->package->ops[position];
  const Ref state(PyModule_Create(&function_state));
  const Ref names(PyTuple_New(op.parameter_count + 1));
  if (!state || !names) return nullptr;
  for (int at = 0; at <= op.parameter_count; ++at) {
    PyObject* name =
        PyUnicode_InternFromString(at < op.parameter_count ? op.operands[at].name : "out");
    if (!name || PyTuple_SetItem(names, at, name)) return nullptr;
  }
  const Ref owned(PyTuple_Pack(5, doc, names.get(), defaults, choices, weights));
  const char* text = PyUnicode_AsUTF8AndSize(doc, nullptr);
  if (!text || PyModule_AddObjectRef(state, "owned", owned)) return nullptr;
  Function& function = *static_cast<Function*>(PyModule_GetState(state));
  const auto fast = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(invoke));
  function = {package_of(self),
              &op,
              positional,
              names,
              defaults,
              choices,
              weights,
              loaded,
              {op.name, fast, METH_FASTCALL | METH_KEYWORDS, text}};
  return PyCFunction_NewEx(&function.method, state, function.package.name);
}

// For `runtime.tensor`.
PyObject* describe(PyObject*, PyObject* object) {
  const Place place = {"tensor", "the array"};
  Held held = {object, Family::kNone, nullptr, nullptr, nullptr};
  Operand array;
  PyObject* description = nullptr;
  if (classify(place, held) && read_array(place, held, nullptr, array)) {
    if (array.rank < 0 || array.rank > AOT_MAX_RANK) {
      refuse(PyExc_ValueError, place, "may have at most %d dimensions", AOT_MAX_RANK);
    } else {
      description = Py_BuildValue(
          "NsNNiO", PyLong_FromVoidPtr(array.data),
          array.dtype == DType::unsupported ? array.unsupported_dtype : info(array.dtype).name,
          tuple_of(array.shape, array.rank), tuple_of(array.strides, array.rank), array.device,
          held.export_ ? held.export_ : Py_None);
    }
  }
  held.release();
  return description;
}

PyObject* dtypes(PyObject*, PyObject*) {
  Ref table(PyDict_New());
  for (const DTypeInfo& dtype : kDTypes) {
    const Ref entry(Py_BuildValue("ii", dtype.code, dtype.bytes));
    if (!table || !entry || PyDict_SetItemString(table, dtype.name, entry)) return nullptr;
  }
  return table.release();
}

PyObject* cpu_tier(PyObject* self, PyObject*) {
  const char* name = package_of(self).library->cpu_tier();
  return package_of(self).succeeded(name ? AOT_OK : AOT_RUNTIME_ERROR) ? PyUnicode_FromString(name)
                                                                       : nullptr;
}

PyObject* cpu_tiers(PyObject* self, PyObject*) {
  Ref names(PyList_New(0));
  for (int n = 0; const char* tier = package_of(self).library->usable_cpu_tier(n); ++n) {
    const Ref name(PyUnicode_FromString(tier));
    if (!names || !name || PyList_Append(names, name)) return nullptr;
  }
  return names.release();
}

PyObject* cuda_targets(PyObject* self, PyObject*) {
  const Gpu* gpu = package_of(self).library->package->gpu;
  Ref targets(PyDict_New());
  for (int device = 0; gpu && device < gpu->device_count(); ++device) {
    const Ref number(PyLong_FromLong(device)), name(Py_BuildValue("z", gpu->target_name(device)));
    if (!targets || !number || !name || PyDict_SetItem(targets, number, name)) return nullptr;
  }
  return targets.release();
}

PyObject* num_threads(PyObject* self, PyObject*) {
  return PyLong_FromLong(package_of(self).library->num_threads());
}

template <class Value, int (*Library::*kSetter)(Value)>
PyObject* call_setter(PyObject* self, PyObject* argument) {
  Value value;
  const char* format = sizeof value == sizeof(int) ? "i" : "s";
  if (!PyArg_Parse(argument, format, &value)) return nullptr;
  return package_of(self).succeeded((package_of(self).library->*kSetter)(value))
             ? Py_NewRef(Py_None)
             : nullptr;
}

template <PyObject* (*kFunction)(const Opened&, PyObject*)>
PyObject* with_package(PyObject* self, PyObject* arguments) {
  return kFunction(package_of(self), arguments);
}

PyMethodDef methods[] = {
    {"make_function", make_function, METH_VARARGS, nullptr},
    {"load_file", with_package<load_file>, METH_VARARGS, nullptr},
    {"load_arrays", with_package<load_arrays>, METH_VARARGS, nullptr},
    {"describe", describe, METH_O, nullptr},
    {"dtypes", dtypes, METH_NOARGS, nullptr},
    {"cpu_tier", cpu_tier, METH_NOARGS, nullptr},
    {"cpu_tiers", cpu_tiers, METH_NOARGS, nullptr},
    {"cuda_targets", cuda_targets, METH_NOARGS, nullptr},
    {"num_threads", num_threads, METH_NOARGS, nullptr},
    {"load", call_setter<int, &Library::load>, METH_O, nullptr},
    {"set_num_threads", call_setter<int, &Library::set_num_threads>, METH_O, nullptr},
    {"set_cpu_tier", call_setter<const char*, &Library::set_cpu_tier>, METH_O, nullptr},
    {},
};

PyModuleDef package_state = module_with("aot.library", sizeof(Opened), methods);

// Returns a module with the methods above.
PyObject* open_library(PyObject*, PyObject* arguments) {
  PyObject *name, *encoded;
  const char* symbol;
  if (!PyArg_ParseTuple(arguments, "UO&s", &name, PyUnicode_FSConverter, &encoded, &symbol)) {
    return nullptr;
  }
  const Ref path(encoded);
  void* handle = dlopen(PyBytes_AsString(path), RTLD_NOW | RTLD_LOCAL);
  void* found = handle ? dlsym(handle, symbol) : nullptr;
  if (!found) return PyErr_Format(PyExc_ImportError, "cannot load %U: %s", name, dlerror());
  PyObject* state = PyModule_Create(&package_state);
  if (!state) return nullptr;
  any_package = {reinterpret_cast<const Library* (*)()>(found)(), Py_NewRef(name)};
  *static_cast<Opened*>(PyModule_GetState(state)) = any_package;
  return state;
}

PyMethodDef opener[] = {{"open_library", open_library, METH_VARARGS, nullptr}, {}};
PyModuleDef definition = module_with("_native", -1, opener);

}  // namespace

bool Opened::succeeded(int status) const {
  if (status == AOT_OK) return true;
  PyObject* const exceptions[] = {PyExc_TypeError,         PyExc_ValueError,  PyExc_IndexError,
                                  PyExc_ZeroDivisionError, PyExc_MemoryError, PyExc_RuntimeError};
  PyErr_Format(exceptions[status - 1], "%s", library->last_error());
  return false;
}

PyObject* Opened::attribute(const char* module, const char* wanted) const {
  const Ref full_name(PyUnicode_FromFormat("%U.%s", name, module));
  if (!full_name) return nullptr;
  PyObject* imported = PyImport_GetModule(full_name);
  if (!imported && !PyErr_Occurred()) imported = PyImport_Import(full_name);
  // Interned, or each call would leave one more copy of the name in a type's attribute cache.
  const Ref owned(imported), key(imported ? PyUnicode_InternFromString(wanted) : nullptr);
  return key ? PyObject_GetAttr(imported, key) : nullptr;
}

bool refuse(PyObject* exception, Place place, const char* format, ...) {
  PyErr_Clear();
  va_list arguments;
  va_start(arguments, format);
  const Ref problem(PyUnicode_FromFormatV(format, arguments));
  va_end(arguments);
  if (problem) PyErr_Format(exception, "%s: %s %U", place.op, place.name, problem.get());
  return false;
}

}  // namespace aot::python

AOT_EXPORT PyObject* PyInit__native() { return PyModule_Create(&aot::python::definition); }
