// Whether arrays share bytes. It is exact, so interleaved views of one buffer are disjoint.
#include "runtime/library/steps.h"

namespace aot {
namespace {

// Asks whether a sum of `step * count`, each count from 0 to its `most`, can land in a window.
// That is a knapsack, but ordinary layouts leave one or two counts to try at each level.
class Sums {
 public:
  void add(int64_t step, int64_t most) {
    if (!step || most <= 0) return;
    int at = 0;
    while (at < count_ && terms_[at].step > step) ++at;
    if (at < count_ && terms_[at].step == step) {
      terms_[at].most += most;
      return;
    }
    for (int later = count_++; later > at; --later) terms_[later] = terms_[later - 1];
    terms_[at] = {step, most, 0, 0};
  }

  // Also true if it takes too long to tell.
  bool may_reach(int64_t low, int64_t high) {
    int64_t reach = 0, divisor = 0;
    for (int at = count_ - 1; at >= 0; --at) {
      Term& term = terms_[at];
      term.later_reach = reach;
      reach += term.step * term.most;
      term.divisor = divisor = greatest_common_divisor(term.step, divisor);
    }
    return search(0, low, high);
  }

 private:
  struct Term {
    int64_t step, most;
    int64_t later_reach;  // the largest sum of the smaller steps
    int64_t divisor;      // of this step and the smaller ones
  };

  static int64_t greatest_common_divisor(int64_t a, int64_t b) {
    return b ? greatest_common_divisor(b, a % b) : a;
  }

  bool search(int at, int64_t low, int64_t high) {
    if (at == count_) return low <= 0 && 0 <= high;
    const Term& term = terms_[at];
    if (floor_divide(high, term.divisor) * term.divisor < low) return false;
    const int64_t first = maximum(0, -floor_divide(term.later_reach - low, term.step));
    const int64_t last = minimum(term.most, floor_divide(high, term.step));
    for (int64_t count = first; count <= last; ++count) {
      const int64_t sum = count * term.step;
      if (--patience_ < 0 || search(at + 1, low - sum, high - sum)) return true;
    }
    return false;
  }

  Term terms_[2 * AOT_MAX_RANK];
  int count_ = 0;
  int64_t patience_ = 1 << 22;
};

bool overlap(const Operand& a, const Operand& b) {
  const int64_t distance =
      reinterpret_cast<uintptr_t>(b.data) - reinterpret_cast<uintptr_t>(a.data);
  if (distance >= a.high - b.low || distance <= a.low - b.high) return false;
  // Counting up from a's lowest element and down from b's highest, every step is positive.
  Sums sums;
  for (int dim = 0; dim < a.rank; ++dim) {
    if (a.shape[dim] > 1) sums.add(magnitude(a.strides[dim]), a.shape[dim] - 1);
  }
  for (int dim = 0; dim < b.rank; ++dim) {
    if (b.shape[dim] > 1) sums.add(magnitude(b.strides[dim]), b.shape[dim] - 1);
  }
  const int64_t gap = distance + b.high - b.itemsize() - a.low;
  return sums.may_reach(gap - a.itemsize() + 1, gap + b.itemsize() - 1);
}

// Whether each stride steps over all the dimensions after it, as in any slice of a C array.
bool is_nested(const Operand& array) {
  int64_t span = array.itemsize();
  for (int dim = array.rank - 1; dim >= 0; --dim) {
    if (array.shape[dim] == 1) continue;
    if (magnitude(array.strides[dim]) < span) return false;
    span += magnitude(array.strides[dim]) * (array.shape[dim] - 1);
  }
  return true;
}

bool overlaps_itself(const Operand& array) {
  if (is_nested(array)) return false;
  // Two elements first differ along some dimension, and may go either way along the later ones.
  for (int first = 0; first < array.rank; ++first) {
    if (array.shape[first] == 1) continue;
    Sums sums;
    int64_t middle = -magnitude(array.strides[first]);
    sums.add(-middle, array.shape[first] - 2);
    for (int dim = first + 1; dim < array.rank; ++dim) {
      if (array.shape[dim] == 1) continue;
      sums.add(magnitude(array.strides[dim]), 2 * (array.shape[dim] - 1));
      middle += magnitude(array.strides[dim]) * (array.shape[dim] - 1);
    }
    if (sums.may_reach(middle - array.itemsize() + 1, middle + array.itemsize() - 1)) return true;
  }
  return false;
}

bool are_same(const Operand& a, const Operand& b) {
  bool same = a.data == b.data && a.dtype == b.dtype && a.rank == b.rank;
  for (int dim = 0; same && dim < a.rank; ++dim) {
    same = a.shape[dim] == b.shape[dim] && (a.shape[dim] == 1 || a.strides[dim] == b.strides[dim]);
  }
  return same;
}

bool may_alias(const Call& call, int written, int other) {
  if (call.op->operands[other].written) return false;
  for (const Alias& alias : call.binding->aliases) {
    if (alias.written == written && alias.argument == other) return true;
  }
  return false;
}

}  // namespace

aot_status check_overlaps(const Call& call) {
  for (const ArraySlot& slot : call.binding->arrays) {
    const int at = slot.operand;
    const Operand& target = call.operands[at];
    if (!call.op->operands[at].written || target.fresh) continue;
    const char* name = name_of(call, at);
    if (target.read_only) {
      return fail(AOT_VALUE_ERROR, "%s is written, but is read-only; pass a writable array", name);
    }
    if (!target.elements) continue;
    if (overlaps_itself(target)) {
      return fail(AOT_VALUE_ERROR,
                  "%s is written, but its elements overlap, as in a broadcast view; pass a copy",
                  name);
    }
    for (const ArraySlot& other_slot : call.binding->arrays) {
      const int other = other_slot.operand;
      const Operand& array = call.operands[other];
      if (other == at || array.fresh || !array.elements) continue;
      if (!are_same(target, array)) {
        if (!overlap(target, array)) continue;
        return fail(AOT_VALUE_ERROR, "%s is written, but overlaps %s; pass separate arrays", name,
                    name_of(call, other));
      }
      if (may_alias(call, at, other)) continue;
      return fail(AOT_VALUE_ERROR,
                  "%s is the same array as %s, an overlap that this op cannot work in place on; "
                  "pass separate arrays",
                  name, name_of(call, other));
    }
  }
  return AOT_OK;
}

}  // namespace aot
