#pragma once

#include "runtime/call.h"

namespace aot {

inline constexpr int kMaxThreads = 256;

// Keeps a call on its own thread, whatever the settings.
inline constexpr Team kNoThreads = {-1, nullptr, nullptr};

// The team that `parallel_for` uses on this thread. Returns the one before.
Team use_team(Team);

// While this lasts, the thread may make other calls in the middle of one.
class OutsideCall {
 public:
  OutsideCall();
  ~OutsideCall();

 private:
  const Team team_;
  void* const region_;
};

// Starts the threads once for all the kernels of a call, and has them wait between two. No task
// of such a kernel may call `parallel_for`.
uint32_t run_in_region(uint32_t (*run)(const Frame&), const Frame&);

// Runs `body(data, 0)` here, and offers `body(data, n)`, for n in [1, threads), to the pool's
// workers. An offer that is still open when ours returns is withdrawn, so each body must be able
// to do all the work. Returns when no body is running.
void run_on_pool(void (*body)(void* data, int thread), void* data, int threads);

// In the child of a fork, which has none of the workers.
void forget_pool();

}  // namespace aot
