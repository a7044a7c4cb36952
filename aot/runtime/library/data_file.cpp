// The file beside the library that holds its captured tensors, and memory for copies of them.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/error.h"
#include "runtime/library/constants.h"

namespace aot {
namespace {

struct Header {
  char magic[16];
  uint64_t format;
  uint64_t file_bytes;
  char hash[32];
};

constexpr uintptr_t kLargePage = 2 << 20;

pthread_once_t opened = PTHREAD_ONCE_INIT;
char path[PATH_MAX + NAME_MAX + 1];
const char* mapping;
const char* problem;

const char* map(int file) {
  Header expected, found;
  memcpy(&expected, package.constants.file_header, sizeof expected);
  struct stat status;
  if (fstat(file, &status) || pread(file, &found, sizeof found, 0) != sizeof found ||
      memcmp(found.magic, expected.magic, sizeof found.magic)) {
    return "it is not a file of aotwheel's";
  }
  if (found.format != expected.format) return "another version of aotwheel wrote it";
  if (memcmp(&found, &expected, sizeof found)) return "it is from another build of the library";
  if (uint64_t(status.st_size) != expected.file_bytes) return "it is truncated or damaged";
  void* memory = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
  if (memory == MAP_FAILED) return strerror(errno);
  mapping = static_cast<const char*>(memory);
  return nullptr;
}

void open_data_file() {
  Dl_info library;
  if (!dladdr(&package, &library) || !realpath(library.dli_fname, path)) strcpy(path, "./");
  snprintf(strrchr(path, '/') + 1, NAME_MAX + 1, "%s", package.constants.file_name);
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  problem = file < 0 ? strerror(errno) : map(file);
  if (file >= 0) close(file);
}

// At once, since the working folder may change, and an installer may replace the file.
[[gnu::constructor]] void open_early() {
  if (package.constants.file_name) pthread_once(&opened, open_data_file);
}

}  // namespace

const char* data_file() {
  pthread_once(&opened, open_data_file);
  if (problem) {
    fail(AOT_RUNTIME_ERROR, "cannot use %s: %s. Install it again, beside the library.", path,
         problem);
  }
  return mapping;
}

char* allocate_pages(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    return fail(AOT_MEMORY_ERROR, "cannot allocate %zu bytes", bytes), nullptr;
  }
  if (bytes >= kLargePage) madvise(memory, bytes, MADV_HUGEPAGE);
  return static_cast<char*>(memory);
}

void discard_pages(const char* start, size_t bytes) {
  const uintptr_t page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + page - 1) & -page, end = (address + bytes) & -page;
  if (first >= end) return;
  // Or the kernel would fill the gap again, to make a large page.
  madvise(reinterpret_cast<void*>(first), end - first, MADV_NOHUGEPAGE);
  madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

}  // namespace aot
