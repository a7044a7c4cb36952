// One call, as the C entry points and the Python extension both make it.
#pragma once

#include "runtime/table.h"

namespace aot {

struct DTypeInfo {
  const char* name;
  uint8_t code;  // DLPack's
  uint8_t bytes;
};

inline constexpr int kDTypeCount = static_cast<int>(DType::unsupported);
inline constexpr DTypeInfo kDTypes[kDTypeCount] = {
    {"bool", kDLBool, 1},
    {"int8", kDLInt, 1},
    {"int16", kDLInt, 2},
    {"int32", kDLInt, 4},
    {"int64", kDLInt, 8},
    {"uint8", kDLUInt, 1},
    {"uint16", kDLUInt, 2},
    {"uint32", kDLUInt, 4},
    {"float8_e4m3fn", kDLFloat8_e4m3fn, 1},
    {"float8_e5m2", kDLFloat8_e5m2, 1},
    {"float16", kDLFloat, 2},
    {"bfloat16", kDLBfloat, 2},
    {"float32", kDLFloat, 4},
    {"float64", kDLFloat, 8},
};

inline const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<int>(dtype)]; }

// Any other device is a CUDA ordinal.
inline constexpr int kCpu = -1;
// The most bytes that an array may span, which leaves sums of a few offsets room in an int64.
inline constexpr int64_t kMaxBytes = int64_t{1} << 56;

// An argument or a result. For a result that is not present, `prepare` describes a fresh one.
struct Operand {
  bool present;
  union {
    double real;
    int64_t integer;  // also a bool, or the index of a choice
  };

  char* data;
  int device;
  DType dtype;
  bool read_only;
  int rank;  // nothing below is filled in if this is out of range
  int64_t shape[AOT_MAX_RANK];
  int64_t strides[AOT_MAX_RANK];  // in bytes
  char unsupported_dtype[32];

  // The rest is the library's.
  bool fresh;
  int64_t elements;
  int64_t low, high;  // the bytes that it spans, from `data`
  int64_t packed_at;  // where its copy is in the workspace, or -1
  int64_t packed_strides[AOT_MAX_RANK];

  int itemsize() const { return info(dtype).bytes; }
};

// GOMP_parallel.
using OpenMp = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// The threads of the caller's framework.
struct Team {
  int size;  // 0 if it has no opinion
  OpenMp parallel;
  int (*thread_number)();
};

// A call with loops asks this now and then, on its own thread, and ends if it answers true.
struct Interrupter {
  bool (*ask)(void* data) = nullptr;
  void* data = nullptr;
};

struct Call {
  // From the caller, with room for the op's operands and its `most_arrays`.
  const Op* op;
  Operand* operands;
  Array* arrays;
  bool planning;  // the arrays need have no memory
  Interrupter interrupter;

  // From `prepare`.
  int device;
  size_t workspace_bytes;
  bool tiny;  // over in microseconds, so not worth threads or releasing a lock

  const Variant* variant;
  const Binding* binding;
  const Executable* executable;
  int leading_rank;
  int64_t leading_shape[AOT_MAX_RANK];
  int64_t integers[kMaxIntegers];
  int64_t frame_integers[kMaxIntegers];
  double frame_reals[kMaxOperands];
  int64_t packed_bytes;
  bool runs_in_blocks;
  int64_t block[kMaxIntegers];  // the integers of a whole block
};

// Checks everything, picks the code, and sizes the workspace. Writes to no array.
aot_status prepare(Call&);
// Needs the data of each fresh result.
aot_status run(Call&, const aot_call&, Team);

// Fills in an operand from DLPack, or says what is wrong with the tensor.
const char* read_tensor(const DLTensor&, Operand&);

// For generated entry points. An argument points to its value, or is null if it is absent.
int call_from_c(const Op&, const void* const* arguments, DLTensor* const* results, const aot_call*);
int plan_from_c(const Op&, const void* const* arguments, DLTensor* const* results, size_t* bytes);

int load(int device);
int set_num_threads(int count);
int num_threads();
int set_cpu_tier(const char* name);
// Null, with the error set, if AOT_CPU names no tier.
const char* cpu_tier();
// The name of the nth tier that was built and can run here, or null.
const char* usable_cpu_tier(int n);

// What the extension gets from the library. Both come from one build, so it needs no version.
struct Library {
  const Package* package;
  decltype(&aot::prepare) prepare;
  decltype(&aot::run) run;
  decltype(&aot::read_tensor) read_tensor;
  const char* (*last_error)();
  decltype(&aot::load) load;
  decltype(&aot::set_num_threads) set_num_threads;
  decltype(&aot::num_threads) num_threads;
  decltype(&aot::set_cpu_tier) set_cpu_tier;
  decltype(&aot::cpu_tier) cpu_tier;
  decltype(&aot::usable_cpu_tier) usable_cpu_tier;
};

extern const Library library;

}  // namespace aot
