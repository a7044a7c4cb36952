// How many threads a loop gets, whose they are, and how they share its tasks.
#include "runtime/library/threads.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/error.h"
#include "runtime/library/cpus.h"
#include "runtime/library/floating_point.h"

namespace aot {
namespace {

// In nanoseconds: the least that repays another thread, and the least worth handing over.
constexpr int64_t kWorkPerThread = 6000;
constexpr int64_t kWorkPerChunk = 4000;
constexpr int64_t kMostChunksPerThread = 16;

pthread_once_t settings_read = PTHREAD_ONCE_INIT;
int threads_from_environment;  // AOT_NUM_THREADS, or 0
int threads_by_default;
int threads_set;  // by set_num_threads, or 0
// OpenMP's team does not survive a fork, and waits for its lost threads forever.
bool forked;

thread_local Team team;

int count_in(const char* variable) {
  const char* text = getenv(variable);
  return text ? maximum(0, minimum(strtol(text, nullptr, 10), kMaxThreads)) : 0;
}

// Catches a fork from before this library was loaded.
bool forked_since_exec() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  char line[512];
  if (!read_line("/proc/self/stat", line, sizeof line)) return false;
  const char* after_name = strrchr(line, ')');
  unsigned flags;
  return after_name && sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         flags & kForkedWithoutExec;
}

[[gnu::constructor]] void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] {
    forked = true;
    forget_pool();
  });
}

int thread_limit(int team_size) {
  if (team_size == kNoThreads.size) return 1;
  pthread_once(&settings_read, [] {
    threads_from_environment = count_in("AOT_NUM_THREADS");
    threads_by_default = count_in("OMP_NUM_THREADS");
    if (!threads_by_default)
      threads_by_default = maximum(1, minimum(usable_cpu_count(), kMaxThreads));
    forked |= forked_since_exec();
  });
  if (const int set = __atomic_load_n(&threads_set, __ATOMIC_RELAXED)) return set;
  if (threads_from_environment) return threads_from_environment;
  return team_size ? minimum(team_size, kMaxThreads) : threads_by_default;
}

// A thread's own chunks. It works from the front, so that from call to call it finds the same
// data in its cache; one that has run out takes from the back of the others'.
class alignas(64) Share {
 public:
  void assign(uint64_t front, uint64_t back) { ends_ = back << 32 | front; }

  // Returns a chunk, or -1.
  int64_t take(bool from_front) {
    uint64_t ends = __atomic_load_n(&ends_, __ATOMIC_RELAXED);
    for (;;) {
      const uint32_t front = ends, back = ends >> 32;
      if (front == back) return -1;
      const uint64_t rest = from_front ? ends + 1 : ends - (uint64_t{1} << 32);
      if (__atomic_compare_exchange_n(&ends_, &ends, rest, true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
        return from_front ? front : back - 1;
      }
    }
  }

 private:
  uint64_t ends_;
};

struct Loop {
  Tasks tasks;
  const Word* arguments;
  int64_t count;
  int64_t chunks;
  int threads;
  int (*thread_number)();
  uint32_t faults;
  Share shares[kMaxThreads];

  int64_t start_of(int64_t chunk) const {
    return count / chunks * chunk + count % chunks * chunk / chunks;
  }
};

void work_on(void* data, int thread) {
  Loop& loop = *static_cast<Loop*>(data);
  if (thread >= loop.threads) return;
  const DefaultFloatingPoint floating_point;
  uint32_t faults = 0;
  for (int step = 0; step < loop.threads; ++step) {
    Share& share = loop.shares[(thread + step) % loop.threads];
    for (int64_t chunk; (chunk = share.take(step == 0)) >= 0;) {
      faults |= loop.tasks(loop.arguments, loop.start_of(chunk), loop.start_of(chunk + 1));
    }
  }
  if (faults) __atomic_fetch_or(&loop.faults, faults, __ATOMIC_RELAXED);
}

}  // namespace

Team use_team(Team new_team) {
  const Team before = team;
  team = new_team;
  return before;
}

int team_size() { return thread_limit(team.size); }

int num_threads() { return thread_limit(0); }

int set_num_threads(int count) {
  if (count < 0) {
    return fail(AOT_VALUE_ERROR, "the number of threads is %d, but cannot be negative", count);
  }
  __atomic_store_n(&threads_set, minimum(count, kMaxThreads), __ATOMIC_RELAXED);
  return AOT_OK;
}

uint32_t parallel_for(Tasks tasks, const Word* arguments, int64_t count, int64_t work) {
  if (count <= 0) return 0;
  int64_t threads = minimum(count, work / kWorkPerThread);
  if (threads > 1) threads = minimum(threads, thread_limit(team.size));
  if (threads <= 1) return tasks(arguments, 0, count);

  Loop loop;
  loop.tasks = tasks;
  loop.arguments = arguments;
  loop.count = count;
  loop.threads = threads;
  loop.thread_number = team.thread_number;
  loop.faults = 0;
  const int64_t each = minimum(work / threads / kWorkPerChunk, kMostChunksPerThread);
  loop.chunks = minimum(count, threads * each);
  for (int thread = 0; thread < threads; ++thread) {
    loop.shares[thread].assign(loop.chunks * thread / threads,
                               loop.chunks * (thread + 1) / threads);
  }
  if (team.parallel && threads <= team.size && !forked) {
    // Always the whole team: OpenMP ends the threads that a smaller region leaves out.
    auto body = [](void* data) { work_on(data, static_cast<Loop*>(data)->thread_number()); };
    team.parallel(body, &loop, team.size, 0);
  } else {
    run_on_pool(work_on, &loop, threads);
  }
  return loop.faults;
}

}  // namespace aot
