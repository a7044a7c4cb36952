// Each thread's own memory for kernels. It is kept between calls, so that they fault in no pages.
#include <pthread.h>
#include <stdlib.h>

#include "runtime/frame.h"

namespace aot {
namespace {

constexpr size_t kPageBytes = 4096;
// More than this is given back once a kernel asks for less than a quarter of it.
constexpr size_t kMostKeptBytes = 16 << 20;

pthread_once_t key_made = PTHREAD_ONCE_INIT;
pthread_key_t freed_at_exit;

struct Memory {
  char* data;
  size_t size;
};
thread_local Memory memory;

void release(void*) {
  free(memory.data);
  memory = {};
}

}  // namespace

char* thread_memory(int64_t bytes) {
  const size_t size = (static_cast<size_t>(bytes) / kPageBytes + 1) * kPageBytes;
  Memory& own = memory;
  if (size > own.size || (own.size > kMostKeptBytes && size < own.size / 4)) {
    pthread_once(&key_made, [] { pthread_key_create(&freed_at_exit, release); });
    free(own.data);
    own.data = static_cast<char*>(aligned_alloc(kPageBytes, size));
    own.size = own.data ? size : 0;
    pthread_setspecific(freed_at_exit, own.data);
  }
  return own.data;
}

}  // namespace aot
