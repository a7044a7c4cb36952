// Runs the static constructors of authors' externs, but only for the tiers that can run here.
#include <string.h>

#include "runtime/call.h"

using Constructor = void (*)();

// The linker defines these bounds for each section that exists.
extern "C" {
[[gnu::weak, gnu::visibility("hidden")]] extern const Constructor __start_aot_avx2_constructors[];
[[gnu::weak, gnu::visibility("hidden")]] extern const Constructor __stop_aot_avx2_constructors[];
[[gnu::weak, gnu::visibility("hidden")]] extern const Constructor __start_aot_avx512_constructors[];
[[gnu::weak, gnu::visibility("hidden")]] extern const Constructor __stop_aot_avx512_constructors[];
}

namespace {

void construct(const char* tier, const Constructor* begin, const Constructor* end) {
  for (int n = 0; const char* usable = aot::usable_cpu_tier(n); ++n) {
    if (strcmp(usable, tier) != 0) continue;
    for (const Constructor* each = begin; each != end; ++each) (*each)();
  }
}

[[gnu::constructor]] void construct_usable_tiers() {
  construct("avx2", __start_aot_avx2_constructors, __stop_aot_avx2_constructors);
  construct("avx512", __start_aot_avx512_constructors, __stop_aot_avx512_constructors);
}

}  // namespace
