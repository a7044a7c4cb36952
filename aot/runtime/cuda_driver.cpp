#include "runtime/cuda_driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

#include "runtime/cuda.h"

namespace aot::cuda {
namespace {

constexpr int kOldestVersion = 12000;
constexpr Result kOutOfMemory = 2;

Driver the_driver;

const char* way_out(Result result) {
  if (is_rejected_image(result)) {
    return "Update the NVIDIA driver, or rebuild with this GPU's architecture in `cuda`.";
  }
  switch (result) {
    case kOutOfMemory:
      return "Free some GPU memory.";
    case 3:  // not initialized
      return "CUDA does not survive fork(): start worker processes with 'spawn'.";
    case 100:  // no device
    case 101:  // invalid device
      return "Check nvidia-smi and CUDA_VISIBLE_DEVICES.";
    case 400:  // invalid handle
      return "The stream must belong to the arrays' device and context.";
    case 700:  // illegal address
    case 710:  // device assert
    case 716:  // misaligned address
    case 719:  // launch failed
      return "An earlier kernel failed, and CUDA cannot go on: restart the process, with "
             "CUDA_LAUNCH_BLOCKING=1 to find that kernel.";
    case 720:  // cooperative launch too large
      return "A cooperative grid must fit on the GPU all at once: launch fewer blocks.";
    default:
      return "Check the GPU with nvidia-smi, or pass CPU arrays.";
  }
}

void describe(Result result, const char* action, const char* subject, char* text, size_t size) {
  const char *name = "an unknown error", *meaning = "no description";
  if (the_driver.get_error_name(result, &name) != kSuccess) name = "an unknown error";
  if (the_driver.get_error_string(result, &meaning) != kSuccess) meaning = "no description";
  snprintf(text, size, "could not %s%s%s: %s (%s). %s", action, *subject ? " " : "", subject, name,
           meaning, way_out(result));
}

bool find_functions(void* library, Driver& d) {
  bool all = true;
  auto find = [&](auto& function, const char* name) {
    void* address = dlsym(library, name);
    __builtin_memcpy(&function, &address, sizeof address);
    all = all && address;
  };
  find(d.graphs.is_capturing, "cuStreamIsCapturing");
  find(d.graphs.begin_capture, "cuStreamBeginCapture_v2");
  find(d.graphs.capture_info, "cuStreamGetCaptureInfo_v2");
  find(d.graphs.end_capture, "cuStreamEndCapture");
  find(d.graphs.instantiate, "cuGraphInstantiateWithFlags");
  find(d.graphs.update_node, "cuGraphExecKernelNodeSetParams");
  find(d.graphs.launch, "cuGraphLaunch");
  find(d.graphs.destroy_executable, "cuGraphExecDestroy");
  find(d.graphs.destroy, "cuGraphDestroy");
  // They only save time, so a driver may lack them.
  d.has_graphs = all;
  all = true;
  find(d.init, "cuInit");
  find(d.get_version, "cuDriverGetVersion");
  find(d.get_error_name, "cuGetErrorName");
  find(d.get_error_string, "cuGetErrorString");
  find(d.device_count, "cuDeviceGetCount");
  find(d.device_get, "cuDeviceGet");
  find(d.device_attribute, "cuDeviceGetAttribute");
  find(d.primary_retain, "cuDevicePrimaryCtxRetain");
  find(d.primary_release, "cuDevicePrimaryCtxRelease_v2");
  find(d.context_current, "cuCtxGetCurrent");
  find(d.context_device, "cuCtxGetDevice");
  find(d.context_id, "cuCtxGetId");
  find(d.context_push, "cuCtxPushCurrent_v2");
  find(d.context_pop, "cuCtxPopCurrent_v2");
  find(d.module_load, "cuModuleLoadData");
  find(d.module_function, "cuModuleGetFunction");
  find(d.function_set_attribute, "cuFuncSetAttribute");
  find(d.launch, "cuLaunchKernel");
  find(d.launch_with, "cuLaunchKernelEx");
  find(d.allocate, "cuMemAlloc_v2");
  find(d.release, "cuMemFree_v2");
  find(d.upload, "cuMemcpyHtoDAsync_v2");
  find(d.stream_create, "cuStreamCreate");
  find(d.stream_synchronize, "cuStreamSynchronize");
  find(d.stream_destroy, "cuStreamDestroy_v2");
  find(d.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  find(d.encode_tensor_map, "cuTensorMapEncodeTiled");
  const bool has_essentials = all;
  find(d.download, "cuMemcpyDtoHAsync_v2");  // which few calls need
  return has_essentials;
}

void open_driver() {
  Driver& d = the_driver;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    snprintf(d.problem, sizeof d.problem,
             "no NVIDIA driver was found (%s). Install driver 525 or later, or pass CPU arrays.",
             dlerror());
    return;
  }
  const bool complete = find_functions(library, d);
  if (d.get_version) d.get_version(&d.version);
  if (!complete || d.version < kOldestVersion) {
    snprintf(d.problem, sizeof d.problem,
             "the NVIDIA driver is too old (CUDA %d.%d). Install driver 525 or later, or pass CPU "
             "arrays.",
             d.version / 1000, d.version % 1000 / 10);
  } else if (const Result result = d.init(0); result != kSuccess) {
    describe(result, "start the NVIDIA driver", "", d.problem, sizeof d.problem);
  }
}

}  // namespace

const Driver& driver() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_driver);
  return the_driver;
}

bool is_rejected_image(Result result) {
  switch (result) {
    case 200:  // invalid image
    case 209:  // no binary for this GPU
    case 218:  // invalid PTX
    case 221:  // no PTX compiler
    case 222:  // unsupported PTX version
    case 300:  // invalid source
    case 303:  // the module's initialization failed
    case 801:  // not supported
      return true;
    default:
      return false;
  }
}

bool fail(const char* format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  report_failure(Failure::kDevice, message);
  return false;
}

bool check(Result result, const char* action, const char* subject) {
  if (result == kSuccess) return true;
  char message[512];
  describe(result, action, subject, message, sizeof message);
  report_failure(result == kOutOfMemory ? Failure::kOutOfMemory : Failure::kDevice, message);
  return false;
}

}  // namespace aot::cuda
