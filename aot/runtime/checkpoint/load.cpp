// Makes a set of weights from files or from arrays.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/checkpoint/checkpoint.h"
#include "runtime/library/constants.h"
#include "runtime/library/steps.h"
#include "runtime/loader.h"
#include "runtime/threads/floating_point.h"
#include "runtime/threads/threads.h"

namespace aot {
namespace {

constexpr size_t kAlignment = 64;
// Each thread fills large pages of its own.
constexpr size_t kBytesPerTask = 2 << 20;

const List<Weight>& weights() { return package.constants.weights; }

void close_files(Checkpoint& checkpoint, bool all) {
  for (File* file = checkpoint.files; file; file = file->next) {
    bool is_needed = false;
    for (int at = 0; !all && at < weights().count; ++at) {
      const Source& source = checkpoint.sources[at];
      is_needed |= source.file == file && source.bytes >= kFewestDiscardedBytes;
    }
    if (is_needed || file->descriptor < 0) continue;
    close(file->descriptor);
    file->descriptor = -1;
  }
}

void release(aot_weights* set) {
  if (!set) return;
  release_constants(*set);
  Checkpoint& checkpoint = *set->checkpoint;
  close_files(checkpoint, true);
  while (File* file = checkpoint.files) {
    checkpoint.files = file->next;
    free(file);
  }
  if (checkpoint.memory) munmap(checkpoint.memory, checkpoint.bytes);
  free(set);
}

// Gives each weight its place, and has `fill` put it there.
template <class Fill>
aot_status make_set(const char* prefix, aot_weights** loaded, Fill fill) {
  if (!loaded) return fail(AOT_VALUE_ERROR, "load: the place for the handle is NULL");
  *loaded = nullptr;
  const size_t bytes = sizeof(aot_weights) + sizeof(Checkpoint) + weights().count * sizeof(Source);
  auto* set = static_cast<aot_weights*>(calloc(1, bytes));
  if (!set) return fail(AOT_MEMORY_ERROR, "load: cannot allocate the table of the weights");
  Checkpoint& checkpoint = *reinterpret_cast<Checkpoint*>(set + 1);
  *set = {&package, &checkpoint, nullptr};
  checkpoint = {prefix ? prefix : "", nullptr, reinterpret_cast<Source*>(&checkpoint + 1), nullptr,
                kAlignment};
  for (int at = 0; at < weights().count; ++at) {
    Source& source = checkpoint.sources[at];
    source.start = checkpoint.bytes;
    source.bytes = info(weights()[at].dtype).bytes;
    for (const int64_t extent : weights()[at].shape) source.bytes *= extent;
    checkpoint.bytes += (source.bytes + kAlignment - 1) & -kAlignment;
  }
  const DefaultFloatingPoint floating_point;
  use_team({});
  checkpoint.memory = allocate_pages(checkpoint.bytes);
  if (const aot_status status = checkpoint.memory ? fill(checkpoint) : last_status()) {
    release(set);
    return fail(status, "load: %s", last_error());
  }
  *loaded = set;
  return AOT_OK;
}

aot_status check_all_found(const Checkpoint& checkpoint, const char* where) {
  constexpr int kMostListed = 5;
  Text names;
  int missing = 0;
  for (int at = 0; at < weights().count; ++at) {
    if (checkpoint.sources[at].precedence || missing++ >= kMostListed) continue;
    names.add("%s%s%s", names.empty() ? "" : ", ", checkpoint.prefix, weights()[at].names[0]);
  }
  if (!missing) return AOT_OK;
  if (missing > kMostListed) names.add(" and %d more", missing - kMostListed);
  return fail(AOT_VALUE_ERROR, "%s lacks %s%s", where, names.get(),
              missing == weights().count ? ". If its names begin otherwise, give `prefix`." : "");
}

// Bytes [begin, end) of one weight's copy.
bool read_part(const Checkpoint& checkpoint, int weight, size_t begin, size_t end) {
  const Source& source = checkpoint.sources[weight];
  const DType dtype = weights()[weight].dtype;
  char* copy = checkpoint.memory + source.start;
  if (source.dtype == dtype) {
    const bool ok = read_at(*source.file, copy + begin, end - begin, source.file_offset + begin);
    // Kernels take a bool to be 0 or 1.
    for (size_t at = begin; dtype == DType::bool_ && at < end; ++at) copy[at] = copy[at] != 0;
    return ok;
  }
  alignas(kAlignment) char buffer[64 << 10];
  const int64_t from = info(source.dtype).bytes, to = info(dtype).bytes, last = end / to;
  for (int64_t at = begin / to, count; at < last; at += count) {
    count = minimum(last - at, sizeof buffer / from);
    if (!read_at(*source.file, buffer, count * from, source.file_offset + at * from)) return false;
    cast(copy + at * to, dtype, buffer, source.dtype, count);
  }
  return true;
}

bool has_changed(const File& file) {
  struct stat now;
  const struct stat& then = file.when_opened;
  return fstat(file.descriptor, &now) || now.st_size != then.st_size ||
         now.st_mtim.tv_sec != then.st_mtim.tv_sec || now.st_mtim.tv_nsec != then.st_mtim.tv_nsec;
}

uint32_t read_tasks(const Word* arguments, int64_t first, int64_t last) {
  const auto& checkpoint = *static_cast<const Checkpoint*>(arguments[0].pointer);
  for (int at = 0; at < weights().count; ++at) {
    const Source& source = checkpoint.sources[at];
    const int64_t begin = maximum(first * kBytesPerTask - source.start, 0);
    const int64_t end = minimum(last * kBytesPerTask - source.start, source.bytes);
    if (begin < end && !read_part(checkpoint, at, begin, end)) return kReported;
  }
  return 0;
}

aot_status read_files(Checkpoint& checkpoint, const char* path) {
  if (!path) return fail(AOT_VALUE_ERROR, "the path is NULL");
  if (find_sources(checkpoint, path) || check_all_found(checkpoint, path)) return last_status();
  const int64_t tasks = checkpoint.bytes / kBytesPerTask + 1;
  bool ok = !launch(read_tasks, tasks, checkpoint.bytes / 4, static_cast<void*>(&checkpoint));
  for (File* file = checkpoint.files; file; file = file->next) ok &= !has_changed(*file);
  close_files(checkpoint, false);
  return ok ? AOT_OK : fail(AOT_VALUE_ERROR, "%s changed or failed while it was read", path);
}

aot_status copy_array(const Checkpoint& checkpoint, int weight, const Operand& array) {
  const Source& source = checkpoint.sources[weight];
  const DType dtype = weights()[weight].dtype;
  const int64_t count = source.bytes / info(dtype).bytes;
  char* target = checkpoint.memory + source.start;
  const Owned<char> uncast(array.dtype == dtype ? nullptr : malloc(count * array.itemsize()));
  if (array.dtype != dtype && !uncast.items) {
    return fail(AOT_MEMORY_ERROR, "cannot allocate a copy of %s", weights()[weight].names[0]);
  }
  Copy copy = {
      uncast.items ? uncast.items : target, array.data, array.itemsize(), array.rank, {}, {}, {}};
  for (int64_t dim = array.rank - 1, stride = array.itemsize(); dim >= 0; --dim) {
    copy.shape[dim] = array.shape[dim];
    copy.source_strides[dim] = array.strides[dim];
    copy.target_strides[dim] = stride;
    stride *= array.shape[dim];
  }
  simplify(copy);
  copy_on_cpu(copy);
  if (uncast.items) cast(target, dtype, uncast.items, array.dtype, count);
  return AOT_OK;
}

// Of tied weights the last name counts, as in torch's `load_state_dict`.
aot_status read_array(Checkpoint& checkpoint, int at, FindArray find, void* context) {
  const Weight& weight = weights()[at];
  for (int precedence = weight.names.count; precedence; --precedence) {
    const char* own = weight.names[precedence - 1];
    const Owned<char> name(malloc(strlen(checkpoint.prefix) + strlen(own) + 1));
    if (!name.items) return fail(AOT_MEMORY_ERROR, "cannot allocate a name");
    strcat(strcpy(name.items, checkpoint.prefix), own);
    Operand array;
    const Lookup lookup = find(context, name.items, array);
    if (lookup == Lookup::kFailed) return last_status();
    if (lookup == Lookup::kMissing) continue;
    if (const aot_status status = check_fits(weight, name.items, array)) return status;
    if (array.device != kCpu || !array.data) {
      return fail(AOT_VALUE_ERROR, "%s must be in the CPU's memory", name.items);
    }
    checkpoint.sources[at].precedence = precedence;
    return copy_array(checkpoint, at, array);
  }
  return AOT_OK;
}

aot_status load_file(const char* path, const char* prefix, aot_weights** loaded) {
  return make_set(prefix, loaded, [&](Checkpoint& made) { return read_files(made, path); });
}

aot_status load_arrays(FindArray find, void* context, const char* prefix, aot_weights** loaded) {
  return make_set(prefix, loaded, [&](Checkpoint& made) {
    for (int at = 0; at < weights().count; ++at) {
      if (const aot_status status = read_array(made, at, find, context)) return status;
    }
    return check_all_found(made, "the set of arrays");
  });
}

const char* data(aot_weights& set, int weight) {
  Checkpoint& checkpoint = *set.checkpoint;
  Source& source = checkpoint.sources[weight];
  if (source.is_discarded &&
      (!read_part(checkpoint, weight, 0, source.bytes) || has_changed(*source.file))) {
    fail(AOT_RUNTIME_ERROR, "needs %s again, but %s has changed since `load`; load it again",
         weights()[weight].names[0], source.file->path);
    return nullptr;
  }
  source.is_discarded = false;
  return checkpoint.memory + source.start;
}

void discard(aot_weights& set, int weight) {
  Source& source = set.checkpoint->sources[weight];
  if (!source.file || has_changed(*source.file)) return;
  discard_pages(set.checkpoint->memory + source.start, source.bytes);
  source.is_discarded = true;
}

}  // namespace

aot_status check_fits(const Weight& weight, const char* name, const Operand& found) {
  if (found.dtype != weight.dtype && !(is_float(found.dtype) && is_float(weight.dtype))) {
    return fail(
        AOT_VALUE_ERROR, "%s is %s, but must be %s", name,
        found.dtype == DType::unsupported ? found.unsupported_dtype : info(found.dtype).name,
        is_float(weight.dtype) ? "of a float dtype" : info(weight.dtype).name);
  }
  bool is_same = found.rank == weight.shape.count && found.rank <= AOT_MAX_RANK;
  for (int dim = 0; is_same && dim < found.rank; ++dim) {
    is_same = found.shape[dim] == weight.shape[dim];
  }
  if (is_same) return AOT_OK;
  const bool has_shape = found.rank >= 0 && found.rank <= AOT_MAX_RANK;
  const Text given = has_shape ? Text().add("the shape ").add_shape(found.shape, found.rank)
                               : Text().add("%d dimensions", found.rank);
  return fail(AOT_VALUE_ERROR, "%s has %s, but must have the shape %s", name, given.get(),
              Text().add_shape(weight.shape.items, weight.shape.count).get());
}

aot_status load_tensors(size_t count, const char* const* names, const DLTensor* tensors,
                        const char* prefix, aot_weights** loaded) {
  struct Given {
    size_t count;
    const char* const* names;
    const DLTensor* tensors;
  } given = {names && tensors ? count : 0, names, tensors};
  const FindArray find = [](void* context, const char* name, Operand& array) {
    const auto& [count, names, tensors] = *static_cast<Given*>(context);
    for (size_t at = 0; at < count; ++at) {
      if (!names[at] || strcmp(names[at], name)) continue;
      const char* problem = read_tensor(tensors[at], array);
      if (problem) fail(AOT_VALUE_ERROR, "%s %s", name, problem);
      return problem ? Lookup::kFailed : Lookup::kFound;
    }
    return Lookup::kMissing;
  };
  return load_arrays(find, &given, prefix, loaded);
}

const Loader checkpoint_loader = {load_file, load_arrays, release, data, discard};

}  // namespace aot
