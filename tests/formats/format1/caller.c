/* Compiled against the headers beside it, and run against today's library. */
#include <stdio.h>

#include "include/sample.h"

static DLTensor array(void* data, uint8_t code, int32_t ndim, int64_t* shape) {
  return (DLTensor){data, {kDLCPU, 0}, ndim, {code, 32, 1}, shape, NULL, 0};
}

int main(void) {
  int64_t shape[] = {1, 2}, planned[AOT_MAX_RANK];
  float x[] = {1, 2}, gain[] = {3, 4}, y[2];
  DLTensor in = array(x, kDLFloat, 2, shape), by = array(gain, kDLFloat, 1, shape + 1);
  DLTensor out = {.shape = planned};
  const double shift = 0.5;
  char workspace[4096];
  aot_call call = {sizeof call, NULL, workspace, 0};
  printf("%u %s %d\n", sample_abi_version(), sample_cpu_tier(), sample_set_num_threads(1));

  if (sample_scale_plan(&in, &by, &shift, &out, &call.workspace_bytes)) return 1;
  out.data = y;
  if (call.workspace_bytes > sizeof workspace) return 1;
  if (sample_scale(&in, &by, &shift, &out, &call)) return 1;
  printf("%g %g\n", y[0], y[1]);
  if (sample_scale_backward(&in, &by, NULL, &in, &out, NULL)) return 1;
  printf("%g %g\n", y[0], y[1]);

  int32_t total[] = {10, 20}, step[] = {1, 2};
  DLTensor sum = array(total, kDLInt, 2, shape), each = array(step, kDLInt, 2, shape);
  if (sample_accumulate(&sum, &each, 3, true, sample_accumulate_part_ODD, NULL)) return 1;
  printf("%d %d\n", total[0], total[1]);

  printf("%d ", sample_scale(&sum, &by, NULL, &out, NULL) == AOT_TYPE_ERROR);
  printf("%d ", sample_scale(&in, &in, NULL, &out, NULL) == AOT_VALUE_ERROR);
  printf("%d ", sample_load(0) == AOT_RUNTIME_ERROR);
  printf("%d\n", *sample_last_error() != 0);
}
