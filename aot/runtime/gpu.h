// What the runtime needs of a GPU back end, beside each variant's `Code`.
#pragma once

#include "runtime/frame.h"

namespace aot {

// Moves every element between two arrays that do not overlap. Dimensions are merged where both
// sides allow it, none has size 0, and they are ordered by falling target stride.
struct Copy {
  char* target;
  const char* source;
  int unit;  // bytes moved at a time: 1, 2, 4 or 8; both pointers are aligned to it
  int rank;  // at least 1
  int64_t shape[kMaxFrameRank + 5];
  int64_t target_strides[kMaxFrameRank + 5];  // in units, of any sign
  int64_t source_strides[kMaxFrameRank + 5];
};

// Each `uint32_t` is 0, or what `report` returned. Each function, and each `Code::run`, sees to
// the driver and the context itself.
struct Gpu {
  uint32_t (*load)(int device);
  // The image that the device is running, such as "sm_90" or "ptx", or null before any is loaded.
  // Never opens the driver.
  const char* (*image_in_use)(int device);
  uint32_t (*copy)(const Copy&, int device, void* stream);
  // Only for frameworks, such as JAX, that cannot be told to wait for a stream.
  uint32_t (*synchronize)(int device, void* stream);
};

}  // namespace aot

// Defined by the CUDA back end, in a library that has GPU code.
extern const aot::Gpu aot_gpu;
