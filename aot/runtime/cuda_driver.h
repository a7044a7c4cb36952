// The few functions of NVIDIA's driver API that the runtime calls, found with dlopen.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace aot::cuda {

using Result = int;
inline constexpr Result kSuccess = 0;
inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr int kRelaxedCapture = 2;

// CUlaunchAttribute, for those whose value is an int.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

// CUlaunchConfig.
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// The first version of CUDA_KERNEL_NODE_PARAMS.
struct KernelNode {
  void* function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra;
};

struct Graphs {
  Result (*is_capturing)(void* stream, int* status);
  Result (*begin_capture)(void* stream, int mode);
  Result (*capture_info)(void* stream, int* status, void* id, void** graph, void*** last_nodes,
                         size_t* count);
  Result (*end_capture)(void* stream, void** graph);
  Result (*instantiate)(void** executable, void* graph, unsigned long long flags);
  Result (*update_node)(void* executable, void* node, const KernelNode*);
  Result (*launch)(void* executable, void* stream);
  Result (*destroy_executable)(void* executable);
  Result (*destroy)(void* graph);
};

struct Driver {
  // Why the driver cannot be used, or empty.
  char problem[384];
  int version;

  Result (*init)(unsigned flags);
  Result (*get_version)(int* version);
  Result (*get_error_name)(Result, const char** name);
  Result (*get_error_string)(Result, const char** text);
  Result (*device_count)(int* count);
  Result (*device_get)(int* device, int ordinal);
  Result (*device_attribute)(int* value, int attribute, int device);
  Result (*primary_retain)(void** context, int device);
  Result (*primary_release)(int device);
  Result (*context_current)(void** context);
  Result (*context_device)(int* device);
  Result (*context_id)(void* context, unsigned long long* id);
  Result (*context_push)(void* context);
  Result (*context_pop)(void** context);
  Result (*module_load)(void** module, const void* image);
  Result (*module_function)(void** function, void* module, const char* name);
  Result (*function_set_attribute)(void* function, int attribute, int value);
  Result (*launch)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra);
  Result (*launch_with)(const LaunchConfig*, void* function, void** arguments, void** extra);
  Result (*allocate)(void** pointer, size_t bytes);
  Result (*release)(void* pointer);
  Result (*upload)(void* target, const void* source, size_t bytes, void* stream);
  Result (*download)(void* target, const void* source, size_t bytes, void* stream);
  Result (*stream_create)(void** stream, unsigned flags);
  Result (*stream_synchronize)(void* stream);
  Result (*stream_destroy)(void* stream);
  Result (*exchange_capture_mode)(int* mode);
  Result (*encode_tensor_map)(void* map, int element_type, unsigned rank, uint64_t address,
                              const uint64_t* extents, const uint64_t* strides, const unsigned* box,
                              const unsigned* steps, int interleave, int swizzle, int promotion,
                              int fill);

  bool has_graphs;
  Graphs graphs;
};

// Opens and starts the driver, once.
const Driver& driver();

// Whether loading a module failed for the image's sake, so that another may load.
bool is_rejected_image(Result result);

// Reports a device failure and returns false.
[[gnu::format(printf, 1, 2)]] bool fail(const char* format, ...);

// Whether a call succeeded. If not, reports "could not <action> <subject>" with a way out.
bool check(Result result, const char* action, const char* subject = "");

}  // namespace aot::cuda
