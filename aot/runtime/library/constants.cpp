// Puts constants where code reads them, at its first call: maps, computes and uploads them.
#include "runtime/library/constants.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "runtime/error.h"
#include "runtime/gpu.h"
#include "runtime/loader.h"

namespace aot {
namespace {

pthread_mutex_t placing = PTHREAD_MUTEX_INITIALIZER;
aot_weights own_weights;

[[gnu::constructor]] void finish_before_a_fork() {
  const auto unlock = [] { pthread_mutex_unlock(&placing); };
  pthread_atfork([] { pthread_mutex_lock(&placing); }, unlock, unlock);
}

template <class T>
T acquire(const T& shared) {
  return __atomic_load_n(&shared, __ATOMIC_ACQUIRE);
}

// Zeroed. Returns null with the error set.
template <class T>
T* allocate(size_t count) {
  void* memory = calloc(count + 1, sizeof(T));
  if (!memory) fail(AOT_MEMORY_ERROR, "cannot allocate the tables of the weights");
  return static_cast<T*>(memory);
}

size_t padded(size_t bytes) { return (bytes / kWorkspaceAlignment + 1) * kWorkspaceAlignment; }

// Memory that lasts while one constant is made.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(memory_); }

  char* allocate(size_t bytes) {
    memory_ = aligned_alloc(kWorkspaceAlignment, padded(bytes));
    if (!memory_) fail(AOT_MEMORY_ERROR, "cannot allocate %zu bytes to prepare a weight", bytes);
    return static_cast<char*>(memory_);
  }

 private:
  void* memory_ = nullptr;
};

const Constant& constant(int position) { return package.constants.items[position]; }

Residence* find_residence(const aot_weights& weights, int device, uint64_t context) {
  Residence* found = acquire(weights.residences);
  while (found && (found->device != device || found->context != context)) found = found->next;
  return found;
}

Residence* add_residence(aot_weights& weights, int device, uint64_t context) {
  if (Residence* found = find_residence(weights, device, context)) return found;
  const int values = package.constants.items.count, tables = package.constants.executable_count;
  char* memory = allocate<char>(sizeof(Residence) + (values + tables) * sizeof(void*));
  if (!memory) return nullptr;
  auto* added = reinterpret_cast<Residence*>(memory);
  auto* pointers = reinterpret_cast<void**>(added + 1);
  *added = {weights.residences,
            device,
            context,
            nullptr,
            pointers,
            reinterpret_cast<void***>(pointers + values)};
  __atomic_store_n(&weights.residences, added, __ATOMIC_RELEASE);
  return added;
}

// Makes what one executable lacks. Only what it reads is kept: a matrix that it reads in packed
// form is let go once it is packed, so that a model is in memory once.
class Placement {
 public:
  Placement(aot_weights& weights, Residence& host, Residence& home)
      : weights_(weights), host_(host), home_(home) {}
  ~Placement() { free(readers_); }

  bool place(List<int> wanted) {
    if (!(readers_ = allocate<int>(package.constants.items.count))) return false;
    size_t bytes = 0;
    for (const int at : wanted) {
      if (home_.values[at]) continue;
      if (needs_memory(at)) {
        bytes += padded(constant(at).bytes);
        count_readers(at, 1);
      } else if (!(home_.values[at] = const_cast<char*>(stored(at)))) {
        return false;
      }
    }
    char* next = bytes ? add_block(bytes) : nullptr;
    if (bytes && !next) return false;
    for (const int at : wanted) {
      if (home_.values[at]) continue;
      if (!(is_on_host() ? compute(at, next) : upload(at, next))) return false;
      home_.values[at] = next;
      next += padded(constant(at).bytes);
      count_readers(at, -1);
    }
    return true;
  }

 private:
  bool is_on_host() const { return &home_ == &host_; }
  bool needs_memory(int at) const { return constant(at).code || !is_on_host(); }

  char* add_block(size_t bytes) {
    Block* block = allocate<Block>(1);
    if (!block) return nullptr;
    char* memory = is_on_host() ? allocate_pages(bytes) : package.gpu->allocate(bytes);
    if (!memory) return free(block), nullptr;
    *block = {home_.blocks, memory, bytes};
    home_.blocks = block;
    return memory;
  }

  void count_readers(int at, int change) {
    for (const int input : constant(at).inputs) count_readers(input, change);
    readers_[at] += change;
    const bool is_idle = !readers_[at] && !host_.values[at] && !constant(at).code;
    if (is_idle && constant(at).bytes >= kFewestDiscardedBytes) discard(at);
  }

