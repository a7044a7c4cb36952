#pragma once

#include <stdint.h>

namespace aot {

// While it lives, this thread rounds to nearest, keeps subnormals and traps nothing. Afterwards
// the thread has its own modes and exception flags back.
class DefaultFloatingPoint {
 public:
  DefaultFloatingPoint(const DefaultFloatingPoint&) = delete;
  DefaultFloatingPoint& operator=(const DefaultFloatingPoint&) = delete;

#if defined(__x86_64__)
  DefaultFloatingPoint() : saved_(read()) {
    constexpr uint32_t kFlags = 0x3f, kDefault = 0x1f80;
    if ((saved_ & ~kFlags) != kDefault) write(kDefault);
  }
  ~DefaultFloatingPoint() {
    if (read() != saved_) write(saved_);
  }

 private:
  static uint32_t read() {
    uint32_t state;
    asm volatile("stmxcsr %0" : "=m"(state)::"memory");
    return state;
  }
  static void write(uint32_t state) { asm volatile("ldmxcsr %0" ::"m"(state) : "memory"); }

  uint32_t saved_;
#elif defined(__aarch64__)
  DefaultFloatingPoint() {
    asm volatile("mrs %0, fpcr; mrs %1, fpsr" : "=r"(modes_), "=r"(flags_)::"memory");
    if (modes_) asm volatile("msr fpcr, xzr" ::: "memory");
  }
  ~DefaultFloatingPoint() {
    if (modes_) asm volatile("msr fpcr, %0" ::"r"(modes_) : "memory");
    asm volatile("msr fpsr, %0" ::"r"(flags_) : "memory");
  }

 private:
  uint64_t modes_, flags_;
#else
#error "aotwheel builds for x86-64 and AArch64"
#endif
};

}  // namespace aot
