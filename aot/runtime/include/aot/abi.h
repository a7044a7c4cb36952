/* The types that every aotwheel library shares. C11 and C++17. */
#ifndef AOT_ABI_H_
#define AOT_ABI_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define AOT_ABI_VERSION 1

/* DLPack's tensor. If you use dlpack.h too, include it first. */
#ifndef DLPACK_DLPACK_H_
enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3, kDLCUDAManaged = 13 };
enum {
  kDLInt = 0,
  kDLUInt = 1,
  kDLFloat = 2,
  kDLBfloat = 4,
  kDLComplex = 5,
  kDLBool = 6,
  kDLFloat8_e4m3fn = 10,
  kDLFloat8_e5m2 = 12
};

typedef struct {
  int32_t device_type;
  int32_t device_id;
} DLDevice;

typedef struct {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} DLDataType;

typedef struct {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t* shape;
  int64_t* strides; /* in elements; NULL for row-major */
  uint64_t byte_offset;
} DLTensor;
#endif

/* The most dimensions that an array may have. */
enum { AOT_MAX_RANK = 16 };

/* A set of weights, from a library's _load_weights or _load_arrays. */
typedef struct aot_weights aot_weights;

typedef struct {
  size_t size;     /* sizeof(aot_call) */
  void* stream;    /* a CUstream; unused on the CPU */
  void* workspace; /* on the arrays' device; on the CPU, NULL lets the library allocate it */
  size_t workspace_bytes;
#ifndef AOT_CALL_WITHOUT_WEIGHTS
#define AOT_CALL_HAS_WEIGHTS 1
  aot_weights* weights; /* NULL for the library's own; read only by one that can load others */
#endif
} aot_call;

/* What a function returns. After the first two errors nothing has been written. */
typedef enum {
  AOT_OK = 0,
  AOT_TYPE_ERROR = 1,
  AOT_VALUE_ERROR = 2,
  AOT_INDEX_ERROR = 3,
  AOT_ZERO_DIVISION_ERROR = 4,
  AOT_MEMORY_ERROR = 5,
  AOT_RUNTIME_ERROR = 6
} aot_status;

#endif
