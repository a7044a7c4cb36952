// Contexts, the choice of image, and what is loaded into each context.
#include "runtime/cuda.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/cuda_driver.h"
#include "runtime/cuda_graphs.h"
#include "runtime/cuda_launch.h"
#include "runtime/cuda_unpack.h"

namespace aot::cuda {
namespace {

constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr unsigned kPlainSharedBytes = 48 << 10;
// From this capability on, the cubins of the author's kernels run on no other.
constexpr int kFirstSpecific = 90;
// An older driver cannot put a launch that starts early into a graph.
constexpr int kCapturesEarlyStarts = 12030;
// A handover costs each block a little. With more blocks, that outweighs the launch that it hides.
constexpr int kMostEarlyBlocks = 2048;
// Behind a larger kernel, the blocks of the next would crowd onto the few processors left free.
constexpr int kFewBlocks = 66;
constexpr Grid kMaxGrid = {INT32_MAX, 65535, 65535};

struct Function {
  void* handle;
  unsigned shared_bytes;
  bool may_start_early;
  bool lacks_cubin;  // the driver rejected it
};

// What one context holds. Entries are added under `loading`, read without it, and never removed.
struct Loaded {
  Loaded* next;
  unsigned long long id;  // unlike a context's address, never reused
  int device;
  int capability;
  int target;
  bool fell_back;  // some kernel runs its PTX in the place of a cubin
  Function* functions;
};

pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
Loaded* all_loaded;
thread_local Loaded* current;

template <typename T>
T acquire(const T& shared) {
  return __atomic_load_n(&shared, __ATOMIC_ACQUIRE);
}

template <typename T>
void publish(T& shared, T value) {
  __atomic_store_n(&shared, value, __ATOMIC_RELEASE);
}

// Holds the lock, and lets the first call load and allocate even while a graph is being captured.
class Loading {
 public:
  Loading() {
    pthread_mutex_lock(&loading);
    driver().exchange_capture_mode(&mode_);
  }
  ~Loading() {
    driver().exchange_capture_mode(&mode_);
    pthread_mutex_unlock(&loading);
  }

