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

#undef FUNCTION
#undef MEMBER
#undef VALUE

static treadle_tensor Vector(float* data, int64_t length) {
  treadle_tensor tensor = TREADLE_INIT(treadle_tensor);
  tensor.data = data;
  tensor.rank = 1;
  tensor.shape[0] = length;
  tensor.strides[0] = 1;
  return tensor;
}

static int Fail(const char* what) {
  fprintf(stderr, "%s (last error: %s)\n", what, treadle_last_error());
  return 1;
}

// The library's own defaults are those of C++.
static int HasCppDefaults(const char* type, const void* initial, size_t size) {
  for (size_t i = 0; treadle_operator_at(i) != NULL; ++i) {
    const treadle_operator* op = treadle_operator_at(i);
    char name[128];
    snprintf(name, sizeof(name), "treadle_%s_args", treadle_operator_name(op));
    if (strcmp(name, type) == 0)
      return memcmp(initial, treadle_operator_default_args(op), size) == 0;
  }
  return strstr(type, "_args") == NULL;
}

static int CheckDefaults(void) {
  // Every spelling must also be a constant.
  static const treadle_gemm_args kTagged =
      TREADLE_INIT(struct treadle_gemm_args);
  static const treadle_gemm_args kConstant =
      TREADLE_INIT(const treadle_gemm_args);
  static const treadle_gemm_args kBoth =
      TREADLE_INIT(const struct treadle_gemm_args);
  static const treadle_gemm_args kConstantAfter =
      TREADLE_INIT(treadle_gemm_args const);
  static const treadle_plugin kPlugin = TREADLE_INIT(treadle_plugin);
  if (kTagged.alpha != 1 || kConstant.alpha != 1 || kBoth.alpha != 1 ||
      kConstantAfter.alpha != 1 ||
      kPlugin.abi_version != TREADLE_PLUGIN_ABI_VERSION) {
    return Fail("TREADLE_INIT misses a default");
  }
  const struct {
    const char* type;
    size_t offset, size;
    const void* initial;
  } members[] = {
#define FUNCTION(name, result, parameters)
#define VALUE(name, value)
#define MEMBER(type, name, offset, size) \
  {#type, offset, sizeof(type), &(type)TREADLE_INIT(type)},
#include "released.inc"
  };
  int wrong = 0;
  for (size_t i = 0; i < sizeof(members) / sizeof(*members); ++i) {
    if (members[i].offset == 0 &&
        !HasCppDefaults(members[i].type, members[i].initial, members[i].size)) {
      fprintf(stderr, "%s: ", members[i].type);
      wrong = Fail("TREADLE_INIT differs from the defaults of C++");
    }
  }
  return wrong;
}

static int CheckProduct(void) {
  float a_data[] = {1, 2};
  float b_data[] = {3, 4};
  float out_data[] = {0};
  treadle_tensor a = Vector(a_data, 1);
  treadle_tensor b = Vector(b_data, 2);
  treadle_tensor out = Vector(out_data, 1);
  a.rank = b.rank = out.rank = 2;
  a.shape[1] = 2;
  a.strides[1] = b.shape[1] = out.shape[1] = 1;
  treadle_gemm_args args = TREADLE_INIT(treadle_gemm_args);
  args.a = &a;
  args.b = &b;
  args.out = &out;
  static char workspace[1 << 20];
  treadle_context context = TREADLE_INIT(treadle_context);
  context.workspace = workspace;
  context.workspace_size = sizeof(workspace);
  return treadle_gemm(&context, &args) == TREADLE_OK && out_data[0] == 11
             ? 0
             : Fail("[1, 2] times [3, 4] is not 11");
}

int main(void) {
  if (CheckDefaults() != 0) return 1;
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
  args.eps = 0;
  if (treadle_rms_norm(NULL, &args) != TREADLE_OK || out_data[0] != 1 ||
      out_data[1] != -1) {
    return Fail("the norm of [4, -4] is not [1, -1]");
  }
  out.shape[0] = 1;
  if (treadle_rms_norm(NULL, &args) != TREADLE_INVALID_ARGUMENT ||
      strstr(treadle_last_error(), "rms_norm: out has shape [1]") == NULL) {
    return Fail("a short output is not rejected by name");
  }
  return CheckProduct();
}
