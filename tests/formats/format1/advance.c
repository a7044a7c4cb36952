#include <aot/extern.h>

int advance(const DLTensor* x, double by, int64_t times, bool back, DLTensor* out,
            const aot_call* call) {
  if (call->size < sizeof(aot_call)) return aot_fail("the call is too short");
  for (int64_t at = 0; at < aot_element_count(x); ++at) {
    ((double*)out->data)[at] = ((const double*)x->data)[at] + (back ? -by : by) * times;
  }
  return 0;
}
