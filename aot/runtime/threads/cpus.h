// The processors that this process may use.
#pragma once

#include <sched.h>
#include <stdint.h>

namespace aot {

// The calling thread's affinity, or what it was before OpenMP bound the thread to one place.
bool allowed_cpus(cpu_set_t&);

// How many of those the quotas of the process's cgroups, and of their ancestors, can keep busy.
int64_t usable_cpu_count();

// Reads the first line of a small file.
bool read_line(const char* path, char* line, int size);

}  // namespace aot
