/* Each op has two functions, which return AOT_OK or an aot_status.

   _plan fills in each output's device, dtype and ndim, its shape and strides where those are not
   NULL, and the workspace that the call needs. It reads no array's data.

   The other runs the op, and is reentrant. On the CPU, call may be NULL. */
#ifndef AOT_LIBRARY_sample_H_
#define AOT_LIBRARY_sample_H_

#include "aot/abi.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Loads the GPU code now, and not at the first call. */
int sample_load(int cuda_device);

/* Why this thread's last failed call failed. */
const char* sample_last_error(void);

/* AOT_ABI_VERSION, as it was when the library was built. */
uint32_t sample_abi_version(void);

/* The most threads that a call uses; 0 restores the default. */
int sample_set_num_threads(int count);

/* The CPU tier in use, such as avx2; NULL if AOT_CPU names none. */
const char* sample_cpu_tier(void);

/* Each row times gain, plus shift.

   x: T[..., D]
   gain: T[D]
   shift: float, or None
   Returns (float32 or float64)[..., D].
   T is float32 or float64.
   Needs D <= 65536.
   Has gradients for x. */
int sample_scale_plan(const DLTensor* x, const DLTensor* gain, const double* shift, DLTensor* out, size_t* workspace_bytes);
int sample_scale(const DLTensor* x, const DLTensor* gain, const double* shift, DLTensor* out, const aot_call* call);

/* The gradients of scale, for x.

   x: T[..., D]
   gain: T[D]
   shift: float, or None
   cotangent0: (float32 or float64)[..., D]
   Returns (float32 or float64)[..., D].
   T is float32 or float64.
   Needs D <= 65536. */
int sample_scale_backward_plan(const DLTensor* x, const DLTensor* gain, const double* shift, const DLTensor* cotangent0, DLTensor* grad_x, size_t* workspace_bytes);
int sample_scale_backward(const DLTensor* x, const DLTensor* gain, const double* shift, const DLTensor* cotangent0, DLTensor* grad_x, const aot_call* call);

/* part: 'even', 'odd' */
typedef enum { sample_accumulate_part_EVEN, sample_accumulate_part_ODD } sample_accumulate_part_t;

/* total: int32[B, 2*K], written
   step: int32[B|1, 2*K]
   times: int, the size W
   negate: bool
   part: 'even' or 'odd'
   Returns nothing. */
int sample_accumulate_plan(DLTensor* total, const DLTensor* step, int64_t times, bool negate, sample_accumulate_part_t part, size_t* workspace_bytes);
int sample_accumulate(DLTensor* total, const DLTensor* step, int64_t times, bool negate, sample_accumulate_part_t part, const aot_call* call);

#ifdef __cplusplus
}
#endif

#endif
