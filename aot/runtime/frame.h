// What the runtime hands to generated code. Every kernel includes this, so it stays small.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace aot {

// The most dimensions of an array in a frame, where a `...` is three.
inline constexpr int kMaxFrameRank = 12;
inline constexpr size_t kWorkspaceAlignment = 256;

// Aligned to its element, and contiguous in as many trailing dimensions as the plan asks.
// A dimension of size 1 has the stride that continues the one after it.
struct Array {
  void* data;
  int64_t strides[kMaxFrameRank];  // in elements
};

// Why a kernel has stopped.
enum Fault : uint32_t {
  kOutOfMemory = 1,
  kInterrupted = 2,
  kReported = 1u << 31,  // the thread's last error is already set
};

// A kernel returns one of these at the first check that fails. Each sets the error, and returns
// `kReported`. `about` names the arguments that are to blame, and may be empty.
[[gnu::cold]] uint32_t refuse_index(const char* about, int64_t index, int64_t extent, bool wrapped);
[[gnu::cold]] uint32_t refuse_divisor(const char* about);
[[gnu::cold]] uint32_t refuse_value(const char* about);
[[gnu::cold]] uint32_t refuse_value(const char* argument, double value);

// One checked call. The first three follow the order of the program's Interface.
struct Frame {
  const int64_t* integers;
  const double* reals;
  const Array* arrays;
  char* workspace;
  void* stream;
  int device;
  void* const* constants;  // contiguous, in the order in which the code asked for them
  const int64_t* slot_starts = nullptr;  // of its temporaries, which the code works out itself
  const bool* swapped = nullptr;  // for each loop, whether its pairs of buffers have changed places
};

// One variant of an op, for one CPU tier or for CUDA. Any size may be 0.
struct Code {
  // May read the integers, the strides and the device, but no data pointer.
  size_t (*workspace_bytes)(const Frame&);
  // Returns 0, or Fault bits.
  uint32_t (*run)(const Frame&);
};

// One argument of a kernel. It takes them by position, so that equal kernels share their code.
union Word {
  Word(void* value) : pointer(value) {}
  Word(int64_t value) : integer(value) {}
  Word(double value) : real(value) {}

  void* pointer;
  int64_t integer;
  double real;
};

// Runs tasks [begin, end) and returns their Fault bits.
using Tasks = uint32_t (*)(const Word* arguments, int64_t begin, int64_t end);

// Runs tasks [0, count) on as many threads as `work` repays, which is an estimate of the
// nanoseconds that one thread would need. A kernel uses under 128 KiB of stack.
uint32_t parallel_for(Tasks tasks, const Word* arguments, int64_t count, int64_t work);

// Whether the caller wants the call to end, as after Ctrl-C. It takes a few nanoseconds.
bool is_interrupted();

// The same for a loop over kernels, which skips more and more looks while its steps are quick.
class Pace {
 public:
  bool is_interrupted() { return --skips_left_ < 0 && look(); }

 private:
  bool look();

  int skips_ = 0, skips_left_ = 0;
  int64_t last_look_ = 0;
};

// The most threads that `parallel_for` would use here. No result may depend on it.
int64_t threads_for_call();

template <class... Values>
static inline uint32_t launch(Tasks tasks, int64_t count, int64_t work, Values... values) {
  const Word arguments[] = {values..., int64_t{0}};
  if (count == 1) return tasks(arguments, 0, 1);
  return parallel_for(tasks, arguments, count, work);
}

// Page-aligned memory, until this thread asks again. Null if there is none.
char* thread_memory(int64_t bytes);

// Rounds down, and gives 0 for a divisor of 0, which only an empty loop can have.
static inline int64_t floor_divide(int64_t dividend, int64_t divisor) {
  return divisor > 0 ? dividend / divisor - (dividend % divisor < 0) : 0;
}

static inline int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t maximum(int64_t a, int64_t b) { return a < b ? b : a; }

}  // namespace aot
