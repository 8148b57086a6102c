// The functions of oneDNN 2.x or 3.x, loaded at their first use.
#ifndef TREADLE_BACKENDS_CPU_ONEDNN_API_H_
#define TREADLE_BACKENDS_CPU_ONEDNN_API_H_

#include <oneapi/dnnl/dnnl.h>

#include <string>

#if DNNL_VERSION_MAJOR == 2
#define TREADLE_DNNL_OF_VERSION(X) \
  X(memory_desc_init_by_strides)   \
  X(matmul_desc_init)              \
  X(primitive_desc_create)
#else
#define TREADLE_DNNL_OF_VERSION(X)   \
  X(memory_desc_create_with_strides) \
  X(memory_desc_destroy)             \
  X(matmul_primitive_desc_create)
#endif

#define TREADLE_DNNL_FUNCTIONS(X)       \
  TREADLE_DNNL_OF_VERSION(X)            \
  X(engine_create)                      \
  X(memory_create)                      \
  X(memory_desc_get_size)               \
  X(memory_destroy)                     \
  X(post_ops_append_eltwise)            \
  X(post_ops_append_sum)                \
  X(post_ops_create)                    \
  X(post_ops_destroy)                   \
  X(primitive_attr_create)              \
  X(primitive_attr_destroy)             \
  X(primitive_attr_set_fpmath_mode)     \
  X(primitive_attr_set_post_ops)        \
  X(primitive_attr_set_scratchpad_mode) \
  X(primitive_create)                   \
  X(primitive_desc_destroy)             \
  X(primitive_desc_query)               \
  X(primitive_desc_query_md)            \
  X(primitive_destroy)                  \
  X(primitive_execute)                  \
  X(stream_create)                      \
  X(stream_destroy)                     \
  X(stream_wait)

namespace treadle::cpu::onednn {

struct Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TREADLE_DNNL_MEMBER(name) decltype(&dnnl_##name) name = nullptr;
  TREADLE_DNNL_FUNCTIONS(TREADLE_DNNL_MEMBER)
#undef TREADLE_DNNL_MEMBER
  dnnl_engine_t engine = nullptr;
  std::string error;  // If it is not empty, nothing else may be used.
};

const Api& Dnnl();

// Owns a handle, which a function that creates one fills through out().
template <typename Handle, auto kDestroy>
class Owned {
 public:
  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (handle_ != nullptr) (Dnnl().*kDestroy)(handle_);
  }

  Handle get() const { return handle_; }
  Handle* out() { return &handle_; }

 private:
  Handle handle_ = nullptr;
};

}  // namespace treadle::cpu::onednn

#endif  // TREADLE_BACKENDS_CPU_ONEDNN_API_H_
