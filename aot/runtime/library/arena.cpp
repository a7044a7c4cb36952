// The memory of a call's temporaries. A large arena is kept for later calls, since the system
// would clear each of its pages anew, which takes longer than most kernels do.
#include "runtime/library/arena.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "runtime/library/constants.h"

namespace aot {
namespace {

constexpr size_t kFewestKeptBytes = 128 << 10, kMostKeptBytes = 256 << 20;
constexpr size_t kLargePage = 2 << 20;

// One for each of a few calls at once.
Arena::Header* spares[4];

}  // namespace

struct alignas(kWorkspaceAlignment) Arena::Header {
  size_t bytes;
};

Arena::Arena(size_t bytes) {
  if (bytes < kFewestKeptBytes) {
    memory_ = malloc(bytes);
    return;
  }
  for (Header*& spare : spares) {
    if ((header_ = __atomic_exchange_n(&spare, nullptr, __ATOMIC_ACQUIRE))) break;
  }
  bytes += sizeof(Header);
  if (!header_ || header_->bytes < bytes) {
    if (header_) munmap(header_, header_->bytes);
    bytes = (bytes + kLargePage - 1) & -kLargePage;
    if (!(header_ = reinterpret_cast<Header*>(allocate_pages(bytes)))) return;
    header_->bytes = bytes;
  }
  memory_ = header_ + 1;
}

Arena::~Arena() {
  if (!header_) {
    free(memory_);
    return;
  }
  for (Header*& spare : spares) {
    Header* empty = nullptr;
    if (header_->bytes <= kMostKeptBytes &&
        __atomic_compare_exchange_n(&spare, &empty, header_, false, __ATOMIC_RELEASE,
                                    __ATOMIC_RELAXED)) {
      return;
    }
  }
  munmap(header_, header_->bytes);
}

}  // namespace aot
