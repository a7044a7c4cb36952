#pragma once

#include <stddef.h>

namespace aot {

// A CPU call's workspace, where the caller gives none.
class Arena {
 public:
  struct Header;

  explicit Arena(size_t bytes);
  ~Arena();
  Arena(const Arena&) = delete;

  // Null if there is none.
  void* memory() const { return memory_; }

 private:
  Header* header_ = nullptr;  // null for a small one
  void* memory_ = nullptr;
};

}  // namespace aot
