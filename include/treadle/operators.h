// Lists the operators and their arguments, and calls them without their types:
// what a language binding needs.
#ifndef TREADLE_OPERATORS_H_
#define TREADLE_OPERATORS_H_

#include "treadle/base.h"

#ifdef __cplusplus
extern "C" {
#endif

enum treadle_field_type {
  TREADLE_FIELD_TENSOR = 0,
  TREADLE_FIELD_TENSOR_LIST = 1,
  TREADLE_FIELD_REAL = 2,
  TREADLE_FIELD_INTEGER = 3,
  TREADLE_FIELD_FLAG = 4,
  TREADLE_FIELD_LIST_LENGTH = 5  // The length of each of the struct's lists.
};

// A member of an operator's arguments.
typedef struct treadle_field {
  TREADLE_SIZED(treadle_field);
  const char* name TREADLE_DEFAULT(nullptr);
  size_t offset TREADLE_DEFAULT(0);
  int64_t type TREADLE_DEFAULT(TREADLE_FIELD_TENSOR);
  TREADLE_FLAG(is_optional);
  TREADLE_FLAG(is_written);
  // Only some of its elements are written, as in a cache.
  TREADLE_FLAG(is_written_in_part);
  // It came after the operator's first release.
  TREADLE_FLAG(is_appended);
  // It repeats another member in the host's memory, whatever the call's device,
  // and is not read after the call has returned.
  TREADLE_FLAG(is_host_copy);
} treadle_field;

typedef struct treadle_operator treadle_operator;

// The operators in the order of their names; null past the last.
TREADLE_API const treadle_operator* treadle_operator_at(size_t index);
// For an unknown name, returns null and lists the known ones in the last error.
TREADLE_API const treadle_operator* treadle_operator_find(const char* name);
TREADLE_API const char* treadle_operator_name(const treadle_operator* op);
TREADLE_API size_t treadle_operator_args_size(const treadle_operator* op);
// The operator's arguments with every member at its default. Copy them.
TREADLE_API const void* treadle_operator_default_args(
    const treadle_operator* op);
// The members after struct_size, in order; null past the last.
TREADLE_API const treadle_field* treadle_operator_field(
    const treadle_operator* op, size_t index);

// The same as treadle_<op> and treadle_<op>_workspace_size.
TREADLE_API treadle_status treadle_call(const treadle_operator* op,
                                        const treadle_context* context,
                                        const void* args);
TREADLE_API treadle_status treadle_workspace_size(
    const treadle_operator* op, const treadle_context* context,
    const void* args, size_t* size);

// Returns `size` bytes on the tensors' device, or null if it cannot.
typedef void* (*treadle_workspace_allocator)(void* state, size_t size);

// The same as treadle_call, but where the context's workspace is too small, it
// calls `allocate` once, on this thread. That spares asking for the size first,
// which checks and plans the call a second time. The memory stays the caller's.
TREADLE_API treadle_status treadle_call_allocating(
    const treadle_operator* op, const treadle_context* context,
    const void* args, treadle_workspace_allocator allocate, void* state);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPERATORS_H_
