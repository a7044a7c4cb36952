#include "runtime/threads/interrupts.h"

#include <time.h>

#include "runtime/threads/threads.h"

namespace aot {
namespace {

// Asking Python takes its lock, for which a busy interpreter makes one wait 5 ms.
constexpr int64_t kNanosecondsBetweenQuestions = 100'000'000;

thread_local Watch* watch;
thread_local bool is_caller;

int64_t coarse_time() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace

void Watch::ask_if_due() {
  const int64_t time = coarse_time();
  if (time < next_question_ || is_set()) return;
  if (next_question_) {
    // A signal's handler may make calls of its own.
    const OutsideCall outside;
    if (interrupter_.ask(interrupter_.data)) __atomic_store_n(&is_set_, true, __ATOMIC_RELAXED);
  }
  next_question_ = time + kNanosecondsBetweenQuestions;
}

Watching::Watching(Watch* new_watch, bool is_new_caller)
    : outer_watch_(watch), was_caller_(is_caller) {
  watch = new_watch;
  is_caller = is_new_caller;
}

Watching::~Watching() {
  watch = outer_watch_;
  is_caller = was_caller_;
}

Watch* Watching::current() { return watch; }

bool Pace::look() {
  constexpr int kMostSkips = 63;
  const int64_t time = coarse_time();
  skips_left_ = skips_ = time == last_look_ ? minimum(2 * skips_ + 1, kMostSkips) : skips_ / 4;
  last_look_ = time;
  return aot::is_interrupted();
}

bool is_interrupted() {
  if (!watch) return false;
  if (is_caller) watch->ask_if_due();
  return watch->is_set();
}

}  // namespace aot
