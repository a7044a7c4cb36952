// Python's calling rules, and the arguments that are not arrays.
#include "runtime/extension/extension.h"

namespace aot::python {
namespace {

int position_of(const Function& function, PyObject* keyword) {
  const int count = function.op->parameter_count + 1;
  for (int at = count - 1; at >= 0; --at) {
    if (PyTuple_GetItem(function.names, at) == keyword) return at;
  }
  for (int at = 0; at < count; ++at) {
    if (!PyUnicode_Compare(PyTuple_GetItem(function.names, at), keyword)) return at;
  }
  return -1;
}

bool match_out(const Op& op, PyObject* out, Held* results) {
  const Place place = {op.name, "out"};
  const int count = op.operands.count - op.parameter_count;
  if (!count) return refuse(PyExc_ValueError, place, "was given, but the op returns nothing");
  if (!op.returns_tuple) {
    if (PyTuple_Check(out)) {
      return refuse(PyExc_ValueError, place, "is a tuple, but the op returns one array");
    }
    results[0].object = out;
    return true;
  }
  if (!PyTuple_Check(out) || PyTuple_Size(out) != count) {
    return refuse(PyExc_ValueError, place, "must be a tuple of %d arrays, as the op returns",
                  count);
  }
  for (int at = 0; at < count; ++at) results[at].object = PyTuple_GetItem(out, at);
  return true;
}

// NumPy's scalars and the like, as the plain Python value.
PyObject* plain_scalar(Place place, PyObject* value, PyTypeObject* type) {
  const Ref convert(helper("_kinds", "plain_scalar"));
  return convert ? PyObject_CallFunction(convert, "ssOO", place.op, place.name, value, type)
                 : nullptr;
}

bool read_choice(Place place, PyObject* choices, PyObject* value, Operand& operand) {
  int matches = 0;
  for (Py_ssize_t at = PyTuple_Size(choices); at--;) {
    PyObject* choice = PyTuple_GetItem(choices, at);
    if (Py_TYPE(choice) != Py_TYPE(value)) continue;
    const int equal = PyObject_RichCompareBool(choice, value, Py_EQ);
    if (equal < 0) return false;
    if (equal) operand.integer = at;
    matches += equal;
  }
  if (matches == 1) return true;  // 0.0 equals -0.0 too, and NaN equals nothing
  const Ref find(helper("_kinds", "find_choice"));
  if (!find) return false;
  const Ref found(PyObject_CallFunction(find, "ssOO", place.op, place.name, value, choices));
  if (found) operand.integer = PyLong_AsLong(found);
  return found;
}

}  // namespace

bool match_arguments(const Function& function, PyObject* const* arguments, Py_ssize_t count,
                     PyObject* keywords, Held* held, PyObject*& out) {
  const Op& op = *function.op;
  if (count > function.positional) {
    PyErr_Format(PyExc_TypeError, "%s() takes at most %d positional arguments, but got %zd",
                 op.name, function.positional, count);
    return false;
  }
  for (int at = 0; at < count; ++at) held[at].object = arguments[at];
  out = Py_None;
  for (Py_ssize_t given = keywords ? PyTuple_Size(keywords) : 0; given--;) {
    PyObject* keyword = PyTuple_GetItem(keywords, given);
    const int at = position_of(function, keyword);
    if (at == op.parameter_count) {
      out = arguments[count + given];
    } else if (at < 0 || held[at].object) {
      PyErr_Format(PyExc_TypeError, "%s() got %s argument %R", op.name,
                   at < 0 ? "an unexpected keyword" : "multiple values for", keyword);
      return false;
    } else {
      held[at].object = arguments[count + given];
    }
  }
  for (int at = count; at < op.parameter_count; ++at) {
    if (held[at].object) continue;
    held[at].object = PyDict_GetItem(function.defaults, PyTuple_GetItem(function.names, at));
    if (held[at].object) continue;
    PyErr_Format(PyExc_TypeError, "%s() is missing the argument '%s'", op.name,
                 op.operands[at].name);
    return false;
  }
  return out == Py_None || match_out(op, out, held + op.parameter_count);
}

bool read_scalar(const Function& function, int at, PyObject* value, Operand& operand) {
  const Parameter& parameter = function.op->operands[at];
  const Place place = {function.op->name, parameter.name};
  PyTypeObject* wanted = &PyBool_Type;
  switch (parameter.kind) {
    case Kind::kChoice: {
      PyObject* name = PyTuple_GetItem(function.names, at);
      return read_choice(place, PyDict_GetItem(function.choices, name), value, operand);
    }
    case Kind::kReal:
      wanted = &PyFloat_Type;
      if (!PyFloat_CheckExact(value) && !PyLong_CheckExact(value)) break;
      operand.real = PyFloat_AsDouble(value);
      return operand.real != -1 || !PyErr_Occurred() ||
             refuse(PyExc_ValueError, place, "is too large for a float");
    case Kind::kInteger:
      wanted = &PyLong_Type;
      if (!PyLong_CheckExact(value)) break;
      operand.integer = PyLong_AsLongLong(value);
      return operand.integer != -1 || !PyErr_Occurred() ||
             refuse(PyExc_ValueError, place, "is too large: it must fit in an int64");
    default:
      operand.integer = value == Py_True;
      if (PyBool_Check(value)) return true;
  }
  const Ref plain(plain_scalar(place, value, wanted));
  return plain && read_scalar(function, at, plain, operand);
}

}  // namespace aot::python