  bool is_loaded(int at) const { return weights_.checkpoint && constant(at).weight >= 0; }

  const char* stored(int at) {
    if (is_loaded(at)) return package.constants.loader->data(weights_, constant(at).weight);
    if (constant(at).offset < 0) {
      fail(AOT_RUNTIME_ERROR,
           "has no weights, since it was built with `embed = false`; call it on the model that "
           "`load` returns, or in C with the handle that `_load_weights` gives");
      return nullptr;
    }
    const char* file = data_file();
    return file ? file + constant(at).offset : nullptr;
  }

  void discard(int at) {
    if (is_loaded(at)) return package.constants.loader->discard(weights_, constant(at).weight);
    discard_pages(data_file() + constant(at).offset, constant(at).bytes);
  }

  const char* on_host(int at, Scratch& scratch) {
    if (host_.values[at]) return static_cast<char*>(host_.values[at]);
    if (!constant(at).code) return stored(at);
    char* memory = scratch.allocate(constant(at).bytes);
    return memory && compute(at, memory) ? memory : nullptr;
  }

  bool upload(int at, char* target) {
    Scratch scratch;
    const char* source = on_host(at, scratch);
    return source && package.gpu->upload(target, source, constant(at).bytes);
  }

  bool compute(int at, char* target) {
    auto* inputs = static_cast<void**>(__builtin_alloca(constant(at).inputs.count * sizeof(void*)));
    return compute(constant(at), target, inputs, 0);
  }

  // Each input's scratch lives in a frame of this recursion, until the code has run.
  bool compute(const Constant& derived, char* target, void** inputs, int ready) {
    Scratch scratch;
    if (ready < derived.inputs.count) {
      inputs[ready] = const_cast<char*>(on_host(derived.inputs[ready], scratch));
      return inputs[ready] && compute(derived, target, inputs, ready + 1);
    }
    const Array result = {target, {}};
    Frame frame = {nullptr, nullptr, &result, nullptr, nullptr, kCpu, inputs};
    if (!(frame.workspace = scratch.allocate(derived.code->workspace_bytes(frame)))) return false;
    // A recipe checks no value, so only memory can fail it.
    return !derived.code->run(frame) || !fail(AOT_MEMORY_ERROR, "cannot allocate a copy of a row");
  }

  aot_weights& weights_;
  Residence& host_;
  Residence& home_;
  int* readers_ = nullptr;  // for each constant, how many that are still to be made need it
};

void** make_table(const Executable& executable, aot_weights& weights, int device,
                  uint64_t context) {
  Residence* host = add_residence(weights, kCpu, 0);
  Residence* home = host ? add_residence(weights, device, context) : nullptr;
  if (!home) return nullptr;
  void**& slot = home->tables[executable.number];
  if (slot || !Placement(weights, *host, *home).place(executable.constants)) return slot;
  void** table = allocate<void*>(executable.constants.count);
  for (int at = 0; table && at < executable.constants.count; ++at) {
    table[at] = home->values[executable.constants[at]];
  }
  __atomic_store_n(&slot, table, __ATOMIC_RELEASE);
  return table;
}

// Where the context is gone, so is its memory.
aot_status release_on_gpu(void* data) {
  const Residence& residence = *static_cast<Residence*>(data);
  for (Block* block = residence.blocks; block; block = block->next) {
    if (package.gpu->context() == residence.context) package.gpu->release(block->memory);
  }
  return AOT_OK;
}

}  // namespace

void release_constants(aot_weights& weights) {
  while (Residence* residence = weights.residences) {
    if (residence->device != kCpu)
      package.gpu->within(residence->device, release_on_gpu, residence);
    while (Block* block = residence->blocks) {
      if (residence->device == kCpu) munmap(block->memory, block->bytes);
      residence->blocks = block->next;
      free(block);
    }
    for (int at = 0; at < package.constants.executable_count; ++at) free(residence->tables[at]);
    weights.residences = residence->next;
    free(residence);
  }
}

void* const* constants_for(const Executable& executable, aot_weights* given, int device) {
  aot_weights& weights = given ? *given : own_weights;
  const uint64_t context = device == kCpu ? 0 : package.gpu->context();
  if (const Residence* home = find_residence(weights, device, context)) {
    if (void** table = acquire(home->tables[executable.number])) return table;
  }
  pthread_mutex_lock(&placing);
  void** table = make_table(executable, weights, device, context);
  pthread_mutex_unlock(&placing);
  return table;
}

}  // namespace aot
