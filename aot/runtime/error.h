// The calling thread's last error.
#pragma once

#include <stdint.h>

#include "aot/abi.h"

namespace aot {

// Sets the error and returns its status.
[[gnu::cold, gnu::format(printf, 2, 3)]] aot_status fail(aot_status, const char* format, ...);

// For a `Code::run` or its tasks: sets the error and returns `kReported`.
// The runtime adds the op's name, and Python raises RuntimeError.
[[gnu::cold, gnu::format(printf, 1, 2)]] uint32_t report(const char* format, ...);

const char* last_error();
aot_status last_status();
void clear_error();

}  // namespace aot
