// Types that every part of the C ABI shares.
//
// A struct starts with its size and only ever grows at the end, zero meaning
// the old behaviour. In C++ the members have defaults. In C, TREADLE_INIT(type)
// gives the same ones; pass it the struct's own name, since a macro cannot see
// through a typedef of yours.
#ifndef TREADLE_BASE_H_
#define TREADLE_BASE_H_

#include <stddef.h>
#include <stdint.h>

#define TREADLE_API __attribute__((visibility("default")))

#ifdef __cplusplus
#define TREADLE_DEFAULT(value) = value
// clang-format off
#define TREADLE_INIT(type) {}
// clang-format on
extern "C" {
#else
#define TREADLE_DEFAULT(value)
#define TREADLE_INIT(type) TREADLE_INIT_BY_NAME(type, TREADLE_UNTAGGED(type))
#endif

// A struct whose defaults are not all zero repeats those for C, as
//   #define TREADLE_INIT_<struct> TREADLE_NONZERO(.member = value, ...)
// TREADLE_INIT takes the second of the arguments `TREADLE_INIT_<struct>, ()`.
// Where that macro exists, it expands to three, and the second is its list.
#define TREADLE_NONZERO(...) ~, (__VA_ARGS__), ~
#define TREADLE_INIT_BY_NAME(type, name) TREADLE_INIT_PASTED(type, name)
#define TREADLE_INIT_PASTED(type, name) \
  TREADLE_INIT_WITH(type, TREADLE_SECOND(TREADLE_INIT_##name, (), ~))
#define TREADLE_INIT_WITH(type, nonzero) \
  {.struct_size = sizeof(type), TREADLE_UNPACK nonzero}
#define TREADLE_UNPACK(...) __VA_ARGS__
#define TREADLE_SECOND(...) TREADLE_SECOND_OF(__VA_ARGS__)
#define TREADLE_SECOND_OF(first, second, ...) second
// Drops the keywords from `const struct name`, or either of them.
#define TREADLE_UNTAGGED(type) TREADLE_LESS_KEYWORD(TREADLE_LESS_KEYWORD(type))
#define TREADLE_LESS_KEYWORD(type) TREADLE_LESS_PASTED(type)
#define TREADLE_LESS_PASTED(type) TREADLE_SECOND(TREADLE_TAG_##type, type, ~)
#define TREADLE_TAG_struct ~,
#define TREADLE_TAG_const ~,

#define TREADLE_SIZED(type) size_t struct_size TREADLE_DEFAULT(sizeof(type))

enum { TREADLE_MAX_RANK = 8 };

typedef enum treadle_status {
  TREADLE_OK = 0,
  TREADLE_INVALID_ARGUMENT = 1,
  TREADLE_INVALID_TYPE = 2,
  TREADLE_UNSUPPORTED = 3,  // The call is valid, but no provider serves it.
  TREADLE_WORKSPACE_TOO_SMALL = 4,
  TREADLE_DEVICE_ERROR = 5,
  TREADLE_OUT_OF_MEMORY = 6,
  TREADLE_INTERNAL_ERROR = 7
} treadle_status;

// These values are ABI between host and device.
enum treadle_dtype {
  TREADLE_INT8 = 0,
  TREADLE_INT16 = 1,
  TREADLE_INT32 = 2,
  TREADLE_INT64 = 3,
  TREADLE_UINT8 = 4,
  TREADLE_UINT16 = 5,
  TREADLE_UINT32 = 6,
  TREADLE_UINT64 = 7,
  TREADLE_FLOAT16 = 8,
  TREADLE_BFLOAT16 = 9,
  TREADLE_FLOAT32 = 10,
  TREADLE_FLOAT64 = 11,
  TREADLE_FLOAT8_E4M3FN = 12
};

enum treadle_device_type {
  TREADLE_DEVICE_CPU = 0,
  TREADLE_DEVICE_CUDA = 1,
  TREADLE_DEVICE_ASCEND = 2
};

// A view of memory that the caller owns.
typedef struct treadle_tensor {
  TREADLE_SIZED(treadle_tensor);
  // The element at index 0, aligned to its own size.
  void* data TREADLE_DEFAULT(nullptr);
  int32_t dtype TREADLE_DEFAULT(TREADLE_FLOAT32);
  int32_t rank TREADLE_DEFAULT(0);
  int32_t device_type TREADLE_DEFAULT(TREADLE_DEVICE_CPU);
  int32_t device_index TREADLE_DEFAULT(0);
  int64_t shape[TREADLE_MAX_RANK] TREADLE_DEFAULT({});
  // In elements; zero and negative strides are allowed.
  int64_t strides[TREADLE_MAX_RANK] TREADLE_DEFAULT({});
} treadle_tensor;
#define TREADLE_INIT_treadle_tensor TREADLE_NONZERO(.dtype = TREADLE_FLOAT32)

typedef struct treadle_policy treadle_policy;

// Calls task(closure, i) once for each i in [0, count), on any threads and in
// any order, and returns when all have ended. Tasks never wait for each other.
typedef void (*treadle_parallel_for)(void* state, int64_t count,
                                     void (*task)(void* closure, int64_t i),
                                     void* closure);

// How and where one call runs. A null context means all defaults.
typedef struct treadle_context {
  TREADLE_SIZED(treadle_context);
  // A cudaStream_t or aclrtStream of the tensors' device.
  void* stream TREADLE_DEFAULT(nullptr);
  // Scratch memory on the tensors' device, of any alignment and contents. It
  // must last until the stream has run the call.
  void* workspace TREADLE_DEFAULT(nullptr);
  size_t workspace_size TREADLE_DEFAULT(0);
  // Forces the provider of this name, whatever the policy.
  const char* provider TREADLE_DEFAULT(nullptr);
  // Replaces the thread's and the process's policy.
  const treadle_policy* policy TREADLE_DEFAULT(nullptr);
  // The host's thread pool; null means OpenMP.
  treadle_parallel_for parallel_for TREADLE_DEFAULT(nullptr);
  void* parallel_for_state TREADLE_DEFAULT(nullptr);
  // The most CPU threads to use; 0 means as many as the process may run.
  int64_t thread_count TREADLE_DEFAULT(0);
  // A promise that no unfinished work writes the weight of a product, or the b
  // of a gemm. A kernel may then load it while earlier ones still run.
  int64_t weights_are_constant TREADLE_DEFAULT(0);
} treadle_context;

// The library's version, as "major.minor.patch".
TREADLE_API const char* treadle_version(void);

// Describes this thread's latest failure, until its next one.
TREADLE_API const char* treadle_last_error(void);

// Declares treadle_<op> and treadle_<op>_workspace_size over treadle_<op>_args.
#define TREADLE_DECLARE_OPERATOR(op)                                        \
  TREADLE_API treadle_status treadle_##op(const treadle_context* context,   \
                                          const treadle_##op##_args* args); \
  TREADLE_API treadle_status treadle_##op##_workspace_size(                 \
      const treadle_context* context, const treadle_##op##_args* args,      \
      size_t* size)

// Members of an operator's arguments. Each takes 8 bytes, so that a struct has
// no padding for a later member to hide in.
#define TREADLE_TENSOR(name) const treadle_tensor* name TREADLE_DEFAULT(nullptr)
#define TREADLE_TENSOR_LIST(name) \
  const treadle_tensor* const* name TREADLE_DEFAULT(nullptr)
#define TREADLE_REAL(name, value) double name TREADLE_DEFAULT(value)
#define TREADLE_INTEGER(name, value) int64_t name TREADLE_DEFAULT(value)
#define TREADLE_FLAG(name) int64_t name TREADLE_DEFAULT(0)

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_BASE_H_
