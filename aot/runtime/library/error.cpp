#include "runtime/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "aot/extern.h"
#include "runtime/frame.h"
#include "runtime/library/text.h"

namespace aot {
namespace {

thread_local char message[Text::kCapacity];
thread_local aot_status status;

// By way of a copy, since the last error may be among the arguments.
void set_error(aot_status new_status, const char* format, va_list arguments) {
  char text[sizeof message];
  vsnprintf(text, sizeof text, format, arguments);
  strcpy(message, text);
  status = new_status;
}

}  // namespace

aot_status fail(aot_status new_status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  set_error(new_status, format, arguments);
  va_end(arguments);
  return new_status;
}

uint32_t report(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  set_error(AOT_RUNTIME_ERROR, format, arguments);
  va_end(arguments);
  return kReported;
}

uint32_t refuse_index(const char* about, int64_t index, int64_t extent, bool wrapped) {
  Text text;
  text.add("got %ld", wrapped && index < 0 ? index - extent : index);
  if (*about) text.add(" (%s)", about);
  if (extent > 0) {
    text.add(", but must be from %ld to %ld", wrapped ? -extent : 0, extent - 1);
  } else {
    text.add(", but its dimension is empty");
  }
  fail(AOT_INDEX_ERROR, "an index is out of range: %s", text.get());
  return kReported;
}

uint32_t refuse_divisor(const char* about) {
  fail(AOT_ZERO_DIVISION_ERROR, "integer division by zero%s%s",
       *about ? ", with a divisor that depends on " : "", about);
  return kReported;
}

uint32_t refuse_value(const char* about) {
  return report("a value%s%s is outside the range that its operation accepts",
                *about ? " that depends on " : "", about);
}

uint32_t refuse_value(const char* argument, double value) {
  const bool is_short = strtod(Text().add("%.15g", value).get(), nullptr) == value;
  return report("%s = %.*g is outside the range that its operation accepts", argument,
                is_short ? 15 : 17, value);
}

const char* last_error() { return message; }
aot_status last_status() { return status == AOT_OK ? AOT_RUNTIME_ERROR : status; }

void clear_error() {
  message[0] = '\0';
  status = AOT_OK;
}

Text& Text::add(const char* format, ...) {
  const size_t used = strlen(text_);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text_ + used, sizeof text_ - used, format, arguments);
  va_end(arguments);
  return *this;
}

Text& Text::add_shape(const int64_t* shape, int rank) {
  add("(");
  for (int dim = 0; dim < rank; ++dim) add("%s%ld", dim ? ", " : "", shape[dim]);
  return add(rank == 1 ? ",)" : ")");
}

}  // namespace aot

int aot_fail(const char* message) { return aot::fail(AOT_RUNTIME_ERROR, "%s", message); }
