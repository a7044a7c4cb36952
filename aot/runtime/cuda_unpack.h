// Decompresses the embedded GPU images.
#pragma once

#include "runtime/cuda_launch.h"

namespace aot::cuda {

// Fills `archive.bytes` bytes. False if the stream is damaged.
bool unpack(const Archive& archive, unsigned char* out);

}  // namespace aot::cuda
