// A decoder of raw LZMA with lc=2, lp=0 and pb=0, since a wheel may count on libc alone.
#include "runtime/cuda_unpack.h"

namespace aot::cuda {
namespace {

constexpr int kContextBits = 2;
constexpr int kStates = 12;
constexpr unsigned kFirstStateAfterMatch = 7;

// The chance of a 0, out of 2048.
struct Chance {
  uint16_t of_zero = 1024;
};

class RangeDecoder {
 public:
  RangeDecoder(const char* begin, size_t bytes) : next_(begin), end_(begin + bytes) {
    for (int i = 0; i < 5; ++i) code_ = code_ << 8 | byte();
  }

  unsigned bit(Chance& chance) {
    const uint32_t bound = (range_ >> 11) * chance.of_zero;
    const bool one = code_ >= bound;
    code_ -= one ? bound : 0;
    range_ = one ? range_ - bound : bound;
    chance.of_zero += one ? -(chance.of_zero >> 5) : (2048 - chance.of_zero) >> 5;
    refill();
    return one;
  }

  unsigned even_bits(int count) {
    unsigned value = 0;
    while (count--) {
      range_ >>= 1;
      const bool one = code_ >= range_;
      code_ -= one ? range_ : 0;
      value = value << 1 | one;
      refill();
    }
    return value;
  }

  unsigned high_bit_first(Chance* tree, int count) {
    unsigned node = 1;
    for (int i = 0; i < count; ++i) node = node << 1 | bit(tree[node]);
    return node - (1u << count);
  }

  unsigned low_bit_first(Chance* tree, int count) {
    const unsigned reversed = high_bit_first(tree, count);
    unsigned value = 0;
    for (int i = 0; i < count; ++i) value = value << 1 | (reversed >> i & 1);
    return value;
  }

 private:
  unsigned char byte() { return next_ < end_ ? *next_++ : 0; }

  void refill() {
    if (range_ >> 24) return;
    range_ <<= 8;
    code_ = code_ << 8 | byte();
  }

  const char *next_, *end_;
  uint32_t range_ = ~0u, code_ = 0;
};

struct Lengths {
  Chance is_over_short, is_long, short_tree[8], middle_tree[8], long_tree[256];

  unsigned read(RangeDecoder& in) {
    if (!in.bit(is_over_short)) return 2 + in.high_bit_first(short_tree, 3);
    if (!in.bit(is_long)) return 10 + in.high_bit_first(middle_tree, 3);
    return 18 + in.high_bit_first(long_tree, 8);
  }
};

struct Distances {
  Chance slots[4][64], near_bits[128], last_bits[16];

  size_t read(RangeDecoder& in, unsigned length) {
    const unsigned slot = in.high_bit_first(slots[length < 5 ? length - 2 : 3], 6);
    if (slot < 4) return 1 + slot;
    const int bits = slot / 2 - 1;
    const size_t base = size_t{2 | (slot & 1)} << bits;
    if (slot < 14) return 1 + base + in.low_bit_first(near_bits + base - slot, bits);
    const size_t middle = size_t{in.even_bits(bits - 4)} << 4;
    return 1 + base + middle + in.low_bit_first(last_bits, 4);
  }
};

// After a match, a literal is coded against the byte that would have continued it.
unsigned char read_literal(RangeDecoder& in, Chance* tree, bool agrees, unsigned expected) {
  unsigned node = 1;
  for (int at = 7; at >= 0; --at) {
    const unsigned guess = expected >> at & 1;
    const unsigned bit = in.bit(tree[node + (agrees ? 256 << guess : 0)]);
    agrees = agrees && bit == guess;
    node = node << 1 | bit;
  }
  return static_cast<unsigned char>(node);
}

}  // namespace

bool unpack(const Archive& archive, unsigned char* out) {
  RangeDecoder in(archive.packed, archive.packed_bytes);
  Chance literals[1 << kContextBits][768];
  Chance is_match[kStates], is_repeat[kStates], is_older[3][kStates], is_run[kStates];
  Lengths new_lengths, repeat_lengths;
  Distances distances;
  size_t recent[4] = {1, 1, 1, 1};
  unsigned state = 0;

  for (size_t at = 0; at < archive.bytes;) {
    const bool after_match = state >= kFirstStateAfterMatch;
    if (!in.bit(is_match[state])) {
      Chance* tree = literals[at ? out[at - 1] >> (8 - kContextBits) : 0];
      out[at] = read_literal(in, tree, after_match, after_match ? out[at - recent[0]] : 0);
      ++at;
      state = state < 4 ? 0 : state - (state < 10 ? 3 : 6);
      continue;
    }
    unsigned length = 1;
    int age = 0;
    size_t distance;
    if (in.bit(is_repeat[state])) {
      while (age < 3 && in.bit(is_older[age][state])) ++age;
      if (age || in.bit(is_run[state])) length = repeat_lengths.read(in);
      distance = recent[age];
      state = after_match ? 11 : length == 1 ? 9 : 8;
    } else {
      length = new_lengths.read(in);
      distance = distances.read(in, length);
      age = 3;
      state = after_match ? 10 : 7;
    }
    for (; age > 0; --age) recent[age] = recent[age - 1];
    recent[0] = distance;
    if (distance > at || length > archive.bytes - at) return false;
    for (; length; --length, ++at) out[at] = out[at - distance];
  }
  return true;
}

}  // namespace aot::cuda
