/* A stand-in for libcuda.so.1 with one device. It runs nothing, and prints what is queued. */
#include <stdio.h>
#include <stdlib.h>

/* A test sets these before the first call. */
int capability = 80, version = 13000, launch_result;

static _Thread_local void* current;

#define SUCCEEDS(name) \
  int name(void) { return 0; }
#define GIVES(name, type, value) \
  int name(type* result) {       \
    *result = value;             \
    return 0;                    \
  }

SUCCEEDS(cuInit)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemcpyHtoDAsync_v2)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuTensorMapEncodeTiled)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
GIVES(cuDriverGetVersion, int, version)
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDeviceGet, int, 0)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuCtxGetCurrent, void*, current)
GIVES(cuCtxPopCurrent_v2, void*, current = NULL)
GIVES(cuDevicePrimaryCtxRetain, void*, &capability)
GIVES(cuModuleLoadData, void*, &capability)
GIVES(cuModuleGetFunction, void*, &capability)
GIVES(cuMemAlloc_v2, void*, &capability)
GIVES(cuStreamCreate, void*, &capability)

int cuGetErrorName(int error, const char** name) { return *name = "CUDA_ERROR", 0; }
int cuGetErrorString(int error, const char** text) { return *text = "as the test asked", 0; }
int cuCtxGetId(void* context, unsigned long long* id) { return *id = 1, 0; }
int cuCtxPushCurrent_v2(void* context) { return current = context, 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? capability / 10 : capability % 10;
  return 0;
}

static void say(const char* event, void* stream) {
  printf("%s %ld\n", event, (long)stream);
  fflush(stdout);
}

int cuStreamSynchronize(void* stream) { return say("wait", stream), 0; }

int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra) {
  if (!current) abort();
  if (!launch_result) say("launch", stream);
  return launch_result;
}
