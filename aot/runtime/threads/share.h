// One thread's part of a loop. All that starts and ends it lies in one cache line, so a barrier
// between two kernels costs a thread about as much as two misses do.
#pragma once

#include "runtime/frame.h"
#include "runtime/threads/failure.h"
#include "runtime/threads/waiting.h"

namespace aot {

inline constexpr int kMostChunksPerThread = 64;

struct Loop {
  Tasks tasks;
  const Word* arguments;
  int64_t count;
  int chunks;
  int threads;

  int first_chunk_of(int thread) const { return chunks * thread / threads; }

  int64_t start_of(int64_t chunk) const {
    return count / chunks * chunk + count % chunks * chunk / chunks;
  }
};

// Its owner works from the front, so that from call to call it finds the same data in its cache.
// A thread that has run out takes from the back of the others', so none waits for one that is late.
class alignas(64) Share {
 public:
  void clear() { state_ = 0; }

  // Only while no chunk is left or running.
  void assign(const Loop& loop, int thread) {
    loop_ = loop;
    first_chunk_ = loop.first_chunk_of(thread);
    announce((loop.first_chunk_of(thread + 1) - first_chunk_) * kBack);
  }

  void close() { announce(kClosed); }

  // Runs chunks until none is left. Returns how many threads their loop has, or 0 if it ran none.
  int work(bool is_owner, Failure& failure) {
    int threads = 0;
    for (int chunk; (chunk = take(is_owner)) >= 0; finish()) {
      // While a chunk is running, the loop stays.
      chunk += first_chunk_;
      threads = loop_.threads;
      const int64_t begin = loop_.start_of(chunk), end = loop_.start_of(chunk + 1);
      if (const uint32_t found = loop_.tasks(loop_.arguments, begin, end)) {
        failure.add(found, begin);
      }
    }
    return threads;
  }

  // Returns false once it is closed.
  bool wait_for_chunks() {
    return !(wait_until([](uint32_t state) { return has_chunks(state) || state & kClosed; }) &
             kClosed);
  }

  bool is_finished() const { return !field(get(state_), kRunning); }

  void wait_until_finished() {
    wait_until([](uint32_t state) { return !field(state, kRunning); });
  }

 private:
  // The state is three counts of chunks, in a byte each, and two flags.
  static constexpr uint32_t kFront = 1, kBack = 1 << 8, kRunning = 1 << 16;
  static constexpr uint32_t kClosed = 1 << 24, kHasSleeper = 1 << 25;

  static int field(uint32_t state, uint32_t unit) { return state / unit & 0xFF; }
  static bool has_chunks(uint32_t state) { return field(state, kFront) != field(state, kBack); }

  void announce(uint32_t state) {
    if (set(state_, state) & kHasSleeper) wake(state_);
  }

  // Returns a chunk, or -1.
  int take(bool from_front) {
    for (uint32_t state; has_chunks(state = get(state_));) {
      if (change(state_, state, kRunning + (from_front ? state + kFront : state - kBack))) {
        return from_front ? field(state, kFront) : field(state, kBack) - 1;
      }
    }
    return -1;
  }

  void finish() {
    if (__atomic_fetch_sub(&state_, kRunning, __ATOMIC_SEQ_CST) & kHasSleeper) wake(state_);
  }

  template <class Condition>
  uint32_t wait_until(Condition holds) {
    uint32_t state;
    if (spin_until([&] { return holds(state = get(state_)); })) return state;
    while (!holds(state = get(state_))) {
      if (change(state_, state, state | kHasSleeper)) sleep_while(state_, state | kHasSleeper);
    }
    return state;
  }

  uint32_t state_;
  int first_chunk_;
  Loop loop_;
};

}  // namespace aot
