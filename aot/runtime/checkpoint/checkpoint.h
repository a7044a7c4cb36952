// A set of weights that `load` has read.
//
// It is a copy, not a mapping: a file that is rewritten later changes no result, and one that is
// truncated crashes no call.
#pragma once

#include <stdlib.h>
#include <sys/stat.h>

#include "runtime/call.h"

namespace aot {

struct File {
  File* next;
  int descriptor;  // -1 once nothing more will be read
  struct stat when_opened;
  char* path;
};

// Where one of the package's weights comes from.
struct Source {
  File* file;      // null for an array
  int precedence;  // of the name that it was found under; 0 until then
  DType dtype;
  int64_t file_offset;
  size_t start, bytes;  // of its copy, in the checkpoint's memory
  bool is_discarded;
};

struct Checkpoint {
  const char* prefix;  // only while it is being read
  File* files;
  Source* sources;  // for each of the package's weights
  char* memory;
  size_t bytes;
};

// Memory from malloc.
template <class T>
struct Owned {
  explicit Owned(void* memory) : items(static_cast<T*>(memory)) {}
  Owned(const Owned&) = delete;
  ~Owned() { free(items); }
  T* const items;
};

// A function that returns a status has set the error.

// safetensors.cpp
// Fills in the source of each weight that a file, an index, or a folder with either of them has.
aot_status find_sources(Checkpoint&, const char* path);
// Whether exactly these bytes were read.
bool read_at(const File&, void* target, size_t bytes, int64_t offset);

// load.cpp
// `found` has the dtype and shape of what a checkpoint holds under the name.
aot_status check_fits(const Weight&, const char* name, const Operand& found);

// casts.cpp
bool is_float(DType);
// From one float dtype to another, rounding as torch does.
void cast(char* target, DType target_dtype, const char* source, DType source_dtype, int64_t count);

}  // namespace aot
