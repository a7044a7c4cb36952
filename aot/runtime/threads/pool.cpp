// Our own workers. They start at the first call that needs them, spin briefly between calls, and
// then sleep. One call has them at a time; any other does its work alone.
#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include "runtime/threads/cpus.h"
#include "runtime/threads/threads.h"
#include "runtime/threads/waiting.h"

namespace aot {
namespace {

constexpr size_t kStackBytes = 4 << 20;

enum State : uint32_t { kIdle, kOffered, kRunning, kRunningAndAwaited };

struct alignas(128) Worker {
  uint32_t state;
  uint32_t asleep;
  void (*body)(void*, int);
  void* data;
};

struct Pool {
  bool taken;
  int started;
  uint32_t alarm;               // sleepers wait for this to change
  Worker workers[kMaxThreads];  // by thread number, so the first is unused
} pool;

// So that one system call wakes the workers that a call needs, and few others.
uint32_t group_of(int thread) { return 1u << minimum(thread, 31); }

bool spin_until_is(const uint32_t& word, uint32_t value) {
  return spin_until([&] { return get(word) == value; }, kSpinBetweenCalls);
}

void* serve(void* self) {
  Worker& worker = *static_cast<Worker*>(self);
  const int thread = &worker - pool.workers;
  for (;;) {
    if (!spin_until_is(worker.state, kOffered)) {
      const uint32_t alarm = get(pool.alarm);
      set(worker.asleep, true);
      if (get(worker.state) != kOffered) sleep_while(pool.alarm, alarm, group_of(thread));
      set(worker.asleep, false);
    }
    if (!change(worker.state, kOffered, kRunning)) continue;
    worker.body(worker.data, thread);
    if (set(worker.state, kIdle) == kRunningAndAwaited) wake(worker.state);
  }
}

// Starts as many as the system allows. They block signals, which belong to the program's threads.
void start_workers(int count) {
  cpu_set_t cpus;
  const bool knows_cpus = allowed_cpus(cpus);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  for (pthread_t thread; pool.started < count; ++pool.started) {
    if (pthread_create(&thread, &attributes, serve, &pool.workers[pool.started + 1])) break;
    pthread_setname_np(thread, "aot-worker");
    if (knows_cpus) pthread_setaffinity_np(thread, sizeof cpus, &cpus);
  }
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void finish_with(Worker& worker) {
  if (change(worker.state, kOffered, kIdle) || spin_until_is(worker.state, kIdle)) return;
  change(worker.state, kRunning, kRunningAndAwaited);
  while (get(worker.state) != kIdle) sleep_while(worker.state, kRunningAndAwaited);
}

}  // namespace

void run_on_pool(void (*body)(void*, int), void* data, int threads) {
  if (__atomic_exchange_n(&pool.taken, true, __ATOMIC_ACQUIRE)) return body(data, 0);
  if (pool.started < threads - 1) start_workers(threads - 1);
  const int last = minimum(threads - 1, pool.started);
  uint32_t sleepers = 0;
  for (int thread = 1; thread <= last; ++thread) {
    Worker& worker = pool.workers[thread];
    worker.body = body;
    worker.data = data;
    set(worker.state, kOffered);
    if (get(worker.asleep)) sleepers |= group_of(thread);
  }
  if (sleepers) {
    __atomic_fetch_add(&pool.alarm, 1, __ATOMIC_SEQ_CST);
    wake(pool.alarm, sleepers);
  }
  body(data, 0);
  for (int thread = 1; thread <= last; ++thread) finish_with(pool.workers[thread]);
  __atomic_store_n(&pool.taken, false, __ATOMIC_RELEASE);
}

void forget_pool() {
  // One more than started: the fork may have come while a worker was being started.
  const int last = minimum(pool.started + 1, kMaxThreads - 1);
  for (int thread = 1; thread <= last; ++thread) pool.workers[thread] = {};
  pool.started = 0;
  pool.taken = false;
}

}  // namespace aot
