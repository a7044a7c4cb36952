// What the rest of the runtime needs from the GPU. The driver is opened at the first use.
//
// A function that returns false, or null, has reported why through `report_failure`.
#pragma once

#include "runtime/cuda_launch.h"

namespace aot::cuda {

enum class Failure { kDevice, kOutOfMemory };

// Sets the thread's last error. The rest of the runtime defines it.
void report_failure(Failure failure, const char* message);

// Makes a context of the device current: the thread's own if it has one there, else the primary
// one. It puts back what it found. Whatever loads, allocates or launches needs one.
class Context {
 public:
  explicit Context(int device);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  bool ok() const { return ok_; }

 private:
  int device_ = 0;
  bool ok_ = false;
  bool pushed_ = false;
};

// Of the current context. Unlike its address, this is never reused.
uint64_t context_id();

// Memory for constants. These work while a graph is being captured, and are done when they return.
char* allocate_memory(size_t bytes);
void release_memory(char* memory);
bool upload(char* target, const char* source, size_t bytes);

// Queues a copy between two layouts of one shape. Strides are in bytes and of any sign, and
// neither pointer need be aligned. The rank is at most kMaxCopyRank.
inline constexpr int kMaxCopyRank = 16;
bool copy(void* target, const int64_t* target_strides, const void* source,
          const int64_t* source_strides, const int64_t* shape, int rank, int itemsize,
          void* stream);

// Runs code of many launches, which go to the stream as one graph once the same kernels recur.
uint32_t run_as_graph(uint32_t (*run)(const Frame&), const Frame&);

// Waits for all that is queued on the stream.
bool synchronize(void* stream);

// Loads every kernel of the package now.
bool load_all();

// These two make no context and report nothing: with no driver there are no devices.
int device_count();
// The code that a device would run, such as "sm_90" or "ptx"; null if there is none.
const char* target_name(int device);

}  // namespace aot::cuda
