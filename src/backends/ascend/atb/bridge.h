// The C interface of libtreadle_ascend_atb.so. ATB's own interface is C++ with
// two string ABIs, so only that library is compiled against it.
#ifndef TREADLE_BACKENDS_ASCEND_ATB_BRIDGE_H_
#define TREADLE_BACKENDS_ASCEND_ATB_BRIDGE_H_

#include <cstdint>

extern "C" {

// The tensors are dense, and the dtypes are CANN's.
struct TreadleAtbRope {
  int32_t device;  // It must be current.
  void* stream;
  int32_t dtype, table_dtype;
  int64_t tokens, head_size, query_heads, key_heads;
  bool interleaved;
  void *query, *key, *query_out, *key_out;
  void *cos, *sin;  // [tokens, head_size].
  void* lengths;    // One int32: the tokens.
};

// Sets the call up, and runs it unless `workspace` is null. `size` is then the
// workspace's size, and otherwise receives the size needed. Returns 0, or the
// status of the function that `failed` names.
__attribute__((visibility("default"))) int treadle_atb_rope(
    const TreadleAtbRope* call, void* workspace, uint64_t* size,
    const char** failed);

}  // extern "C"

#endif  // TREADLE_BACKENDS_ASCEND_ATB_BRIDGE_H_
