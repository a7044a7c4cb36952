// Finds the package's weights in safetensors files, and trusts nothing that those say.
//
// A file is the length of its header in 8 bytes, the header in JSON, and then the tensors' bytes.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/json.h"
#include "runtime/error.h"

namespace aot {
namespace {

// The format's own limit.
constexpr int64_t kMostHeaderBytes = 100'000'000;
constexpr const char* kDTypeNames[kDTypeCount] = {
    "BOOL", "I8",      "I16",     "I32", "I64",  "U8",  "U16",
    "U32",  "F8_E4M3", "F8_E5M2", "F16", "BF16", "F32", "F64",
};

constexpr const char* kUsualNames[] = {"model.safetensors", "model.safetensors.index.json"};

struct Signature {
  const char* start;
  const char* meaning;
};
constexpr Signature kOtherFormats[] = {
    {"PK\3\4", "it is a zip archive, as from torch.save; convert it, or pass its dict of arrays"},
    {"GGUF", "it is a GGUF file"},
    {"version ", "it is a Git LFS pointer; fetch the file with `git lfs pull`"},
};

bool ends_with(const char* text, const char* end) {
  return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

aot_status damaged(const File& file, const char* problem) {
  return fail(AOT_VALUE_ERROR, "%s is damaged: %s", file.path, problem);
}

aot_status out_of_memory() { return fail(AOT_MEMORY_ERROR, "cannot allocate a file's header"); }

// The position among the package's names, or -1.
int find_name(const Checkpoint& checkpoint, const char* key) {
  const List<WeightName> names = package.constants.weight_names;
  const size_t skipped = strlen(checkpoint.prefix);
  if (strncmp(key, checkpoint.prefix, skipped)) return -1;
  for (int low = 0, high = names.count; low < high;) {
    const int middle = (low + high) / 2, order = strcmp(key + skipped, names[middle].text);
    if (!order) return middle;
    order < 0 ? high = middle : low = middle + 1;
  }
  return -1;
}

// Returns null with the error set. The checkpoint owns the file.
File* open_file(Checkpoint& checkpoint, const char* path) {
  auto* file = static_cast<File*>(calloc(1, sizeof(File) + strlen(path) + 1));
  if (!file) return out_of_memory(), nullptr;
  file->path = strcpy(reinterpret_cast<char*>(file + 1), path);
  file->next = checkpoint.files;
  checkpoint.files = file;
  // Without blocking, or a pipe would wait for its writer.
  file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  const bool is_open = file->descriptor >= 0 && !fstat(file->descriptor, &file->when_opened);
  if (is_open && S_ISREG(file->when_opened.st_mode)) return file;
  fail(AOT_VALUE_ERROR, "cannot read %s: %s", path, is_open ? "it is no file" : strerror(errno));
  return nullptr;
}

struct Entry {
  Operand tensor;
  int64_t begin, end;
};

// Whether it has every field. Nothing is known yet about their values.
bool read_entry(Json& json, Entry& entry) {
  Operand& tensor = entry.tensor;
  bool has_dtype = false, has_shape = false;
  int offsets = 0;
  const char* key;
  for (bool first = true; json.member(first, key);) {
    bool first_number = true;
    if (!strcmp(key, "dtype")) {
      const char* name = json.string();
      int at = 0;
      while (at < kDTypeCount && strcmp(name, kDTypeNames[at])) ++at;
      tensor.dtype = DType(at);
      snprintf(tensor.unsupported_dtype, sizeof tensor.unsupported_dtype, "%s", name);
      has_dtype = true;
    } else if (!strcmp(key, "shape")) {
      for (tensor.rank = 0; json.element(first_number); ++tensor.rank) {
        tensor.shape[minimum(tensor.rank, AOT_MAX_RANK - 1)] = json.count();
      }
      has_shape = true;
    } else if (!strcmp(key, "data_offsets")) {
      while (json.element(first_number)) (offsets++ ? entry.end : entry.begin) = json.count();
    } else {
      json.skip_value();
    }
  }
  return json.ok() && has_dtype && has_shape && offsets == 2 && entry.begin <= entry.end;
}

aot_status take(Checkpoint& checkpoint, File& file, const char* key, const WeightName& name,
                const Entry& entry, int64_t data_start) {
  const Weight& weight = package.constants.weights[name.weight];
  if (const aot_status status = check_fits(weight, key, entry.tensor)) return status;
  Source& source = checkpoint.sources[name.weight];
  const int64_t bytes = source.bytes / info(weight.dtype).bytes * entry.tensor.itemsize();
  if (entry.end - entry.begin != bytes) {
    return fail(AOT_VALUE_ERROR, "%s is damaged: %s has %ld bytes, but its shape needs %ld",
                file.path, key, entry.end - entry.begin, bytes);
  }
  if (name.precedence == source.precedence) {
    return fail(AOT_VALUE_ERROR, "%s is damaged: it has %s twice", file.path, key);
  }
  if (name.precedence > source.precedence) {
    source.file = &file;
    source.precedence = name.precedence;
    source.dtype = entry.tensor.dtype;
    source.file_offset = data_start + entry.begin;
  }
  return AOT_OK;
}

aot_status read_header_length(const File& file, int64_t& length) {
  char start[sizeof length + 1] = {};
  const bool has_start = read_at(file, start, sizeof start, 0);
  memcpy(&length, start, sizeof length);
  if (has_start && start[sizeof length] == '{' && length > 0 && length <= kMostHeaderBytes) {
    const bool is_whole = length <= file.when_opened.st_size - int64_t{sizeof length};
    return is_whole ? AOT_OK : damaged(file, "it is truncated, and ends inside its header");
  }
  const char* meaning = has_start ? "it does not begin with a header" : "it is too short";
  for (const Signature& other : kOtherFormats) {
    if (!strncmp(start, other.start, strlen(other.start))) meaning = other.meaning;
  }
  return fail(AOT_VALUE_ERROR, "%s is not a safetensors file: %s", file.path, meaning);
}

// With `shards`, which has a file's name for each of the package's names, only those of `shard`.
aot_status read_tensors(Checkpoint& checkpoint, const char* path,
                        const char* const* shards = nullptr, const char* shard = nullptr) {
  File* file = open_file(checkpoint, path);
  int64_t length;
  if (!file || read_header_length(*file, length)) return last_status();
  const Owned<char> text(malloc(length));
  if (!text.items) return out_of_memory();
  if (!read_at(*file, text.items, length, sizeof length)) return damaged(*file, "a read fails");
  const int64_t data_start = sizeof length + length;
  const int64_t data_bytes = file->when_opened.st_size - data_start;
  int64_t unclaimed = data_bytes;
  Json json(text.items, length);
  const char* key;
  for (bool first = true; json.member(first, key);) {
    Entry entry;
    if (!strcmp(key, "__metadata__")) {
      json.skip_value();
      continue;
    }
    if (!read_entry(json, entry)) {
      return fail(AOT_VALUE_ERROR, "%s is damaged: its header's entry for %s is not valid", path,
                  key);
    }
    if (entry.end > data_bytes) {
      return fail(AOT_VALUE_ERROR, "%s is truncated or damaged: %s lies past its end", path, key);
    }
    unclaimed = maximum(unclaimed - (entry.end - entry.begin), -1);
    const int at = find_name(checkpoint, key);
    if (at < 0 || (shards && shards[at] != shard)) continue;
    const WeightName& name = package.constants.weight_names[at];
    if (take(checkpoint, *file, key, name, entry, data_start)) return last_status();
  }
  if (!json.is_complete()) return damaged(*file, "its header is not valid JSON");
  return unclaimed ? damaged(*file, "its tensors do not add up to its size") : AOT_OK;
}

// Its `weight_map` gives each tensor's file, which lies beside it.
aot_status read_index(Checkpoint& checkpoint, const char* path) {
  const File* file = open_file(checkpoint, path);
  if (!file) return last_status();
  const int64_t length = minimum(file->when_opened.st_size, kMostHeaderBytes);
  const int count = package.constants.weight_names.count;
  const Owned<char> text(malloc(length + 1));
  const Owned<const char*> shards(calloc(2 * count + 1, sizeof(char*)));
  if (!text.items || !shards.items) return out_of_memory();
  if (!read_at(*file, text.items, length, 0)) return damaged(*file, "a read fails");
  const char** const distinct = shards.items + count;
  Json json(text.items, length);
  bool has_map = false;
  const char* key;
  for (bool first = true; json.member(first, key);) {
    if (strcmp(key, "weight_map")) {
      json.skip_value();
      continue;
    }
    has_map = true;
    for (bool first_tensor = true; json.member(first_tensor, key);) {
      const char* shard = json.string();
      const int at = find_name(checkpoint, key);
      if (at < 0 || shards.items[at]) continue;
      if (strchr(shard, '/')) return damaged(*file, "it names a shard in another folder");
      const char** place = distinct;
      while (*place && strcmp(*place, shard)) ++place;
      shards.items[at] = *place = *place ? *place : shard;
    }
  }
  if (!json.is_complete() || !has_map) return damaged(*file, "it is no JSON with a weight_map");
  const int folder = strrchr(path, '/') ? strrchr(path, '/') + 1 - path : 0;
  for (const char** shard = distinct; *shard; ++shard) {
    char beside[PATH_MAX + 1];
    snprintf(beside, sizeof beside, "%.*s%s", folder, path, *shard);
    if (read_tensors(checkpoint, beside, shards.items, *shard)) return last_status();
  }
  return AOT_OK;
}

aot_status read_file(Checkpoint& checkpoint, const char* path) {
  return ends_with(path, ".json") ? read_index(checkpoint, path) : read_tensors(checkpoint, path);
}

// Returns how many of the folder's files have that ending, and the path of one.
int find_files(const char* folder, const char* ending, char (&path)[PATH_MAX + 1]) {
  int count = 0;
  DIR* listing = opendir(folder);
  for (const dirent* entry; listing && (entry = readdir(listing));) {
    if (*entry->d_name == '.' || !ends_with(entry->d_name, ending)) continue;
    snprintf(path, sizeof path, "%s/%s", folder, entry->d_name);
    ++count;
  }
  if (listing) closedir(listing);
  return count;
}

aot_status read_folder(Checkpoint& checkpoint, const char* folder) {
  char path[PATH_MAX + 1];
  for (const char* usual : kUsualNames) {
    snprintf(path, sizeof path, "%s/%s", folder, usual);
    if (!access(path, F_OK)) return read_file(checkpoint, path);
  }
  int count = find_files(folder, ".safetensors.index.json", path);
  if (!count) count = find_files(folder, ".safetensors", path);
  if (count == 1) return read_file(checkpoint, path);
  return fail(AOT_VALUE_ERROR, "%s holds %s", folder,
              count ? "several files and no one index of them; name the file to load"
                    : "no .safetensors file");
}

}  // namespace

bool read_at(const File& file, void* target, size_t bytes, int64_t offset) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(file.descriptor, static_cast<char*>(target) + done, bytes - done, offset + done);
    if (!count || (count < 0 && errno != EINTR)) return false;
    done += maximum(count, 0);
  }
  return true;
}

aot_status find_sources(Checkpoint& checkpoint, const char* path) {
  struct stat status;
  const bool is_folder = !stat(path, &status) && S_ISDIR(status.st_mode);
  return is_folder ? read_folder(checkpoint, path) : read_file(checkpoint, path);
}

}  // namespace aot
