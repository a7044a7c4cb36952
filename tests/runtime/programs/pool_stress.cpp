// Runs loops of every shape on the pool from several threads, and checks that each task ran once.
#include <stdio.h>
#include <unistd.h>

#include <atomic>
#include <thread>
#include <vector>

#include "runtime/call.h"

namespace {

std::atomic<int> mistakes, tasks_on_workers;
thread_local bool is_caller;

uint32_t count_runs(const aot::Word* arguments, int64_t begin, int64_t end) {
  if (!is_caller) ++tasks_on_workers;
  // Long enough that whoever waits for this chunk stops spinning and sleeps.
  if (arguments[1].integer) usleep(600);
  for (int64_t task = begin; task < end; ++task) ++static_cast<char*>(arguments[0].pointer)[task];
  return begin == 0 ? aot::kIndexOutOfRange : 0;
}

void call_repeatedly(int caller) {
  is_caller = true;
  for (int turn = 0; turn < 400; ++turn) {
    std::vector<char> runs(1 + (turn * 37 + caller) % 300);
    aot::set_num_threads(2 + turn % 5);
    const aot::Word arguments[] = {static_cast<void*>(runs.data()), int64_t{turn % 50 == 0}};
    const uint32_t faults =
        aot::parallel_for(count_runs, arguments, runs.size(), turn * 2000 + 20000);
    mistakes += faults != aot::kIndexOutOfRange;
    for (const char count : runs) mistakes += count != 1;
    if (turn % 40 == 0) usleep(2000);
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
