/* For the C++ behind an entry of [tool.aot.externs]:
 *
 *   extern "C" int median3(const DLTensor* x, DLTensor* out, const aot_call* call);
 *
 * It takes the custom op's arguments, then its outputs, then the call. Arrays are contiguous and
 * aligned to their elements; scalars are double, int64_t and bool. It returns 0 on success.
 */
#ifndef AOT_EXTERN_H_
#define AOT_EXTERN_H_

#include <aot/abi.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Says why the extern failed: `return aot_fail("the window is too wide");`. */
int aot_fail(const char* message);

static inline int64_t aot_element_count(const DLTensor* tensor) {
  int64_t count = 1;
  for (int32_t dim = 0; dim < tensor->ndim; ++dim) count *= tensor->shape[dim];
  return count;
}

#ifdef __cplusplus
}
#endif

#endif
