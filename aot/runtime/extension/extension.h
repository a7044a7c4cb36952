// The Python extension. It is the same in every wheel, and learns its ops from the library.
//
// A function that returns false or null has raised. All state is guarded by the GIL.
#pragma once

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/call.h"

namespace aot::python {

// An owned reference.
class Ref {
 public:
  explicit Ref(PyObject* object) : object_(object) {}
  ~Ref() { Py_XDECREF(object_); }
  Ref(const Ref&) = delete;
  Ref& operator=(const Ref&) = delete;

  operator PyObject*() const { return object_; }
  PyObject* get() const { return object_; }
  PyObject* release() {
    PyObject* object = object_;
    object_ = nullptr;
    return object;
  }

 private:
  PyObject* object_;
};

// Two packages may share one copy of the extension, where an installer links equal files. So what
// belongs to a package is kept here, and never in a global.
struct Opened {
  const Library* library;
  PyObject* name;

  // Raises the library's last error, unless the status is AOT_OK.
  bool succeeded(int status) const;
  // An attribute of one of the package's Python modules, which is imported when first needed.
  PyObject* attribute(const char* module, const char* wanted) const;
};

// For the functions and modules that are the same in every package.
extern Opened any_package;

inline PyObject* helper(const char* module, const char* name) {
  return any_package.attribute(module, name);
}

// Names an operand in messages.
struct Place {
  const char* op;
  const char* name;
};

// Raises "op: name ...". The format is PyUnicode_FromFormat's.
[[gnu::cold]] bool refuse(PyObject* exception, Place, const char* format, ...);

// NumPy and torch are read here. Any other array goes through its kind in _kinds.py.
enum class Family { kNone, kNumPy, kTorch, kOther };

// The Python side of an operand. Its references are owned, but for `object`.
struct Held {
  PyObject* object;
  Family family;
  PyObject* kind;
  PyObject* export_;  // keeps the memory alive, where the object may not
  PyObject* made;     // the object, if the call made it

  void release() {
    Py_XDECREF(kind);
    Py_XDECREF(export_);
    Py_XDECREF(made);
  }
};

// arrays.cpp
bool classify(Place, Held&);
// An array of the family kOther is made safe to use on the stream, if it is on a GPU.
bool read_array(Place, Held&, void* stream, Operand&);
// For a result like the array `model`, or like a NumPy array if that is null.
bool make_array(Place, const Held* model, DType model_dtype, const Operand& wanted, void* stream,
                Held& made, char*& data);
PyObject* tuple_of(const int64_t* values, int count);
DType dtype_named(const char* name);

// dlpack.cpp
bool read_capsule(Place, Held&, PyObject* capsule, Operand&);
bool read_dlpack(Place, const DLTensor&, Operand&);

// numpy.cpp
bool start_numpy();
bool is_numpy_array(PyObject*);
bool read_numpy(Place, PyObject* array, Operand&);
PyObject* make_numpy(const Operand& wanted, char*& data);

// torch.cpp
bool start_torch();
bool is_plain_tensor(PyObject*);
bool read_torch(Place, Held&, Operand&);
PyObject* make_torch(PyObject* model, DType model_dtype, const Operand& wanted);
// These give 1, 0, or -1 after raising.
int torch_requires_grad(PyObject* tensor);
int torch_grad_enabled();
int torch_is_traced();

bool torch_in_forward_mode();
bool torch_stream(int device, void*& stream);
bool torch_team(Team&);
bool torch_mark_written(PyObject* tensor);

// An op, as its Python function knows it.
struct Function {
  Opened package;
  const Op* op;
  int positional;
  PyObject* names;     // interned: of the parameters, then "out"
  PyObject* defaults;  // a dict
  PyObject* choices;   // a dict of tuples
  PyObject* weights;   // the capsule of a loaded set, or None
  aot_weights* loaded;
  PyMethodDef method;
};

// weights.cpp
aot_weights* weights_in(PyObject* capsule);
PyObject* load_file(const Opened&, PyObject* arguments);
PyObject* load_arrays(const Opened&, PyObject* arguments);

// arguments.cpp
// Sets each operand's `object`, and `out`.
bool match_arguments(const Function&, PyObject* const* arguments, Py_ssize_t count,
                     PyObject* keywords, Held* held, PyObject*& out);
bool read_scalar(const Function&, int at, PyObject* value, Operand&);

// invoke.cpp
PyObject* invoke(PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords);

}  // namespace aot::python
