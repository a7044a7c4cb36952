#include "runtime/threads/cpus.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "runtime/frame.h"

namespace aot {
namespace {

bool is_binding_asked_for() {
  const char* bind = getenv("OMP_PROC_BIND");
  return (bind && strcasecmp(bind, "false")) || getenv("OMP_PLACES") ||
         getenv("GOMP_CPU_AFFINITY") || getenv("KMP_AFFINITY");
}

// There may be several, since wheels bring their own copies.
struct OpenMpLibraries {
  char* paths[8];
  unsigned count;
};

int note_if_openmp(dl_phdr_info* object, size_t, void* data) {
  auto& [paths, count] = *static_cast<OpenMpLibraries*>(data);
  const char* name = strrchr(object->dlpi_name, '/');
  if (name && (strstr(name, "/libgomp") || strstr(name, "/libomp") || strstr(name, "/libiomp"))) {
    paths[count++] = strdup(object->dlpi_name);
  }
  return count == sizeof paths / sizeof *paths;
}

// OpenMP binds the program's first thread to its first place, and new threads inherit that.
// Any other affinity is the program's own choice, which stands.
void add_places_if_bound(void* openmp, const cpu_set_t& own, cpu_set_t& all) {
  const auto places = reinterpret_cast<int (*)()>(dlsym(openmp, "omp_get_num_places"));
  const auto size = reinterpret_cast<int (*)(int)>(dlsym(openmp, "omp_get_place_num_procs"));
  const auto list = reinterpret_cast<void (*)(int, int*)>(dlsym(openmp, "omp_get_place_proc_ids"));
  const int count = places && size && list ? places() : 0;
  for (int place = 0; place < count && size(place) <= CPU_SETSIZE; ++place) {
    int numbers[CPU_SETSIZE];
    list(place, numbers);
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    for (int at = size(place); at--;) CPU_SET(numbers[at], &cpus);
    if (place == 0 && !CPU_EQUAL(&cpus, &own)) return;
    CPU_OR(&all, &all, &cpus);
  }
}

template <class Visit>
void for_each_line(const char* path, Visit visit) {
  FILE* file = fopen(path, "re");
  if (!file) return;
  char* line = nullptr;
  for (size_t room = 0; getline(&line, &room, file) > 0;) visit(line);
  free(line);
  fclose(file);
}

template <int kCount>
bool split(char* text, const char* separators, char* (&fields)[kCount]) {
  for (char*& field : fields) field = strsep(&text, separators);
  return fields[kCount - 1];
}

bool lists_cpu(const char* names) {
  for (const char* at = names; (at = strstr(at, "cpu")); ++at) {
    if ((at == names || at[-1] == ',') && (!at[3] || at[3] == ',')) return true;
  }
  return false;
}

// The table of mounts writes a space as \040.
void unescape(char* text) {
  for (const char* from = text; (*text = *from++); ++text) {
    if (unsigned code; *text == '\\' && strlen(from) >= 3 && sscanf(from, "%3o", &code) == 1) {
      *text = code;
      from += 3;
    }
  }
}

// In processors, rounded up. Version 2 has "quota period" in one file, and version 1 two files.
int64_t quota_in(const char* folder, bool is_v2) {
  char line[64];
  auto read = [&](const char* name) {
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return read_line(path, line, sizeof line);
  };
  long quota = 0, period = 0;
  if (read(is_v2 ? "cpu.max" : "cpu.cfs_quota_us")) sscanf(line, "%ld %ld", &quota, &period);
  if (!is_v2 && quota > 0 && read("cpu.cfs_period_us")) sscanf(line, "%ld", &period);
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : INT64_MAX;
}

// The least quota from the group up, in each mount that shows the group.
int64_t quota_of(const char* group, bool is_v2) {
  int64_t least = INT64_MAX;
  for_each_line("/proc/self/mountinfo", [&](char* line) {
    // id parent device root mount-point options... - type source options
    char* separator = strstr(line, " - ");
    char *mount[5], *system[3];
    if (!separator || !split(separator + 3, " \n", system) || !split(line, " ", mount)) return;
    if (strcmp(system[0], is_v2 ? "cgroup2" : "cgroup") || !(is_v2 || lists_cpu(system[2]))) return;
    char *root = mount[3], *point = mount[4];
    unescape(root);
    unescape(point);
    const size_t hidden = strcmp(root, "/") ? strlen(root) : 0;
    if (strncmp(group, root, hidden) || (group[hidden] && group[hidden] != '/')) return;
    char folder[PATH_MAX];
    if (snprintf(folder, sizeof folder, "%s%s/", point, group + hidden) >= PATH_MAX) return;
    for (char* end; (end = strrchr(folder, '/')) && end >= folder + strlen(point);) {
      *end = '\0';
      least = minimum(least, quota_in(folder, is_v2));
    }
  });
  return least;
}

}  // namespace

bool allowed_cpus(cpu_set_t& all) {
  if (sched_getaffinity(0, sizeof all, &all)) return false;
  if (CPU_COUNT(&all) >= sysconf(_SC_NPROCESSORS_ONLN) || !is_binding_asked_for()) return true;
  const cpu_set_t own = all;
  OpenMpLibraries libraries = {};
  dl_iterate_phdr(note_if_openmp, &libraries);
  for (char* path : libraries.paths) {
    if (void* openmp = path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : nullptr) {
      add_places_if_bound(openmp, own, all);
      dlclose(openmp);
    }
    free(path);
  }
  return true;
}

int64_t usable_cpu_count() {
  cpu_set_t cpus;
  int64_t count = allowed_cpus(cpus) ? CPU_COUNT(&cpus) : sysconf(_SC_NPROCESSORS_ONLN);
  for_each_line("/proc/self/cgroup", [&](char* line) {
    // number:controllers:path, where version 2 names no controllers.
    strsep(&line, ":");
    const char *controllers = strsep(&line, ":"), *group = strsep(&line, "\n");
    if (!group || !strncmp(group, "/..", 3)) return;  // outside this namespace's mounts
    const bool is_v2 = !*controllers;
    if (is_v2 || lists_cpu(controllers)) count = minimum(count, quota_of(group, is_v2));
  });
  return count;
}

bool read_line(const char* path, char* line, int size) {
  FILE* file = fopen(path, "re");
  if (!file) return false;
  const bool read = fgets(line, size, file);
  fclose(file);
  return read;
}

}  // namespace aot
