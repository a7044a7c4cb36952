// A launch costs the CPU longer than a small kernel takes on the GPU. So the launches of a call are
// recorded, and once the same kernels have come a few times they run as a graph. Each call still
// works out all its launches, and updates the nodes that differ, so nothing is ever stale.
#include "runtime/cuda_graphs.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/cuda.h"
#include "runtime/cuda_driver.h"
#include "runtime/cuda_launch.h"

namespace aot::cuda {
namespace {

constexpr int kCooperativeLaunch = 2, kDependentLaunch = 6;
// Making a graph takes as long as several calls do.
constexpr int kCallsBeforeGraph = 3;
constexpr int kMostGraphs = 32;

static_assert(sizeof(Form) == 32, "forms are compared by their bytes, so must have no padding");

// Commands, one after another.
struct Recording {
  char* memory;
  size_t bytes, capacity;
  int count;

  Command& at(size_t offset) const { return *reinterpret_cast<Command*>(memory + offset); }

  bool add(const Command& command) {
    if (bytes + command.bytes() > capacity) {
      const size_t larger = 2 * capacity + (32 << 10);
      void* moved = realloc(memory, larger);
      if (!moved) return report_failure(Failure::kOutOfMemory, "cannot record a launch"), false;
      memory = static_cast<char*>(moved);
      capacity = larger;
    }
    memcpy(memory + bytes, &command, command.bytes());
    bytes += command.bytes();
    ++count;
    return true;
  }

  // Stops at the first for which the body gives false.
  template <class Body>
  bool each(Body body) const {
    for (size_t offset = 0; offset < bytes; offset += at(offset).bytes()) {
      if (!body(at(offset), offset)) return false;
    }
    return true;
  }
};

// Each stream has its own, since two launches of one graph never overlap.
struct Graph {
  uint64_t context;
  void* stream;
  Recording held;  // what its nodes hold
  uint64_t last_used;
  int calls;  // up to kCallsBeforeGraph
  void *source, *executable;
  void** nodes;

  void destroy() {
    if (executable) driver().graphs.destroy_executable(executable);
    if (source) driver().graphs.destroy(source);
    free(nodes);
    source = executable = nodes = nullptr;
  }
};

pthread_mutex_t replaying = PTHREAD_MUTEX_INITIALIZER;
Graph graphs[kMostGraphs];
uint64_t uses;
thread_local Recording* recording;

// Where each of a kernel's parameters is found. Triton ends them with two scratch pointers, which
// are null unless the arguments go on to give the first, or the second carries a handover.
struct Addresses {
  explicit Addresses(const Command& command) {
    const Kernel& kernel = *command.form.kernel;
    const int count = command.form.word_count;
    for (int at = 0; at < count; ++at) items[at] = command.words() + at;
    handover = command.form.handover;
    items[count] = &no_scratch;
    items[count + 1] = &handover;
    for (int at = 0; at < kernel.map_count && result == kSuccess; ++at) {
      const TensorMap& map = kernel.maps[at];
      items[map.position] = maps[at];
      result = encode(map, command.words() + map.position, maps[at]);
    }
  }

  static Result encode(const TensorMap& map, const uint64_t* words, void* encoded) {
    constexpr int kNotInterleaved = 0, kFetches128Bytes = 2;
    constexpr unsigned kEveryElement[] = {1, 1, 1, 1, 1};
    uint64_t extents[5], strides[5];
    for (int dim = 0; dim < map.rank; ++dim) {
      extents[dim] = words[map.rank - dim];
      strides[dim] = words[2 * map.rank - dim] * map.element_bytes;
    }
    return driver().encode_tensor_map(encoded, map.element_type, map.rank, words[0], extents,
                                      strides + 1, map.box, kEveryElement, kNotInterleaved,
                                      map.swizzle, kFetches128Bytes, map.fill);
  }

