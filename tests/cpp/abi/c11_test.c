// Uses the headers from C11. It compiles only while every released function,
// member and constant is as released.inc records it.
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "treadle/treadle.h"

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.
#define FUNCTION(name, result, parameters)                             \
  _Static_assert(_Generic(&name, result(*) parameters: 1, default: 0), \
                 "the signature of " #name " has changed");
#define MEMBER(type, name, offset, size)                    \
  _Static_assert(offsetof(type, name) == (offset) &&        \
                     sizeof(((type*)NULL)->name) == (size), \
                 #type "." #name " has moved or changed its size");
#define VALUE(name, value) \
  _Static_assert((name) == (value), "the value of " #name " has changed");
// NOLINTEND(bugprone-macro-parentheses)
#include "released.inc"  // NOLINT(bugprone-sizeof-expression)

static treadle_tensor Vector(float* data, int64_t length) {
  treadle_tensor tensor = TREADLE_INIT(treadle_tensor);
  tensor.data = data;
  tensor.dtype = TREADLE_FLOAT32;
  tensor.rank = 1;
  tensor.shape[0] = length;
  tensor.strides[0] = 1;
  return tensor;
}

static int Fail(const char* what) {
  fprintf(stderr, "%s (last error: %s)\n", what, treadle_last_error());
  return 1;
}

int main(void) {
  int32_t devices = 0;
  if (treadle_device_count(TREADLE_DEVICE_CPU, &devices) != TREADLE_OK) {
    puts(treadle_last_error());
    return 77;
  }
  float x_data[] = {4, -4};
  float out_data[] = {0, 0};
  const treadle_tensor x = Vector(x_data, 2);
  treadle_tensor out = Vector(out_data, 2);
  treadle_rms_norm_args args = TREADLE_INIT(treadle_rms_norm_args);
  args.x = &x;
  args.out = &out;
  if (treadle_rms_norm(NULL, &args) != TREADLE_OK || out_data[0] != 1 ||
      out_data[1] != -1) {
    return Fail("the norm of [4, -4] is not [1, -1]");
  }
  out.shape[0] = 1;
  if (treadle_rms_norm(NULL, &args) != TREADLE_INVALID_ARGUMENT ||
      strstr(treadle_last_error(), "rms_norm: out has shape [1]") == NULL) {
    return Fail("a short output is not rejected by name");
  }
  return 0;
}
