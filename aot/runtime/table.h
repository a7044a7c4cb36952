// What the host stage says about each op. The runtime does the rest from these tables.
#pragma once

#include "aot/abi.h"
#include "runtime/frame.h"

#define AOT_EXPORT extern "C" __attribute__((visibility("default")))

namespace aot {

// The host stage refuses an op that is past these.
inline constexpr int kMaxOperands = 250;
inline constexpr int kMaxIntegers = 64;

template <class T>
struct List {
  const T* items;
  int count;

  const T* begin() const { return items; }
  const T* end() const { return items + count; }
  const T& operator[](int at) const { return items[at]; }
};

enum class DType : uint8_t {
  bool_,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  float8_e4m3fn,
  float8_e5m2,
  float16,
  bfloat16,
  float32,
  float64,
  unsupported,
};

// A call's integers begin with the product of its `...` and that product's three parts.
inline constexpr int kLeading = 0;
inline constexpr int kLeadingParts = 3;

// A function of the call's integers, which gives kOverflow if it cannot be computed.
using Formula = int64_t (*)(const int64_t* integers);
using Condition = bool (*)(const int64_t* integers);
inline constexpr int64_t kOverflow = INT64_MIN;

// How an extent such as `H*D` tells one size, once the others in it are known.
struct Solution {
  int size;
  uint64_t needs;  // those others, as bits
  Formula scale;
  Formula offset;
};

// `scale * integers[size] + offset`, which can bind that size; or else a formula.
struct Dimension {
  const char* text;
  int size;
  int64_t scale;
  int64_t offset;
  Formula formula;
  List<Solution> solutions;
  bool may_broadcast;
};

struct Shape {
  int rank;     // with a `...` as one
  int leading;  // where the `...` stands, or -1
  const Dimension* dimensions;
  bool has_solutions;
};

enum class Kind : uint8_t { kArray, kReal, kInteger, kBool, kChoice };

// An op's operands are its parameters, then its results.
struct Parameter {
  const char* name;
  Kind kind;
  bool optional;
  bool written;
  int integer;   // where an integer's value goes
  bool is_size;  // for `int=W`
  int choice_count;
};

// Part of a variant's key: an array's DType, the index of a bool or a choice, or else 0.
inline constexpr uint8_t kAbsent = 255;

struct ArraySlot {
  int operand;
  int dense_rank;
  // For each dimension in the frame: the integer along which the plan's slices are independent,
  // or -1. The dimension may exceed that integer by a margin, which each slice then keeps.
  const int8_t* separable_sizes;
  // The last dimension is so many times its integer. A slice takes the same part of each piece.
  int pieces;
  // Whether CPU code above the baseline also takes it with its last two dimensions swapped.
  bool may_be_transposed;
};

// One that `load` replaces.
struct Weight {
  List<const char*> names;  // in the order of the module's state_dict; tied weights have several
  DType dtype;
  List<int64_t> shape;
};

struct WeightName {
  const char* text;
  int weight;
  int precedence;  // from 1; where a checkpoint has several names of a weight, the highest counts
};

// A captured tensor, or one that code derives from other constants.
struct Constant {
  size_t bytes;
  int64_t offset;  // in the data file, or -1
  int weight;      // its position among those that `load` replaces, or -1
  // Runs on the CPU. Its one array is the result, and its constants are the inputs.
  const Code* code;
  List<int> inputs;
};

struct Loader;

struct Constants {
  List<Constant> items;
  int executable_count;
  const char* file_name;  // of the data file, or null
  const char* file_header;
  // The rest is for [tool.aot.weights].
  const Loader* loader;
  List<Weight> weights;
  List<WeightName> weight_names;  // sorted
};

// Code, with the constants that it reads.
struct Executable {
  const Code* code;
  List<int> constants;  // positions among the package's
  int number;           // of that list
  int64_t constant_bytes;
};

struct Alias {
  int written;
  int argument;
};

// How to fill a Frame for one plan.
struct Binding {
  List<uint8_t> integers;  // positions among the call's integers
  List<uint8_t> reals;     // operands
  List<ArraySlot> arrays;
  List<Alias> aliases;
  Formula temporary_bytes;  // null if there are none; only to catch an overflow
  bool calls_externs;
  int steps;
  bool has_loops;
};

enum Target { kBaseline, kAvx2, kAvx512, kAmx, kCuda, kTargetCount };

struct Requirement {
  const char* text;
  uint64_t integers;  // those that it mentions, as bits
  Condition holds;
};

// An `int` index that is out of range.
struct BadIndex {
  Condition is_the_cause;
  const char* text;
  Formula value;
  Formula extent;
  uint64_t integers;  // those that explain the two, as bits
};

// Why a call fits no variant: the first index that is bad, or else the first need that fails.
struct Refusal {
  List<BadIndex> indices;
  List<Requirement> needs;
};

struct Variant {
  const uint8_t* key;          // for each operand
  const Shape* const* shapes;  // for each operand that is a present array
  Condition applies;           // null for always
  const Refusal* refusal;      // on the last variant of its key
  List<Requirement> ranges;    // of the integers that the function computes
  const Binding* cpu;
  const Binding* gpu;
  Executable executables[kTargetCount];
};

// An integer that tells a call's form: an extent as it was given, or the rank of the `...`.
// Or else one that tells its GPU, and that is 0 on the CPU.
inline constexpr int kOfTheGpu = -2;
struct Reading {
  int integer;
  int operand;  // -1 for the `...`, or kOfTheGpu
  int dim;      // -1 for its rank; for the GPU, what `Gpu::property` is asked
};

struct Op {
  const char* name;
  List<Parameter> operands;
  int parameter_count;
  bool returns_tuple;
  List<const char*> integer_names;
  List<Reading> readings;
  List<Requirement> requirements;
  List<Variant> variants;
  int most_arrays;  // in any of its frames
  // Whether its last result is a report on sizes that depend on data: trace/counted/extents.py.
  bool has_report;
};

struct Gpu;

struct Package {
  List<const Op*> ops;
  uint32_t tiers;  // the CPU targets that were built, as bits
  const Gpu* gpu;  // null without GPU code
  Constants constants;
};

extern const Package package;

}  // namespace aot
