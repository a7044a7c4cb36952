// How a thread waits for another: it spins briefly, and then sleeps on a futex.
#pragma once

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

namespace aot {

// In nanoseconds.
inline constexpr int64_t kSpinBeforeYielding = 20'000;
inline constexpr int64_t kSpinBetweenCalls = 250'000;
// Longer than most tasks take, since a thread that sleeps starts the next kernel late.
inline constexpr int64_t kSpinWithinCall = 3'000'000;

inline uint32_t get(const uint32_t& word) { return __atomic_load_n(&word, __ATOMIC_SEQ_CST); }

inline uint32_t set(uint32_t& word, uint32_t value) {
  return __atomic_exchange_n(&word, value, __ATOMIC_SEQ_CST);
}

inline bool change(uint32_t& word, uint32_t from, uint32_t to) {
  return __atomic_compare_exchange_n(&word, &from, to, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

inline void sleep_while(uint32_t& word, uint32_t value, uint32_t group = FUTEX_BITSET_MATCH_ANY) {
  syscall(SYS_futex, &word, FUTEX_WAIT_BITSET | FUTEX_PRIVATE_FLAG, value, nullptr, nullptr, group);
}

inline void wake(uint32_t& word, uint32_t groups = FUTEX_BITSET_MATCH_ANY) {
  syscall(SYS_futex, &word, FUTEX_WAKE_BITSET | FUTEX_PRIVATE_FLAG, INT_MAX, nullptr, nullptr,
          groups);
}

inline int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// Gives up after a while. It yields in case the thread that it waits for wants this processor.
template <class Condition>
bool spin_until(Condition holds, int64_t nanoseconds = kSpinWithinCall) {
  for (int64_t start = 0;;) {
    for (int spin = 0; spin < 32; ++spin) {
      if (holds()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#else
      asm volatile("yield");
#endif
    }
    const int64_t time = now();
    if (!start) start = time;
    if (time - start > nanoseconds) return false;
    if (time - start > kSpinBeforeYielding) sched_yield();
  }
}

}  // namespace aot
