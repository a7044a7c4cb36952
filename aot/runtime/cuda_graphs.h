// Launches, which go to a stream one by one, or for a call of many kernels as one CUDA graph.
#pragma once

#include "runtime/cuda_launch.h"

namespace aot::cuda {

// What a generated kernel does first, as cuda/toolchain/early_start.py writes it.
enum Handover : uint16_t {
  kWaits = 1,  // for the kernel ahead to end
  kLetsNextStart = 2,
  kLastBlockWaits = 4,  // and does nothing else
};

// What a graph's node is built for. All else about a launch can be changed in place.
struct Form {
  const Kernel* kernel;
  void* function;
  unsigned threads, shared_bytes;
  int word_count;
  bool is_cooperative, may_start_early;
  uint16_t handover;
};

// Its arguments follow it in memory, a word each.
struct Command {
  Form form;
  uint64_t grid[3];

  uint64_t* words() const { return reinterpret_cast<uint64_t*>(const_cast<Command*>(this) + 1); }
  size_t bytes() const { return sizeof *this + form.word_count * sizeof(uint64_t); }
};

// Launches it, or records it if this thread is inside `run_as_graph`.
bool submit(const Command&, void* stream);

}  // namespace aot::cuda
