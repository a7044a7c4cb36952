#pragma once

#include <stdint.h>

namespace aot {

// Part of an error message. What does not fit is cut off.
class Text {
 public:
  static constexpr int kCapacity = 1024;

  Text() { text_[0] = '\0'; }

  [[gnu::cold, gnu::format(printf, 2, 3)]] Text& add(const char* format, ...);
  [[gnu::cold]] Text& add_shape(const int64_t* shape, int rank);

  const char* get() const { return text_; }
  bool empty() const { return !text_[0]; }

 private:
  char text_[kCapacity];
};

}  // namespace aot
