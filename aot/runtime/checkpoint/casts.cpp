// Casts among float dtypes, by way of float32, in loops that the compiler vectorizes.
#include <string.h>

#include "runtime/checkpoint/checkpoint.h"

namespace aot {
namespace {

constexpr uint32_t kInfinity = 0x7F800000, kQuietNan = 0x7FC00000;

template <class To, class From>
To bits_as(From value) {
  To bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

template <class Storage, int kMantissaBits, bool kHasInfinity = true>
struct NarrowFloat {
  using Stored = Storage;
  static constexpr int kSign = 8 * sizeof(Stored) - 1;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kBias = (1 << (kSign - kMantissaBits - 1)) - 1;
  static constexpr uint32_t kNan = (1 << kSign) - 1;
  // The first magnitude that is not finite.
  static constexpr uint32_t kPastLargest =
      kHasInfinity ? kNan >> kMantissaBits << kMantissaBits : kNan;
  // As float32: the difference of the biases, and the smallest normal number.
  static constexpr uint32_t kRebias = (127 - kBias) << 23, kSmallest = kRebias + (1 << 23);
  // Added to a subnormal, this leaves its mantissa in the low bits.
  static constexpr uint32_t kAligner = kSmallest + (kDropped << 23);

  static float widen(Stored stored) {
    if (!kRebias) return bits_as<float>(uint32_t{stored} << kDropped);
    const uint32_t magnitude = stored & kNan;
    const float subnormal = bits_as<float>(kAligner + magnitude) - bits_as<float>(kAligner);
    uint32_t bits = (magnitude << kDropped) + kRebias;
    bits = bits < kSmallest ? bits_as<uint32_t>(subnormal) : bits;
    bits = magnitude >= kPastLargest ? kQuietNan : bits;
    bits = kHasInfinity && magnitude == kPastLargest ? kInfinity : bits;
    return bits_as<float>(bits | uint32_t{stored} >> kSign << 31);
  }

  static Stored narrow(float value) {
    const uint32_t bits = bits_as<uint32_t>(value), magnitude = bits & 0x7FFFFFFF;
    const uint32_t to_even = (1 << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
    const float aligned = bits_as<float>(magnitude) + bits_as<float>(kAligner);
    uint32_t result = (magnitude - kRebias + to_even) >> kDropped;
    result = magnitude < kSmallest ? bits_as<uint32_t>(aligned) - kAligner : result;
    result = result > kPastLargest ? kPastLargest : result;
    result = magnitude > kInfinity ? kNan : result;
    return result | bits >> 31 << kSign;
  }
};

template <class Storage>
struct PlainFloat {
  using Stored = Storage;
  static float widen(Stored stored) { return stored; }
  static Stored narrow(float value) { return value; }
};

template <class Body>
void with_format(DType dtype, Body body) {
  switch (dtype) {
    case DType::float8_e4m3fn:
      return body(NarrowFloat<uint8_t, 3, false>());
    case DType::float8_e5m2:
      return body(NarrowFloat<uint8_t, 2>());
    case DType::float16:
      return body(NarrowFloat<uint16_t, 10>());
    case DType::bfloat16:
      return body(NarrowFloat<uint16_t, 7>());
    case DType::float32:
      return body(PlainFloat<float>());
    default:
      return body(PlainFloat<double>());
  }
}

}  // namespace

bool is_float(DType dtype) { return dtype >= DType::float8_e4m3fn && dtype <= DType::float64; }

void cast(char* target, DType target_dtype, const char* source, DType source_dtype, int64_t count) {
  constexpr int64_t kBlock = 2048;
  float wide[kBlock];
  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t length = minimum(count - start, kBlock);
    with_format(source_dtype, [&](auto format) {
      const auto* from = reinterpret_cast<const typename decltype(format)::Stored*>(source) + start;
      for (int64_t at = 0; at < length; ++at) wide[at] = format.widen(from[at]);
    });
    with_format(target_dtype, [&](auto format) {
      auto* __restrict to = reinterpret_cast<typename decltype(format)::Stored*>(target) + start;
      for (int64_t at = 0; at < length; ++at) to[at] = format.narrow(wide[at]);
    });
  }
}

}  // namespace aot
