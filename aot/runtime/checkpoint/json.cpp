#include "runtime/checkpoint/json.h"

#include <string.h>

namespace aot {
namespace {

constexpr int kDeepest = 64;

bool is_among(char letter, const char* letters) { return letter && strchr(letters, letter); }

// UTF-8. A zero takes two bytes, so that it ends no name early.
char* encode(uint32_t code, char* out) {
  const int following = code >= 0x10000 ? 3 : code >= 0x800 ? 2 : code >= 0x80 || !code ? 1 : 0;
  *out++ = (following ? 0xFF80 >> following : 0) | code >> 6 * following;
  for (int at = following - 1; at >= 0; --at) *out++ = 0x80 | (code >> 6 * at & 0x3F);
  return out;
}

}  // namespace

bool Json::mistake() {
  next_ = end_;
  return ok_ = false;
}

char Json::peek() {
  while (next_ < end_ && is_among(*next_, " \t\r\n")) ++next_;
  return next_ < end_ ? *next_ : 0;
}

bool Json::take(char wanted) { return peek() == wanted && ++next_; }

bool Json::is_complete() { return peek(), ok_ && next_ == end_; }

bool Json::item(char open, char close, bool& first) {
  if (first && !expect(open)) return false;
  if (take(close)) return false;
  const bool follows = first || expect(',');
  first = false;
  return follows;
}

bool Json::member(bool& first, const char*& key) {
  if (!item('{', '}', first)) return false;
  key = string();
  return expect(':');
}

uint32_t Json::code_unit() {
  uint32_t code = 0;
  for (int digit = 0; digit < 4; ++digit) {
    if (next_ == end_ || !is_among(*next_, "0123456789abcdefABCDEF")) return mistake();
    const char letter = *next_++;
    code = 16 * code + (letter <= '9' ? letter - '0' : (letter | 0x20) - 'a' + 10);
  }
  return code;
}

char* Json::unescape(char* out) {
  constexpr char kEscapes[] = "\"\\/bfnrt", kMeanings[] = "\"\\/\b\f\n\r\t";
  const char letter = next_ < end_ ? *next_++ : 0;
  if (is_among(letter, kEscapes)) {
    *out = kMeanings[strchr(kEscapes, letter) - kEscapes];
    return out + 1;
  }
  if (letter != 'u') return mistake(), out;
  uint32_t code = code_unit();
  if (code >> 10 == 0xD800 >> 10 && end_ - next_ >= 2 && !memcmp(next_, "\\u", 2)) {
    next_ += 2;
    code = 0x10000 + ((code & 0x3FF) << 10 | (code_unit() & 0x3FF));
  }
  return ok_ ? encode(code, out) : out;
}

const char* Json::string() {
  if (!expect('"')) return "";
  char *start = next_, *out = next_;
  while (next_ < end_ && *next_) {
    const char letter = *next_++;
    if (letter == '"') return *out = '\0', start;
    if (letter == '\\') {
      out = unescape(out);
    } else {
      *out++ = letter;
    }
  }
  return mistake(), "";
}

int64_t Json::count() {
  constexpr int64_t kMost = int64_t{1} << 62;
  if (!is_among(peek(), "0123456789")) return mistake();
  int64_t value = 0;
  while (next_ < end_ && is_among(*next_, "0123456789")) {
    if (value >= kMost / 10) return mistake();
    value = 10 * value + (*next_++ - '0');
  }
  return value;
}

void Json::skip_value(int depth) {
  bool first = true;
  const char* key;
  if (depth > kDeepest) {
    mistake();
  } else if (peek() == '{') {
    while (member(first, key)) skip_value(depth + 1);
  } else if (peek() == '[') {
    while (element(first)) skip_value(depth + 1);
  } else if (peek() == '"') {
    string();
  } else {
    const char* start = next_;
    while (next_ < end_ && is_among(*next_, "0123456789+-.Eaeflnrstu")) ++next_;
    if (next_ == start) mistake();
  }
}

}  // namespace aot
