/* A stand-in for libcuda.so.1 with two devices, which prints what is loaded and launched. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int capabilities[2], multiprocessors[2] = {108, 132}, version = 13000, shows_grids;
/* What loading a cubin returns. */
int cubin_result;

/* A context is its device's number plus one, or plus eleven if it is not the primary one. */
static _Thread_local intptr_t stack[4];
static _Thread_local int depth;

intptr_t current_context(void) { return stack[depth]; }

#define SUCCEEDS(name) \
  int name(void) { return 0; }

SUCCEEDS(cuInit)
SUCCEEDS(cuGetErrorName)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuStreamCreate)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)

int cuDriverGetVersion(int* result) { return *result = version, 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal < 2 ? 0 : 101; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = device + 1, 0; }
int cuCtxGetCurrent(intptr_t* context) { return *context = current_context(), 0; }
int cuCtxGetDevice(int* device) { return *device = (current_context() - 1) % 10, 0; }
int cuCtxGetId(intptr_t context, unsigned long long* id) { return *id = context, 0; }
int cuCtxPushCurrent_v2(intptr_t context) { return stack[++depth] = context, 0; }
int cuCtxPopCurrent_v2(intptr_t* context) { return *context = stack[depth--], 0; }
int cuMemAlloc_v2(void** pointer, size_t bytes) { return *pointer = malloc(bytes), 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == 16) return *value = multiprocessors[device], 0;
  *value = attribute == 75 ? capabilities[device] / 10 : capabilities[device] % 10;
  return 0;
}

int cuMemcpyHtoDAsync_v2(void* target, const void* source, size_t bytes, void* stream) {
  printf("upload %zu\n", bytes);
  return fflush(stdout);
}

/* A cubin's ELF flags hold its architecture, in one byte or another by ABI version. */
int cuModuleLoadData(intptr_t* module, const unsigned char* image) {
  if (!memcmp(image, "\177ELF", 4)) {
    printf("%s sm_%d\n", cubin_result ? "reject" : "load", image[image[8] < 8 ? 48 : 49]);
    if (cubin_result) return fflush(stdout), cubin_result;
  } else {
    printf("load %s\n", strstr((const char*)image, ".target sm_80") ? "ptx" : "nonsense");
  }
  *module = current_context();
  return fflush(stdout);
}

int cuTensorMapEncodeTiled(void* map, int type, unsigned rank, uintptr_t address,
                           const uint64_t* extents, const uint64_t* strides, const unsigned* box) {
  printf("map");
  for (unsigned dim = 0; dim < rank; ++dim) {
    printf(" %u of %u by %u", box[dim], (unsigned)extents[dim],
           dim ? (unsigned)strides[dim - 1] : 0);
  }
  printf((uintptr_t)map % 64 || address % 16 ? " misaligned\n" : "\n");
  return fflush(stdout);
}

int cuModuleGetFunction(intptr_t* function, intptr_t module) { return *function = module, 0; }

int cuLaunchKernel(intptr_t function, unsigned grid) {
  if (shows_grids) printf("grid %u\n", grid);
  printf(function == current_context() ? "launch in %d\n" : "foreign to %d\n", (int)function);
  return fflush(stdout);
}

struct config {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  struct {
    int id, padding, value[16];
  }* attributes;
  unsigned count;
};

int cuLaunchKernelEx(const struct config* config, intptr_t function) {
  for (unsigned at = 0; at < config->count && shows_grids; ++at) {
    printf("attribute %d = %d\n", config->attributes[at].id, config->attributes[at].value[0]);
  }
  return cuLaunchKernel(function, config->grid[0]);
}
