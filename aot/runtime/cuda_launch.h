// What generated GPU code and the runtime share: the embedded images, and how to launch one.
#pragma once

#include "runtime/frame.h"

namespace aot::cuda {

// The images of several kernels, as one raw LZMA stream.
struct Archive {
  const char* packed;
  size_t packed_bytes;
  size_t bytes;
};

struct Image {
  const Archive* archive;  // null if the kernel was not built for this target
  size_t offset;
  unsigned shared_bytes;
  bool may_start_early;  // before the kernel ahead of it has ended
};

// A tensor descriptor among a kernel's parameters. Its arguments are the array's address, and then
// its extents and its strides in elements. The launch puts a tensor map in the address's place.
struct TensorMap {
  int position, rank;
  int element_type, element_bytes, swizzle, fill;  // as the driver numbers them
  unsigned box[5];                                 // the last dimension first
};

struct Kernel {
  const char* name;
  int position;  // in the catalog
  unsigned threads;
  bool is_specific;     // its cubin runs on its target's very capability, and no later one
  bool is_generated;    // not by the author
  bool is_cooperative;  // all its blocks must run at once
  const TensorMap* maps;
  int map_count;
  const Image*
      images;  // one for each of the catalog's targets; the PTX stands in for a missing one
};

struct Target {
  const char* name;
  int capability;  // 86 for 8.6
  bool is_ptx;
  int driver_version;  // the oldest that loads it, as cuDriverGetVersion counts
  int driver_release;  // the same, as nvidia-smi does
};

// Everything that the package holds for the GPU.
struct Catalog {
  const Target* targets;  // the newest first, and the PTX last
  int target_count;
  const Kernel* const* kernels;
  int kernel_count;
  const Kernel* flat_copy;
  const Kernel* tiled_copy;
};

extern const Catalog kCatalog;

inline constexpr int kMaxArguments = 480, kMaxTensorMaps = 24;

struct Grid {
  int64_t x, y, z;
};

// Whether a launch shares no written memory with those before it in its wave, or with one after it.
struct Wave {
  bool follows, leads;
};

// Queues a kernel in the current `Context`. An argument narrower than 8 bytes is in the low ones.
bool launch(const Kernel& kernel, Grid grid, uint64_t* arguments, int count, void* stream,
            Wave wave = {});

// Whether the current `Context` runs the cubin of a kernel that was built for one target. To be
// sure, this loads it.
bool runs_cubin_of(const Kernel& kernel);

// Waits for the stream.
bool download(void* target, const char* source, size_t bytes, void* stream);

// The value of a CUdevice_attribute. For 0, the capability of the target whose cubins of the
// author's kernels the device runs. It is 1 where there is no such target, or no such device.
int property(int device, int attribute);

// Reports that no kernel takes the call's sizes, and returns false.
bool fail_as_too_large();
// The same, where a tensor descriptor cannot start at an array's address.
bool fail_as_misaligned();
// The same, where the kernel has no image that the driver takes.
bool fail_as_unloadable(const Kernel& kernel);

inline uint64_t word(int64_t value) { return static_cast<uint64_t>(value); }
inline uint64_t word(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
inline uint64_t word(double value) { return __builtin_bit_cast(uint64_t, value); }
inline uint64_t word(float value) { return __builtin_bit_cast(uint32_t, value); }

// For 0 <= n < 2^(bits - 1), n / divisor is the high half of 2n * multiplier, shifted right.
inline uint64_t division_shift(int64_t divisor) {
  return divisor > 1 ? 64 - __builtin_clzll(divisor - 1) : 0;
}

template <typename Double>
uint64_t division_multiplier(int64_t divisor) {
  if (divisor < 1) return 0;
  const Double scale = Double{1} << (4 * sizeof(Double) - 1 + division_shift(divisor));
  return static_cast<uint64_t>((scale + divisor - 1) / divisor);
}

}  // namespace aot::cuda
