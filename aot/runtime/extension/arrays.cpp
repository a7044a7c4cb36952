// Reads and makes arrays of any family.
#include "runtime/extension/extension.h"

namespace aot::python {
namespace {

DType dtype_of_format(const char* format, Py_ssize_t itemsize) {
  if (*format && strchr("@=<", *format)) ++format;
  if (!format[0] || format[1]) return DType::unsupported;
  const int code = strchr("bhilqn", *format)    ? kDLInt
                   : strchr("cBHILQN", *format) ? kDLUInt
                   : strchr("efd", *format)     ? kDLFloat
                   : *format == '?'             ? kDLBool
                                                : -1;
  for (int at = 0; at < kDTypeCount; ++at) {
    if (kDTypes[at].code == code && kDTypes[at].bytes == itemsize) return DType(at);
  }
  return DType::unsupported;
}

// The view keeps the buffer exported, so its owner cannot resize it.
bool read_memoryview(Place place, PyObject* view, Operand& array) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(view, &buffer, PyBUF_RECORDS_RO)) {
    return refuse(PyExc_TypeError, place, "is a buffer that strides cannot describe; pass a copy");
  }
  array.data = static_cast<char*>(buffer.buf);
  array.device = kCpu;
  array.read_only = buffer.readonly;
  array.rank = buffer.ndim;
  array.dtype = dtype_of_format(buffer.format, buffer.itemsize);
  snprintf(array.unsupported_dtype, sizeof array.unsupported_dtype, "'%s'%s", buffer.format,
           *buffer.format == '>' || *buffer.format == '!' ? " in swapped byte order" : "");
  for (int dim = 0; dim < minimum(buffer.ndim, AOT_MAX_RANK); ++dim) {
    array.shape[dim] = buffer.shape[dim];
    array.strides[dim] = buffer.strides[dim];
  }
  PyBuffer_Release(&buffer);
  return true;
}

bool read_description(PyObject* description, Operand& array) {
  unsigned long long address;
  const char* dtype;
  PyObject *shape, *strides;
  if (!PyArg_ParseTuple(description, "KisO!O!", &address, &array.device, &dtype, &PyTuple_Type,
                        &shape, &PyTuple_Type, &strides)) {
    return false;
  }
  array.data = reinterpret_cast<char*>(address);
  array.read_only = false;
  array.rank = PyTuple_Size(shape);
  array.dtype = dtype_named(dtype);
  snprintf(array.unsupported_dtype, sizeof array.unsupported_dtype, "%s", dtype);
  for (int dim = 0; dim < minimum(array.rank, AOT_MAX_RANK); ++dim) {
    array.shape[dim] = PyLong_AsLongLong(PyTuple_GetItem(shape, dim));
    array.strides[dim] = PyLong_AsLongLong(PyTuple_GetItem(strides, dim));
  }
  return !PyErr_Occurred();
}

bool read_export(Place place, Held& held, PyObject* exported, Operand& array) {
  if (PyCapsule_CheckExact(exported)) return read_capsule(place, held, exported, array);
  if (PyTuple_CheckExact(exported)) return read_description(exported, array);
  held.export_ = Py_NewRef(exported);
  if (PyMemoryView_Check(exported)) return read_memoryview(place, exported, array);
  return read_numpy(place, exported, array);
}

bool read_other(Place place, Held& held, void* stream, Operand& array) {
  const Ref exported(PyObject_CallMethod(held.kind, "export", "ssON", place.op, place.name,
                                         held.object, PyLong_FromVoidPtr(stream)));
  if (!exported || !read_export(place, held, exported, array)) return false;
  const Ref immutable(PyObject_GetAttrString(held.kind, "immutable"));
  if (held.made && array.read_only && immutable == Py_False) {
    return refuse(PyExc_TypeError, place,
                  "was allocated by the arguments' library, which shares it read-only or as a "
                  "copy; pass NumPy arrays, or out=");
  }
  array.read_only |= immutable == Py_True;
  return immutable;
}

// Frameworks raise RuntimeError when they run out of memory.
[[gnu::cold]] bool allocation_failed(Place place) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  const Ref owned[] = {Ref(type), Ref(error), Ref(traceback)};
  const Ref explain(helper("_kinds", "raise_allocation_error"));
  if (explain) Py_XDECREF(PyObject_CallFunction(explain, "ssO", place.op, place.name, error));
  return false;
}

bool is_laid_out_as(const Operand& array, const Operand& wanted) {
  bool same = array.device == wanted.device && array.dtype == wanted.dtype &&
              array.rank == wanted.rank &&
              (!wanted.elements ||
               (array.data && !(reinterpret_cast<uintptr_t>(array.data) % wanted.itemsize())));
  for (int dim = 0; same && dim < wanted.rank; ++dim) {
    same = array.shape[dim] == wanted.shape[dim] && (!wanted.elements || wanted.shape[dim] == 1 ||
                                                     array.strides[dim] == wanted.strides[dim]);
  }
  return same;
}

}  // namespace

bool classify(Place place, Held& held) {
  held.family = is_numpy_array(held.object)    ? Family::kNumPy
                : is_plain_tensor(held.object) ? Family::kTorch
                                               : Family::kNone;
  if (held.family != Family::kNone) return true;
  const Ref kind_of(helper("_kinds", "kind_of"));
  if (!kind_of) return false;
  held.kind = PyObject_CallFunction(kind_of, "ssO", place.op, place.name, held.object);
  if (!held.kind) return false;
  held.family = !PyUnicode_Check(held.kind)                            ? Family::kOther
                : PyUnicode_CompareWithASCIIString(held.kind, "torch") ? Family::kNumPy
                                                                       : Family::kTorch;
  return held.family == Family::kOther ||
         (held.family == Family::kNumPy ? start_numpy() : start_torch());
}

bool read_array(Place place, Held& held, void* stream, Operand& array) {
  switch (held.family) {
    case Family::kNumPy:
      return read_numpy(place, held.object, array);
    case Family::kTorch:
      return read_torch(place, held, array);
    default:
      return read_other(place, held, stream, array);
  }
}

bool make_array(Place place, const Held* model, DType model_dtype, const Operand& wanted,
                void* stream, Held& made, char*& data) {
  if (!model || model->family == Family::kNumPy) {
    made.object = made.made = start_numpy() ? make_numpy(wanted, data) : nullptr;
    return made.object || allocation_failed(place);
  }
  made.object = made.made =
      model->family == Family::kTorch
          ? make_torch(model->object, model_dtype, wanted)
          : PyObject_CallMethod(model->kind, "empty", "ONs", model->object,
                                tuple_of(wanted.shape, wanted.rank), info(wanted.dtype).name);
  if (!made.object) return allocation_failed(place);
  Operand array;
  if (!classify(place, made) || !read_array(place, made, stream, array)) return false;
  data = array.data;
  return is_laid_out_as(array, wanted) ||
         refuse(PyExc_TypeError, place,
                "was allocated by the arguments' library, but not as a contiguous %s array on "
                "their device; pass out=",
                info(wanted.dtype).name);
}

PyObject* tuple_of(const int64_t* values, int count) {
  Ref tuple(PyTuple_New(count));
  for (int at = 0; tuple && at < count; ++at) {
    PyObject* value = PyLong_FromLongLong(values[at]);
    if (!value || PyTuple_SetItem(tuple, at, value)) return nullptr;
  }
  return tuple.release();
}

DType dtype_named(const char* name) {
  for (int at = 0; at < kDTypeCount; ++at) {
    if (!strcmp(kDTypes[at].name, name)) return DType(at);
  }
  return DType::unsupported;
}

}  // namespace aot::python