 private:
  int mode_ = kRelaxedCapture;
};

void* allocate(size_t bytes) {
  void* memory = calloc(1, bytes);
  if (!memory) report_failure(Failure::kOutOfMemory, "out of memory while loading the GPU code");
  return memory;
}

int capability_of(int device) {
  int major = 0, minor = 0;
  driver().device_attribute(&major, kCapabilityMajor, device);
  driver().device_attribute(&minor, kCapabilityMinor, device);
  return 10 * major + minor;
}

bool is_forced(const char* kind) {
  const char* forced = getenv("AOT_CUDA");
  return forced && !strcmp(forced, kind);
}

// Jetson's Orin, and its Thor under CUDA 12, are numbered among desktop GPUs but share no cubins.
bool are_one_family(int a, int b) {
  const auto is_jetson = [](int capability) { return capability == 87 || capability == 101; };
  return a == b || (a / 10 == b / 10 && !is_jetson(a) && !is_jetson(b));
}

// A cubin serves the later GPUs of its family, and PTX everything later.
int choose_target(int capability, int driver_version) {
  const bool only_ptx = is_forced("ptx");
  for (int at = 0; at < kCatalog.target_count; ++at) {
    const Target& target = kCatalog.targets[at];
    const bool same_family = are_one_family(target.capability, capability);
    if (target.capability <= capability && target.driver_version <= driver_version &&
        (target.is_ptx || (same_family && !only_ptx))) {
      return at;
    }
  }
  return -1;
}

bool fail_for_want_of_code(int capability) {
  if (!kCatalog.target_count) {
    return fail("this package has no GPU code. Rebuild it with architectures in `cuda`.");
  }
  if (const int at = choose_target(capability, INT32_MAX); at >= 0) {
    return fail("the NVIDIA driver is too old for the %s code. Install driver %d or later.",
                kCatalog.targets[at].name, kCatalog.targets[at].driver_release);
  }
  const int oldest = kCatalog.targets[kCatalog.target_count - 1].capability;
  return fail(
      "this GPU has compute capability %d.%d, and the kernels need %d.%d or later. Use a newer "
      "GPU, or pass CPU arrays.",
      capability / 10, capability % 10, oldest / 10, oldest % 10);
}

Loaded* find_loaded(unsigned long long id) {
  Loaded* loaded = acquire(all_loaded);
  while (loaded && loaded->id != id) loaded = loaded->next;
  return loaded;
}

Loaded* add_loaded(unsigned long long id, int device, bool is_primary) {
  const Loading lock;
  if (Loaded* loaded = find_loaded(id)) return loaded;
  const int capability = capability_of(device);
  const int target = choose_target(capability, driver().version);
  if (target < 0) return fail_for_want_of_code(capability), nullptr;
  // A lasting reference, so that the context outlives the kernels that are queued in it.
  if (void* primary; is_primary) driver().primary_retain(&primary, device);
  void* memory = allocate(sizeof(Loaded) + kCatalog.kernel_count * sizeof(Function));
  if (!memory) return nullptr;
  auto* loaded = static_cast<Loaded*>(memory);
  auto* functions = reinterpret_cast<Function*>(loaded + 1);
  *loaded = {all_loaded, id, device, capability, target, false, functions};
  publish(all_loaded, loaded);
  return loaded;
}

// Keeps the last archive, as an op's kernels are neighbours. Needs the lock.
const unsigned char* unpacked(const Archive& archive) {
  static const Archive* kept;
  static unsigned char* bytes;
  if (kept == &archive) return bytes;
  kept = nullptr;
  free(bytes);
  bytes = static_cast<unsigned char*>(allocate(archive.bytes));
  if (!bytes) return nullptr;
  if (!unpack(archive, bytes)) {
    return fail("the package's GPU code is damaged. Install it again."), nullptr;
  }
  kept = &archive;
  return bytes;
}

const Image& ptx_of(const Kernel& kernel) { return kernel.images[kCatalog.target_count - 1]; }

bool is_built_for_this_gpu(const Kernel& kernel) {
  return kernel.images[current->target].archive &&
         (!kernel.is_specific ||
          kCatalog.targets[current->target].capability == current->capability);
}

// Needs the lock. Where the driver rejects a cubin, this takes the kernel's PTX, if it has one.
void* load_module(const Kernel& kernel, Function& slot) {
  const Image& own = kernel.images[current->target];
  const Image& image = own.archive && !slot.lacks_cubin ? own : ptx_of(kernel);
  if (!image.archive) return fail_as_unloadable(kernel), nullptr;
  const unsigned char* bytes = unpacked(*image.archive);
  if (!bytes) return nullptr;
  void* module;
  const Result result = driver().module_load(&module, bytes + image.offset);
  if (is_rejected_image(result) && &image != &ptx_of(kernel) && !is_forced("cubin")) {
    publish(slot.lacks_cubin, true);
    publish(current->fell_back, true);
    return load_module(kernel, slot);
  }
  slot.shared_bytes = image.shared_bytes;
  slot.may_start_early = image.may_start_early && driver().version >= kCapturesEarlyStarts;
  return check(result, "load", kernel.name) ? module : nullptr;
}

const Function* function_of(const Kernel& kernel) {
  Function& slot = current->functions[kernel.position];
  if (acquire(slot.handle)) return &slot;
  const Loading lock;
  if (slot.handle) return &slot;
  const Driver& d = driver();
  void *module = load_module(kernel, slot), *handle;
  if (!module || !check(d.module_function(&handle, module, kernel.name), "find", kernel.name)) {
    return nullptr;
  }
  if (slot.shared_bytes > kPlainSharedBytes &&
      !check(d.function_set_attribute(handle, kMaxDynamicSharedBytes, slot.shared_bytes),
             "reserve shared memory for", kernel.name)) {
    return nullptr;
  }
  publish(slot.handle, handle);
  return &slot;
}

uint16_t handover_for(Grid grid, Wave wave) {
  if (grid.x > kMostEarlyBlocks || grid.y > 1 || grid.z > 1) return 0;
  const bool lets_next_start = wave.leads || grid.x <= kFewBlocks;
  return (wave.follows ? kLastBlockWaits : kWaits) | (lets_next_start ? kLetsNextStart : 0);
}

int read_property(int ordinal, int attribute) {
  int device, value = 1;
  if (*driver().problem || driver().device_get(&device, ordinal) != kSuccess) return 1;
  if (attribute) return driver().device_attribute(&value, attribute, device), value > 1 ? value : 1;
  const int capability = capability_of(device), at = choose_target(capability, driver().version);
  if (at < 0 || kCatalog.targets[at].is_ptx) return 1;
  const int built = kCatalog.targets[at].capability;
  return built < kFirstSpecific || built == capability ? built : 1;
}

}  // namespace

Context::Context(int ordinal) {
  const Driver& d = driver();
  if (*d.problem) {
    fail("%s", d.problem);
    return;
  }
  if (!check(d.device_get(&device_, ordinal), "use the arrays' GPU")) return;
  int its_device = -1;
  void* context = nullptr;
  if (d.context_current(&context) == kSuccess && context) d.context_device(&its_device);
  if (its_device != device_) {
    if (!check(d.primary_retain(&context, device_), "open a context on the GPU")) return;
    pushed_ = check(d.context_push(context), "enter the GPU's context");
    if (!pushed_) {
      d.primary_release(device_);
      return;
    }
  }
  unsigned long long id;
  if (!check(d.context_id(context, &id), "use the GPU's context")) return;
  current = find_loaded(id);
  if (!current) current = add_loaded(id, device_, pushed_);
  ok_ = current != nullptr;
}

Context::~Context() {
  if (!pushed_) return;
  void* context;
  driver().context_pop(&context);
  driver().primary_release(device_);
}

bool fail_as_too_large() { return fail("the sizes are too large for one launch. Split the call."); }

bool fail_as_misaligned() {
  return fail("a tensor descriptor needs an array that starts on 16 bytes. Pass a copy of it.");
}

bool fail_as_unloadable(const Kernel& kernel) {
  return fail("%s has no code that loads on this GPU. Rebuild with its architecture in `cuda`.",
              kernel.name);
}

bool launch(const Kernel& kernel, Grid grid, uint64_t* arguments, int count, void* stream,
            Wave wave) {
  // A launch of no blocks has waited for nothing, so the next one must.
  static thread_local bool last_had_blocks;
  wave.follows &= last_had_blocks;
  last_had_blocks = grid.x > 0 && grid.y > 0 && grid.z > 0;
  if (!last_had_blocks) return true;
  if (grid.x > kMaxGrid.x || grid.y > kMaxGrid.y || grid.z > kMaxGrid.z) return fail_as_too_large();
  const Function* function = function_of(kernel);
  if (!function) return false;
  struct {
    Command command;
    uint64_t words[kMaxArguments];
  } whole;
  const bool has_handover = kernel.is_generated && function->may_start_early;
  const uint16_t handover = has_handover ? handover_for(grid, wave) : 0;
  const bool may_start_early = has_handover ? handover : function->may_start_early;
  grid.x += (handover & kLastBlockWaits) != 0;
  whole.command = {{&kernel, function->handle, kernel.threads, function->shared_bytes, count,
                    kernel.is_cooperative, may_start_early, handover},
                   {word(grid.x), word(grid.y), word(grid.z)}};
  memcpy(whole.words, arguments, count * sizeof *arguments);
  return submit(whole.command, stream);
}

bool runs_cubin_of(const Kernel& kernel) {
  const bool& lacks_cubin = current->functions[kernel.position].lacks_cubin;
  // Any other failure to load comes again at the launch, which reports it.
  return is_built_for_this_gpu(kernel) && !acquire(lacks_cubin) &&
         (function_of(kernel) || !acquire(lacks_cubin));
}

uint64_t context_id() { return current->id; }

char* allocate_memory(size_t bytes) {
  const Loading lock;
  void* memory;
  const bool ok = check(driver().allocate(&memory, bytes), "allocate the weights");
  return ok ? static_cast<char*>(memory) : nullptr;
}

void release_memory(char* memory) {
  const Loading lock;
  driver().release(memory);
}

// On a stream of its own: the caller's may be capturing, and any other may use the copy next.
bool upload(char* target, const char* source, size_t bytes) {
  if (!bytes) return true;
  const Loading lock;
  const Driver& d = driver();
  void* stream;
  if (!check(d.stream_create(&stream, kNonBlockingStream), "create a stream")) return false;
  const bool ok = check(d.upload(target, source, bytes, stream), "upload a weight") &&
                  check(d.stream_synchronize(stream), "upload a weight");
  d.stream_destroy(stream);
  return ok;
}

bool download(void* target, const char* source, size_t bytes, void* stream) {
  if (!driver().download) return fail("the driver cannot copy from the GPU");
  return check(driver().download(target, source, bytes, stream), "read a value back") &&
         synchronize(stream);
}

bool synchronize(void* stream) {
  return check(driver().stream_synchronize(stream), "finish the GPU's work");
}

bool load_all() {
  for (int at = 0; at < kCatalog.kernel_count; ++at) {
    const Kernel& kernel = *kCatalog.kernels[at];
    const bool has_both = is_built_for_this_gpu(kernel) && ptx_of(kernel).archive;
    if ((has_both || runs_cubin_of(kernel)) && !function_of(kernel)) return false;
  }
  // The authors' kernels for such a target are specific to it, so a later GPU takes their PTX.
  const Target& target = kCatalog.targets[current->target];
  const bool is_later =
      target.capability >= kFirstSpecific && target.capability != current->capability;
  for (int at = 0; at < kCatalog.kernel_count && (is_later || acquire(current->fell_back)); ++at) {
    const Kernel& kernel = *kCatalog.kernels[at];
    const bool has_only_ptx = !kernel.images[current->target].archive && ptx_of(kernel).archive;
    if (has_only_ptx && !function_of(kernel)) return false;
  }
  return true;
}

int device_count() {
  int count = 0;
  return !*driver().problem && driver().device_count(&count) == kSuccess ? count : 0;
}

const char* target_name(int ordinal) {
  int device;
  if (*driver().problem || driver().device_get(&device, ordinal) != kSuccess) return nullptr;
  int at = choose_target(capability_of(device), driver().version);
  for (const Loaded* loaded = acquire(all_loaded); loaded; loaded = loaded->next) {
    if (loaded->device == device && acquire(loaded->fell_back)) at = kCatalog.target_count - 1;
  }
  return at < 0 ? nullptr : kCatalog.targets[at].name;
}

int property(int ordinal, int attribute) {
  constexpr int kDevices = 16, kAttributes = 128;
  static int known[kDevices][kAttributes];
  if (ordinal < 0 || ordinal >= kDevices) return read_property(ordinal, attribute);
  int& value = known[ordinal][attribute];
  if (!acquire(value)) publish(value, read_property(ordinal, attribute));
  return acquire(value);
}

}  // namespace aot::cuda
