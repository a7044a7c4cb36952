// Picks the CPU tier. This file is compiled for the baseline, as all of the runtime is.
#include <stdlib.h>
#include <strings.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "runtime/library/steps.h"

namespace aot {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};

int chosen = -1;

#if defined(__x86_64__)
// What each tier's compiler flags imply. The OS must also save the registers.
int best_supported() {
  auto has = [](uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; };
  uint32_t a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) ||
      !has(c, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_AVX | bit_FMA |
                  bit_F16C | bit_OSXSAVE)) {
    return kBaseline;
  }
  constexpr uint32_t kYmmState = 0x06, kZmmState = 0xe6;
  uint32_t saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has(saved, kYmmState) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) {
    return kBaseline;
  }
  const uint32_t avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  return has(saved, kZmmState) && has(b, avx512) ? kAvx512 : kAvx2;
}
#else
int best_supported() { return kBaseline; }
#endif

uint32_t usable_tiers() { return package.tiers & ((2u << best_supported()) - 1); }

int tier_named(const char* name) {
  for (int tier = kBaseline; tier <= kAvx512; ++tier) {
    if (!strcasecmp(name, kNames[tier])) return tier;
  }
  return -1;
}

}  // namespace

int cpu_target() {
  int tier = __atomic_load_n(&chosen, __ATOMIC_RELAXED);
  if (tier >= 0) return tier;
  const char* cap = getenv("AOT_CPU");
  tier = cap && *cap ? tier_named(cap) : kAvx512;
  if (tier < 0) {
    fail(AOT_RUNTIME_ERROR, "AOT_CPU is '%s', but must be baseline, avx2 or avx512", cap);
    return -1;
  }
  for (const uint32_t usable = usable_tiers(); !(usable >> tier & 1);) --tier;
  __atomic_store_n(&chosen, tier, __ATOMIC_RELAXED);
  return tier;
}

const char* cpu_tier() {
  const int tier = cpu_target();
  return tier < 0 ? nullptr : kNames[tier];
}

const char* usable_cpu_tier(int n) {
  const uint32_t usable = usable_tiers();
  for (int tier = kBaseline; tier <= kAvx512; ++tier) {
    if (usable >> tier & 1 && !n--) return kNames[tier];
  }
  return nullptr;
}

int set_cpu_tier(const char* name) {
  if (const int tier = tier_named(name); tier >= 0 && usable_tiers() >> tier & 1) {
    __atomic_store_n(&chosen, tier, __ATOMIC_RELAXED);
    return AOT_OK;
  }
  Text usable;
  for (int n = 0; const char* other = usable_cpu_tier(n); ++n) usable.add(n ? ", %s" : "%s", other);
  return fail(AOT_VALUE_ERROR, "'%s' is not a CPU tier that was built and runs here: use one of %s",
              name, usable.get());
}

}  // namespace aot