  void *items[kMaxArguments + 2], *no_scratch = nullptr;
  uint64_t handover;
  alignas(128) char maps[kMaxTensorMaps][128];
  Result result = kSuccess;
};

Result start(const Command& command, void* stream) {
  const Form& form = command.form;
  const unsigned x = command.grid[0], y = command.grid[1], z = command.grid[2];
  Addresses addresses(command);
  if (addresses.result != kSuccess) return addresses.result;
  LaunchAttribute attributes[2];
  unsigned used = 0;
  if (form.is_cooperative) attributes[used++] = {kCooperativeLaunch, {1}};
  if (form.may_start_early) attributes[used++] = {kDependentLaunch, {1}};
  if (!used) {
    return driver().launch(form.function, x, y, z, form.threads, 1, 1, form.shared_bytes, stream,
                           addresses.items, nullptr);
  }
  const LaunchConfig config = {{x, y, z}, {form.threads, 1, 1}, form.shared_bytes,
                               stream,    attributes,           used};
  return driver().launch_with(&config, form.function, addresses.items, nullptr);
}

// The graph of these kernels, or else a place for one. Null if other contexts have all the places.
Graph* find_graph(const Recording& call, void* stream) {
  Graph* oldest = nullptr;
  for (Graph& graph : graphs) {
    const auto is_alike = [&](const Command& command, size_t offset) {
      return !memcmp(&command.form, &graph.held.at(offset).form, sizeof(Form));
    };
    const bool is_ours = graph.context == context_id();
    if (is_ours && graph.stream == stream && graph.held.bytes == call.bytes &&
        call.each(is_alike)) {
      return &graph;
    }
    if ((is_ours || !graph.source) && (!oldest || graph.last_used < oldest->last_used)) {
      oldest = &graph;
    }
  }
  if (!oldest) return nullptr;
  oldest->destroy();
  free(oldest->held.memory);
  *oldest = {context_id(), stream, {}, 0, 0, nullptr, nullptr, nullptr};
  const auto copy = [&](const Command& command, size_t) { return oldest->held.add(command); };
  return call.each(copy) ? oldest : nullptr;
}

// By capture, which keeps each launch's attributes. On a stream of its own, so that nothing runs.
bool build(Graph& graph) {
  const Driver& d = driver();
  void* stream;
  graph.nodes = static_cast<void**>(malloc(graph.held.count * sizeof(void*)));
  if (!graph.nodes || d.stream_create(&stream, kNonBlockingStream)) return false;
  void** next = graph.nodes;
  const auto capture = [&](const Command& command, size_t) {
    void** last;
    size_t count = 0;
    int status;
    if (start(command, stream) ||
        d.graphs.capture_info(stream, &status, nullptr, nullptr, &last, &count) || count != 1) {
      return false;
    }
    *next++ = *last;
    return true;
  };
  bool ok = !d.graphs.begin_capture(stream, kRelaxedCapture);
  if (ok) {
    ok = graph.held.each(capture);
    ok &= !d.graphs.end_capture(stream, &graph.source);
  }
  d.stream_destroy(stream);
  return ok && !d.graphs.instantiate(&graph.executable, graph.source, 0);
}

// Launches that are already queued keep their old values.
bool update(Graph& graph, const Recording& call) {
  void** next = graph.nodes;
  return call.each([&](const Command& command, size_t offset) {
    void* const node = *next++;
    if (!memcmp(&command, &graph.held.at(offset), command.bytes())) return true;
    memcpy(&graph.held.at(offset), &command, command.bytes());
    const unsigned x = command.grid[0], y = command.grid[1], z = command.grid[2];
    Addresses addresses(command);
    const Form& form = command.form;
    const KernelNode values = {form.function,     {x, y, z},       {form.threads, 1, 1},
                               form.shared_bytes, addresses.items, nullptr};
    return !addresses.result && !driver().graphs.update_node(graph.executable, node, &values);
  });
}

// Where this gives false nothing is queued, and the plain launches will report any real failure.
bool replay(const Recording& call, void* stream) {
  Graph* graph = find_graph(call, stream);
  if (!graph) return false;
  graph->last_used = ++uses;
  if (graph->calls < kCallsBeforeGraph && ++graph->calls == kCallsBeforeGraph && !build(*graph)) {
    graph->destroy();
  }
  if (!graph->executable) return false;
  if (update(*graph, call) && !driver().graphs.launch(graph->executable, stream)) return true;
  graph->destroy();
  return false;
}

// Not inside the caller's own capture.
bool may_replay(void* stream) {
  const char* setting = getenv("AOT_CUDA_GRAPHS");
  int is_capturing;
  return driver().has_graphs && !(setting && !strcmp(setting, "0")) &&
         !driver().graphs.is_capturing(stream, &is_capturing) && !is_capturing;
}

}  // namespace

bool submit(const Command& command, void* stream) {
  if (recording) return recording->add(command);
  return check(start(command, stream), "launch", command.form.kernel->name);
}

uint32_t run_as_graph(uint32_t (*run)(const Frame&), const Frame& frame) {
  if (!may_replay(frame.stream)) return run(frame);
  Recording call = {};
  recording = &call;
  uint32_t faults = run(frame);
  recording = nullptr;
  bool is_done = faults || !call.count;
  if (!is_done && !pthread_mutex_trylock(&replaying)) {
    // Another thread's capture must not forbid what is done here.
    int mode = kRelaxedCapture;
    driver().exchange_capture_mode(&mode);
    is_done = replay(call, frame.stream);
    driver().exchange_capture_mode(&mode);
    pthread_mutex_unlock(&replaying);
  }
  const auto launch = [&](const Command& command, size_t) { return submit(command, frame.stream); };
  if (!is_done && !call.each(launch)) faults = kReported;
  free(call.memory);
  return faults;
}

}  // namespace aot::cuda
