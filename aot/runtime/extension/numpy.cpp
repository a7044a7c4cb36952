// NumPy's arrays, through the parts of its C ABI that versions 1.22 to 2 share. The buffer
// protocol and DLPack cost more, and neither can carry bfloat16.
#include <sys/mman.h>

#include "runtime/extension/extension.h"

namespace aot::python {
namespace {

struct Descriptor {
  PyObject head;
  PyObject* scalar_type;
  char kind, letter, byte_order;
};

struct NdArray {
  PyObject head;
  char* data;
  int rank;
  const int64_t* shape;
  const int64_t* strides;
  PyObject* base;
  Descriptor* descriptor;
  int flags;
};

constexpr int kWriteable = 0x400;

// Positions in NumPy's table of functions.
enum Entry { kArrayType = 2, kNewFromDescr = 94, kFeatureVersion = 211, kSetHandler = 304 };
constexpr unsigned kFeaturesWithHandlers = 0xf;

void** api;
PyObject* aligned_handler;
PyObject* descriptors[kDTypeCount];
// Several may share a dtype, as `long` and `longlong` do.
struct {
  PyObject* scalar_type;
  DType dtype;
} known_types[2 * kDTypeCount];
int known_type_count;

template <class Function>
Function* entry(Entry position) {
  return reinterpret_cast<Function*>(api[position]);
}

// NumPy's own blocks are aligned to 16 bytes, so half of all wide stores would split a cache
// line. These are aligned to 64, with this header before them.
struct Block {
  void* start;
  size_t bytes;
};

constexpr size_t kAlignment = 64, kWorthAligning = 16 << 10, kWorthHugePages = 4 << 20;

void* allocate(void*, size_t bytes) {
  void* start = malloc(bytes + sizeof(Block) + kAlignment);
  if (!start) return nullptr;
  const uintptr_t data =
      (reinterpret_cast<uintptr_t>(start) + sizeof(Block) + kAlignment - 1) & -kAlignment;
  reinterpret_cast<Block*>(data)[-1] = {start, bytes};
  if (bytes >= kWorthHugePages) {
    const uintptr_t page = (data + 4095) & -uintptr_t{4096};
    madvise(reinterpret_cast<void*>(page), bytes - (page - data), MADV_HUGEPAGE);
  }
  return reinterpret_cast<void*>(data);
}

void* allocate_zeros(void*, size_t count, size_t itemsize) {
  void* data = allocate(nullptr, count * itemsize);
  return data ? memset(data, 0, count * itemsize) : nullptr;
}

void release(void*, void* data, size_t) {
  if (data) free(static_cast<Block*>(data)[-1].start);
}

void* reallocate(void*, void* old_data, size_t bytes) {
  void* data = allocate(nullptr, bytes);
  if (!data || !old_data) return data;
  memcpy(data, old_data, minimum(bytes, static_cast<Block*>(old_data)[-1].bytes));
  release(nullptr, old_data, 0);
  return data;
}

struct {
  char name[127] = "aot_aligned";
  uint8_t version = 1;
  void* context = nullptr;
  void* (*malloc)(void*, size_t) = allocate;
  void* (*calloc)(void*, size_t, size_t) = allocate_zeros;
  void* (*realloc)(void*, void*, size_t) = reallocate;
  void (*free)(void*, void*, size_t) = release;
} handler;

[[gnu::cold]] bool learn_dtype(Descriptor* descriptor, Operand& array) {
  const Ref name(PyObject_GetAttrString(&descriptor->head, "name"));
  const char* text = name ? PyUnicode_AsUTF8AndSize(name, nullptr) : nullptr;
  if (!text) return false;
  const bool swapped = descriptor->byte_order == '>';
  array.dtype = swapped ? DType::unsupported : dtype_named(text);
  snprintf(array.unsupported_dtype, sizeof array.unsupported_dtype, "%s%s", text,
           swapped ? " in swapped byte order" : "");
  if (array.dtype != DType::unsupported && known_type_count < 2 * kDTypeCount) {
    known_types[known_type_count++] = {Py_NewRef(descriptor->scalar_type), array.dtype};
  }
  return true;
}

PyObject* descriptor_of(DType dtype) {
  PyObject*& descriptor = descriptors[static_cast<int>(dtype)];
  if (descriptor) return descriptor;
  const bool built_in = info(dtype).code != kDLBfloat && info(dtype).code <= kDLBool;
  const Ref module(built_in ? PyImport_ImportModule("numpy") : nullptr);
  const Ref find(module ? PyObject_GetAttrString(module, "dtype")
                        : helper("_kinds", "numpy_dtype"));
  if (find) descriptor = PyObject_CallFunction(find, "s", info(dtype).name);
  return descriptor;
}

PyObject* new_array(PyObject* descriptor, const Operand& wanted) {
  using New = PyObject*(void* type, PyObject* descriptor, int rank, const int64_t* shape,
                        const int64_t* strides, void* data, int flags, PyObject* parent);
  return entry<New>(kNewFromDescr)(api[kArrayType], Py_NewRef(descriptor), wanted.rank,
                                   wanted.shape, nullptr, nullptr, 0, nullptr);
}

PyObject* new_aligned_array(PyObject* descriptor, const Operand& wanted) {
  const auto set_handler = entry<PyObject*(PyObject*)>(kSetHandler);
  const Ref usual(set_handler(aligned_handler));
  if (!usual) return nullptr;
  Ref array(new_array(descriptor, wanted));
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  const Ref ours(set_handler(usual));
  PyErr_Restore(type, error, traceback);
  return array.release();
}

}  // namespace

bool start_numpy() {
  if (api) return true;
  const Ref numpy(PyImport_ImportModule("numpy"));
  // The module that defines its C functions, whose name differs between versions.
  const Ref empty(numpy ? PyObject_GetAttrString(numpy, "empty") : nullptr);
  const Ref core(empty ? PyObject_GetAttrString(empty, "__self__") : nullptr);
  const Ref capsule(core ? PyObject_GetAttrString(core, "_ARRAY_API") : nullptr);
  if (capsule) api = static_cast<void**>(PyCapsule_GetPointer(capsule, nullptr));
  if (!api) return false;
  if (entry<unsigned()>(kFeatureVersion)() < kFeaturesWithHandlers) return true;
  aligned_handler = PyCapsule_New(&handler, "mem_handler", nullptr);
  return aligned_handler;
}

bool is_numpy_array(PyObject* object) {
  if (!api && PyDict_GetItemString(PyImport_GetModuleDict(), "numpy") && !start_numpy()) {
    PyErr_Clear();  // it is still being imported, so this is not one of its arrays
  }
  return api && Py_TYPE(object) == api[kArrayType];
}

bool read_numpy(Place, PyObject* object, Operand& array) {
  const NdArray& source = *reinterpret_cast<NdArray*>(object);
  array.data = source.data;
  array.device = kCpu;
  array.read_only = !(source.flags & kWriteable);
  array.rank = source.rank;
  for (int dim = 0; dim < minimum(source.rank, AOT_MAX_RANK); ++dim) {
    array.shape[dim] = source.shape[dim];
    array.strides[dim] = source.strides[dim];
  }
  for (int at = 0; at < known_type_count && source.descriptor->byte_order != '>'; ++at) {
    if (known_types[at].scalar_type != source.descriptor->scalar_type) continue;
    array.dtype = known_types[at].dtype;
    return true;
  }
  return learn_dtype(source.descriptor, array);
}

PyObject* make_numpy(const Operand& wanted, char*& data) {
  PyObject* descriptor = descriptor_of(wanted.dtype);
  if (!descriptor) return nullptr;
  PyObject* array = aligned_handler && wanted.high >= int64_t{kWorthAligning}
                        ? new_aligned_array(descriptor, wanted)
                        : new_array(descriptor, wanted);
  if (array) data = reinterpret_cast<NdArray*>(array)->data;
  return array;
}

}  // namespace aot::python
