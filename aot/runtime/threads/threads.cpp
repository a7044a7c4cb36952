// How many threads a loop gets, whose they are, and how they share its tasks.
#include "runtime/threads/threads.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/error.h"
#include "runtime/threads/cpus.h"
#include "runtime/threads/floating_point.h"
#include "runtime/threads/interrupts.h"
#include "runtime/threads/share.h"

namespace aot {
namespace {

// In nanoseconds: the least that repays another thread, and the least worth handing over.
constexpr int64_t kWorkPerThread = 6000;
constexpr int64_t kWorkPerChunk = 4000;
// In a region the threads are already waiting.
constexpr int64_t kWorkPerWaitingThread = 1500;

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

// Threads that share one loop, or all the loops of a call. Thread 0 is the caller.
class Crew {
 public:
  explicit Crew(int size) : size_(size) {
    for (int thread = 0; thread < size; ++thread) shares_[thread].clear();
  }

  int size() const { return size_; }

  void start(const Loop& loop) {
    // The caller's own last, so that the others set out sooner.
    for (int thread = loop.threads - 1; thread >= 0; --thread) shares_[thread].assign(loop, thread);
  }

  // The thread's own share of a loop of so many threads, and then what is left of the others.
  void work(int thread, int threads) {
    threads = maximum(threads, shares_[thread].work(true, failure_));
    for (int step = 1; step < threads; ++step) {
      shares_[(thread + step) % threads].work(false, failure_);
    }
    if (!thread && Watching::current()) watch_others(threads);
  }

  uint32_t finish(int threads) {
    for (int thread = 0; thread < threads; ++thread) shares_[thread].wait_until_finished();
    return failure_.take();
  }

  void help_until_closed(int thread) {
    while (shares_[thread].wait_for_chunks()) work(thread, 0);
  }

  void close() {
    for (int thread = 1; thread < size_; ++thread) shares_[thread].close();
  }

  // Runs `body(0)` here, and `body(thread)` on those of the others that come in time.
  template <class Body>
  void gather(Body body) {
    auto each = [&, watch = Watching::current()](int thread) {
      if (thread >= size_) return;
      const Watching watching(watch, !thread);
      const DefaultFloatingPoint floating_point;
      body(thread);
    };
    if (team.parallel && size_ <= team.size && !forked) {
      auto numbered = [&, number = team.thread_number] { each(number()); };
      // Always the whole team: OpenMP ends the threads that a smaller region leaves out.
      team.parallel([](void* f) { (*static_cast<decltype(numbered)*>(f))(); }, &numbered, team.size,
                    0);
    } else {
      run_on_pool([](void* f, int thread) { (*static_cast<decltype(each)*>(f))(thread); }, &each,
                  size_);
    }
  }

 private:
  // Only the caller can learn of an interrupt, so it must not sleep until the others are done.
  void watch_others(int threads) {
    for (int thread = 0; thread < threads; ++thread) {
      const auto is_finished = [&] { return shares_[thread].is_finished(); };
      if (spin_until(is_finished)) continue;
      for (int microseconds = 20; !is_finished(); microseconds += microseconds < 1000 ? 5 : 0) {
        is_interrupted();
        usleep(microseconds);
      }
    }
  }

  const int size_;
  Failure failure_;
  Share shares_[kMaxThreads];
};

// The crew of the region that this thread leads.
thread_local Crew* region;

}  // namespace

Team use_team(Team new_team) {
  const Team before = team;
  team = new_team;
  return before;
}

OutsideCall::OutsideCall() : team_(team), region_(region) { region = nullptr; }

OutsideCall::~OutsideCall() {
  team = team_;
  region = static_cast<Crew*>(region_);
}

int64_t threads_for_call() { return thread_limit(team.size); }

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
  Crew* const waiting = region;
  int64_t threads = minimum(count, work / (waiting ? kWorkPerWaitingThread : kWorkPerThread));
  if (threads > 1) threads = minimum(threads, waiting ? waiting->size() : thread_limit(team.size));
  if (threads <= 1) return tasks(arguments, 0, count);

  const int64_t each = maximum(1, minimum(work / threads / kWorkPerChunk, kMostChunksPerThread));
  const Loop loop = {tasks, arguments, count, int(minimum(count, threads * each)), int(threads)};
  if (waiting) {
    waiting->start(loop);
    waiting->work(0, threads);
    return waiting->finish(threads);
  }
  Crew crew(threads);
  crew.start(loop);
  crew.gather([&](int thread) { crew.work(thread, threads); });
  return crew.finish(threads);
}

uint32_t run_in_region(uint32_t (*run)(const Frame&), const Frame& frame) {
  const int threads = thread_limit(team.size);
  if (threads <= 1) return run(frame);
  Crew crew(threads);
  uint32_t faults;
  crew.gather([&](int thread) {
    if (thread) return crew.help_until_closed(thread);
    region = &crew;
    faults = run(frame);
    region = nullptr;
    crew.close();
  });
  return faults;
}

}  // namespace aot
