// Runs loops of every shape from several threads, alone and in regions. Each task must run once.
#include <stdio.h>
#include <unistd.h>

#include <atomic>
#include <thread>
#include <vector>

#include "runtime/threads/threads.h"

namespace {

std::atomic<int> mistakes, tasks_on_workers;
thread_local bool is_caller;

uint32_t count_runs(const aot::Word* arguments, int64_t begin, int64_t end) {
  if (!is_caller) ++tasks_on_workers;
  // Long enough that whoever waits for this chunk stops spinning and sleeps.
  if (arguments[1].integer) usleep(600);
  for (int64_t task = begin; task < end; ++task) ++static_cast<char*>(arguments[0].pointer)[task];
  return begin == 0 ? aot::kOutOfMemory : 0;
}

void run_loop(int64_t turn) {
  std::vector<char> runs(1 + turn * 37 % 300);
  const aot::Word arguments[] = {static_cast<void*>(runs.data()), int64_t{turn % 50 == 0}};
  const uint32_t faults =
      aot::parallel_for(count_runs, arguments, runs.size(), turn % 400 * 2000 + 2000);
  mistakes += faults != aot::kOutOfMemory;
  for (const char count : runs) mistakes += count != 1;
  if (turn % 40 == 0) usleep(2000);
}

uint32_t run_loops(const aot::Frame& frame) {
  for (int step = 0; step < 20; ++step) run_loop(*frame.integers + 7 * step);
  return 5;
}

void call_repeatedly(int caller) {
  is_caller = true;
  for (int64_t turn = caller; turn < 400; ++turn) {
    aot::set_num_threads(2 + turn % 5);
    run_loop(turn);
    aot::Frame frame = {};
    frame.integers = &turn;
    if (turn % 8 == 0) mistakes += aot::run_in_region(run_loops, frame) != 5;
  }
}

}  // namespace

int main() {
  std::thread other(call_repeatedly, 1), third(call_repeatedly, 2);
  call_repeatedly(0);
  other.join();
  third.join();
  printf("mistakes %d, workers %s\n", mistakes.load(), tasks_on_workers ? "helped" : "idle");
}
