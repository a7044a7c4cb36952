// How a long call is stopped. Its loops look at a flag, which the calling thread sets by asking
// the caller now and then.
#pragma once

#include "runtime/call.h"

namespace aot {

class Watch {
 public:
  explicit Watch(Interrupter interrupter) : interrupter_(interrupter) {}

  bool is_set() const { return __atomic_load_n(&is_set_, __ATOMIC_RELAXED); }
  // Only for the calling thread.
  void ask_if_due();

 private:
  const Interrupter interrupter_;
  int64_t next_question_ = 0;
  bool is_set_ = false;
};

// What `is_interrupted` goes by on this thread, for as long as this lasts. The watch may be null.
class Watching {
 public:
  Watching(Watch* watch, bool is_caller);
  ~Watching();

  static Watch* current();

 private:
  Watch* const outer_watch_;
  const bool was_caller_;
};

}  // namespace aot
