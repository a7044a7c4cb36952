// Picks the CPU tier. This file is compiled for the baseline, as all of the runtime is.
#include <stdlib.h>
#include <strings.h>
#include <sys/syscall.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "runtime/library/steps.h"

namespace aot {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "amx"};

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
  if (!has(saved, kZmmState) || !has(b, avx512)) return kAvx2;
  constexpr uint32_t kTileState = 0x60000, kAmxBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  return has(saved, kTileState) && has(d, kAmxBf16TileAndInt8) ? kAmx : kAvx512;
}

// Linux saves the tiles only for a process that asks, and may refuse.
bool may_use_tiles() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#else
int best_supported() { return kBaseline; }
bool may_use_tiles() { return false; }
#endif

// Up to the given one, so that a process which is held below AMX never asks for it.
uint32_t usable_tiers(int best) {
  const uint32_t tiers = package.tiers & ((2u << minimum(best, best_supported())) - 1);
  return tiers >> kAmx && !may_use_tiles() ? tiers & ~(1u << kAmx) : tiers;
}

int tier_named(const char* name) {
  for (int tier = kBaseline; tier <= kAmx; ++tier) {
    if (!strcasecmp(name, kNames[tier])) return tier;
  }
  return -1;
}

}  // namespace

int cpu_target() {
  int tier = __atomic_load_n(&chosen, __ATOMIC_RELAXED);
  if (tier >= 0) return tier;
  const char* cap = getenv("AOT_CPU");
  tier = cap && *cap ? tier_named(cap) : kAmx;
  if (tier < 0) {
    fail(AOT_RUNTIME_ERROR, "AOT_CPU is '%s', but must be baseline, avx2, avx512 or amx", cap);
    return -1;
  }
  for (const uint32_t usable = usable_tiers(tier); !(usable >> tier & 1);) --tier;
  __atomic_store_n(&chosen, tier, __ATOMIC_RELAXED);
  return tier;
}

const char* cpu_tier() {
  const int tier = cpu_target();
  return tier < 0 ? nullptr : kNames[tier];
}

const char* usable_cpu_tier(int n) {
  for (int tier = kBaseline; tier <= kAmx; ++tier) {
    if (usable_tiers(tier) >> tier & 1 && !n--) return kNames[tier];
  }
  return nullptr;
}

int set_cpu_tier(const char* name) {
  if (const int tier = tier_named(name); tier >= 0 && usable_tiers(tier) >> tier & 1) {
    __atomic_store_n(&chosen, tier, __ATOMIC_RELAXED);
    return AOT_OK;
  }
  Text usable;
  for (int n = 0; const char* other = usable_cpu_tier(n); ++n) usable.add(n ? ", %s" : "%s", other);
  return fail(AOT_VALUE_ERROR, "'%s' is not a CPU tier that was built and runs here: use one of %s",
              name, usable.get());
}

}  // namespace aot
