// The Gpu table over the CUDA runtime. The tables of a package with GPU code include this, once.
#pragma once

#include "runtime/cuda.h"
#include "runtime/error.h"
#include "runtime/gpu.h"

namespace aot {

void cuda::report_failure(Failure failure, const char* message) {
  fail(failure == Failure::kOutOfMemory ? AOT_MEMORY_ERROR : AOT_RUNTIME_ERROR, "%s", message);
}

const Gpu cuda_gpu = {
    [](int device, aot_status (*body)(void*), void* data) {
      const cuda::Context context(device);
      return context.ok() ? body(data) : last_status();
    },
    cuda::context_id,
    cuda::allocate_memory,
    cuda::release_memory,
    cuda::upload,
    cuda::download,
    [](const Copy& copy, void* stream) {
      static_assert(AOT_MAX_RANK <= cuda::kMaxCopyRank);
      return cuda::copy(copy.target, copy.target_strides, copy.source, copy.source_strides,
                        copy.shape, copy.rank, copy.itemsize, stream);
    },
    cuda::run_as_graph,
    cuda::load_all,
    [](int device, void* stream) {
      const cuda::Context context(device);
      return context.ok() && cuda::synchronize(stream) ? AOT_OK : last_status();
    },
    cuda::device_count,
    cuda::target_name,
    cuda::property,
};

}  // namespace aot
