// The GPU as a table, so that a library with no GPU code links none of the CUDA runtime.
#pragma once

#include "runtime/call.h"

namespace aot {

// Moves every element between two layouts of one shape, which do not overlap.
struct Copy {
  char* target;
  const char* source;
  int itemsize;
  int rank;
  int64_t shape[AOT_MAX_RANK];
  int64_t target_strides[AOT_MAX_RANK];  // in bytes
  int64_t source_strides[AOT_MAX_RANK];
};

// A function that returns false or null has set the thread's error.
struct Gpu {
  // Runs the body in a context of the device, which the next seven need.
  aot_status (*within)(int device, aot_status (*body)(void*), void* data);
  uint64_t (*context)();
  char* (*allocate)(size_t bytes);
  void (*release)(char* memory);
  bool (*upload)(char* target, const char* source, size_t bytes);
  bool (*download)(void* target, const char* source, size_t bytes, void* stream);
  bool (*copy)(const Copy&, void* stream);
  uint32_t (*run_as_graph)(uint32_t (*run)(const Frame&), const Frame&);
  bool (*load_all)();
  aot_status (*synchronize)(int device, void* stream);
  int (*device_count)();
  const char* (*target_name)(int device);
  int (*property)(int device, int attribute);
};

}  // namespace aot
