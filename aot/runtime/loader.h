// `load` as a table, so that a library with no [tool.aot.weights] links none of it.
#pragma once

#include "runtime/call.h"

namespace aot {

enum class Lookup { kMissing, kFound, kFailed };

// Describes the array of that name, which must stay valid until the next lookup.
using FindArray = Lookup (*)(void* context, const char* name, Operand&);

struct Loader {
  aot_status (*load_file)(const char* path, const char* prefix, aot_weights** loaded);
  aot_status (*load_arrays)(FindArray, void* context, const char* prefix, aot_weights** loaded);
  void (*release)(aot_weights*);
  // These two need the lock on constants. The first returns null with the error set.
  const char* (*data)(aot_weights&, int weight);
  // Frees the weight's memory, if it can be read again.
  void (*discard)(aot_weights&, int weight);
};

extern const Loader checkpoint_loader;

aot_status load_tensors(size_t count, const char* const* names, const DLTensor* tensors,
                        const char* prefix, aot_weights** loaded);

}  // namespace aot
