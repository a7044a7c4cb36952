/* Calls the test package as a C user would, and prints what it gets. Also compiles as C++. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

static DLTensor floats(float* data, int32_t rank, int64_t* shape, int64_t* strides) {
  DLTensor tensor = {data, {kDLCPU, 0}, rank, {kDLFloat, 32, 1}, shape, strides, 0};
  return tensor;
}

static void show(int status, const float* values, int count) {
  printf("%d:", status);
  if (status) printf(" %s", calls_last_error());
  for (int at = 0; !status && at < count; ++at) printf(" %g", values[at]);
  printf("\n");
}

int main(void) {
  float data[] = {0, 1, 2, 3, 4, 5};
  int64_t shape[] = {2, 3}, by_columns[] = {1, 2}, out_shape[AOT_MAX_RANK];
  DLTensor x = floats(data, 2, shape, NULL), y = floats(data, 2, shape, by_columns), out;
  if (calls_abi_version() != AOT_ABI_VERSION) return 1;

  aot_call call = {sizeof call, NULL, NULL, 0};
  memset(&out, 0, sizeof out);
  out.shape = out_shape;
  if (calls_add_plan(&x, &y, 10, &out, &call.workspace_bytes) || !call.workspace_bytes) return 2;
  float* result = (float*)malloc(out.shape[0] * out.shape[1] * out.dtype.bits / 8);
  out.data = result;
  call.workspace = malloc(call.workspace_bytes);
  show(calls_add(&x, &y, 10, &out, &call), result, 6);
  show(calls_add(&x, &y, 100, &out, NULL), result, 6);
  call.workspace_bytes = 1;
  show(calls_add(&x, &y, 10, &out, &call), result, 6);
  show(calls_add(&x, NULL, 10, &out, NULL), result, 6);

  double shift = 0.5;
  show(calls_masked(&x, &x, NULL, &shift, true, &out, NULL), result, 6);
  out.ndim = 1;
  show(calls_activate(&x, calls_activate_kind_NEG, calls_activate_dims_1, &out, NULL), result, 2);
  free(call.workspace);
  free(result);
  return 0;
}
