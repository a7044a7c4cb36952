// What a unit includes when it calls the author's own C++.
#pragma once

#include <aot/extern.h>

#include <exception>

#include "runtime/error.h"
#include "runtime/frame.h"

namespace aot {
namespace {

template <int Rank>
struct Contiguous {
  int64_t shape[Rank + 1];
  int64_t strides[Rank + 1] = {};
  DLTensor tensor = {};

  DLTensor* describe(void* data, DLDataType dtype) {
    for (int64_t dim = Rank - 1, step = 1; dim >= 0; step *= shape[dim--]) strides[dim] = step;
    tensor = {data, {kDLCPU, 0}, Rank, dtype, shape, strides, 0};
    return &tensor;
  }
};

// Turns a failure of any kind into the thread's last error.
template <class Call>
uint32_t call_extern(const char* name, Call call) {
  const aot_call context = {sizeof(aot_call), nullptr, nullptr, 0, nullptr};
  clear_error();
  try {
    const int status = call(&context);
    return status ? report("the extern %s failed with status %d. %s", name, status, last_error())
                  : 0;
  } catch (const std::exception& error) {
    return report("the extern %s threw an exception: %s", name, error.what());
  } catch (...) {
    return report("the extern %s threw an exception", name);
  }
}

}  // namespace
}  // namespace aot
