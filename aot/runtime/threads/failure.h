// Brings a loop's faults, and their message, from its threads to the caller.
#pragma once

#include <sched.h>
#include <string.h>

#include "runtime/error.h"
#include "runtime/frame.h"
#include "runtime/library/text.h"

namespace aot {

class Failure {
 public:
  // On the thread whose tasks, from `begin` on, have failed. The message that is kept is that of
  // the earliest tasks, which one thread alone would have met first.
  [[gnu::cold, gnu::noinline]] void add(uint32_t faults, int64_t begin) {
    while (__atomic_test_and_set(&is_locked_, __ATOMIC_ACQUIRE)) sched_yield();
    if (faults & kReported && (!(faults_ & kReported) || begin < begin_)) {
      begin_ = begin;
      status_ = last_status();
      strcpy(message_, last_error());
    }
    faults_ |= faults;
    __atomic_clear(&is_locked_, __ATOMIC_RELEASE);
  }

  // On the caller's thread, once all tasks have finished.
  uint32_t take() {
    const uint32_t faults = faults_;
    if (faults) faults_ = 0;
    if (faults & kReported) fail(status_, "%s", message_);
    return faults;
  }

 private:
  uint32_t faults_ = 0;
  bool is_locked_ = false;
  int64_t begin_;
  aot_status status_;
  char message_[Text::kCapacity];
};

}  // namespace aot
