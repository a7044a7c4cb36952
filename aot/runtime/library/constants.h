// Where a set of weights keeps its constants.
#pragma once

#include "runtime/call.h"

namespace aot {

// A smaller original stays in memory, even when only a copy of it is read.
inline constexpr size_t kFewestDiscardedBytes = 256 << 10;

struct Checkpoint;

// One allocation, of the host's memory or of a GPU's.
struct Block {
  Block* next;
  char* memory;
  size_t bytes;
};

// The constants in one memory: the host's, or that of one context of a GPU.
struct Residence {
  Residence* next;
  int device;
  uint64_t context;
  Block* blocks;
  void** values;   // for each constant; null until some code needs it here
  void*** tables;  // for each executable, its `Frame::constants`; null until its first call
};

}  // namespace aot

// Entries are added under a lock, read without it, and last as long as the set does.
struct aot_weights {
  const aot::Package* owner;
  aot::Checkpoint* checkpoint;  // null for the package's own weights
  aot::Residence* residences;
};

namespace aot {

// The executable's constants on the device, whose context is current. The first call makes them.
// With no weights it takes the package's own. Returns null with the error set.
void* const* constants_for(const Executable&, aot_weights*, int device);

// No call may be using the set.
void release_constants(aot_weights&);

// The bytes of the package's data file, or null with the error set.
const char* data_file();

// Zeroed, and in large pages where the system has them. Returns null with the error set.
char* allocate_pages(size_t bytes);
// Gives back the memory of the whole pages in the range, which keep their addresses.
void discard_pages(const char* start, size_t bytes);

}  // namespace aot
