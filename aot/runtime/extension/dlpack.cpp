// DLPack's capsules.
#include "runtime/extension/extension.h"

namespace aot::python {
namespace {

struct Legacy {
  DLTensor tensor;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  DLTensor tensor;
};

constexpr uint64_t kReadOnly = 1, kCopied = 2;

// A consumer renames the producer's capsule, and then owes the tensor a call of its deleter.
template <class Managed>
Managed* consume(PyObject* capsule, const char* name, const char* used_name, Held& held) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, name));
  held.export_ = PyCapsule_New(managed, nullptr, [](PyObject* owner) {
    auto* owned = static_cast<Managed*>(PyCapsule_GetPointer(owner, nullptr));
    // The deleter may run Python code, while the call's own exception is pending.
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (owned->deleter) owned->deleter(owned);
    PyErr_Restore(type, error, traceback);
  });
  if (!held.export_) return nullptr;
  PyCapsule_SetName(capsule, used_name);
  return managed;
}

}  // namespace

bool read_dlpack(Place place, const DLTensor& tensor, Operand& array) {
  const char* problem = any_package.library->read_tensor(tensor, array);
  return !problem || refuse(PyExc_ValueError, place, "%s", problem);
}

bool read_capsule(Place place, Held& held, PyObject* capsule, Operand& array) {
  if (PyCapsule_IsValid(capsule, "dltensor")) {
    const Legacy* legacy = consume<Legacy>(capsule, "dltensor", "used_dltensor", held);
    return legacy && read_dlpack(place, legacy->tensor, array);
  }
  if (!PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    return refuse(PyExc_TypeError, place, "gave a capsule that is used up, or is not DLPack's");
  }
  const Versioned* versioned =
      consume<Versioned>(capsule, "dltensor_versioned", "used_dltensor_versioned", held);
  if (!versioned) return false;
  if (versioned->major != 1) {
    return refuse(PyExc_TypeError, place, "uses DLPack %u, but must use DLPack 1",
                  versioned->major);
  }
  if (!read_dlpack(place, versioned->tensor, array)) return false;
  // A write into a copy would be lost.
  array.read_only = versioned->flags & (kReadOnly | kCopied);
  return true;
}

}  // namespace aot::python
