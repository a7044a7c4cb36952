// Reads JSON from front to back. After a mistake in the text, everything gives false, 0 or "".
#pragma once

#include <stdint.h>

namespace aot {

class Json {
 public:
  // Strings are decoded in place, and last as long as the text does.
  Json(char* text, int64_t length) : next_(text), end_(text + length) {}

  // Moves to each member's value in turn: `for (bool first = true; json.member(first, key);)`.
  bool member(bool& first, const char*& key);
  bool element(bool& first) { return item('[', ']', first); }
  const char* string();
  // An integer from 0 to 2^62.
  int64_t count();
  void skip_value(int depth = 0);

  // Whether all of the text has been read, and was right.
  bool is_complete();
  bool ok() const { return ok_; }

 private:
  char peek();
  bool take(char wanted);
  bool expect(char wanted) { return take(wanted) || mistake(); }
  bool mistake();
  bool item(char open, char close, bool& first);
  uint32_t code_unit();
  char* unescape(char* out);

  char* next_;
  char* end_;
  bool ok_ = true;
};

}  // namespace aot
