// Integers for generated formulas. After an overflow they stay kOverflow, which is negative.
#pragma once

#include "runtime/table.h"

namespace aot {

struct Exact {
  int64_t value;

  Exact(int64_t exact) : value(exact) {}
  bool overflowed() const { return value == kOverflow; }
};

inline Exact checked(Exact a, Exact b, bool overflowed, int64_t result) {
  return a.overflowed() || b.overflowed() || overflowed ? kOverflow : result;
}

inline Exact operator+(Exact a, Exact b) {
  int64_t sum;
  const bool overflowed = __builtin_add_overflow(a.value, b.value, &sum);
  return checked(a, b, overflowed, sum);
}

inline Exact operator*(Exact a, Exact b) {
  int64_t product;
  const bool overflowed = __builtin_mul_overflow(a.value, b.value, &product);
  return checked(a, b, overflowed, product);
}

inline Exact operator-(Exact a) { return a * -1; }
inline Exact operator-(Exact a, Exact b) { return a + -b; }
inline bool operator>=(Exact a, int64_t b) { return a.value >= b; }

inline Exact floor_divide(Exact a, Exact b) {
  return checked(a, b, false, floor_divide(a.value, b.value));
}

inline Exact minimum(Exact a, Exact b) { return minimum(a.value, b.value); }

}  // namespace aot
