// oneDNN's matmul primitives, in a bounded cache.
#ifndef TREADLE_BACKENDS_CPU_ONEDNN_MATMUL_H_
#define TREADLE_BACKENDS_CPU_ONEDNN_MATMUL_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backends/cpu/onednn/api.h"

namespace treadle::cpu::onednn {

struct Layout {
  int64_t rows = 0, columns = 0;
  int64_t row_stride = 0, step = 0;
  dnnl_data_type_t dtype = dnnl_data_type_undef;  // Undefined if it is absent.

  bool operator==(const Layout&) const = default;
};

// out = alpha * (a * b + bias) + beta * out.
struct MatmulKey {
  Layout a, b, bias, out;
  float alpha = 1, beta = 0;
  int threads = 1;  // A primitive is planned for the count in force.

  bool operator==(const MatmulKey&) const = default;
};

struct MatmulData {
  void *a, *b, *bias, *out, *scratchpad;
};

// Threads may share one, since the scratchpad is the caller's.
class Matmul {
 public:
  static std::shared_ptr<const Matmul> Find(const MatmulKey& key);

  explicit Matmul(const MatmulKey& key);

  // Null, or why it cannot run.
  const char* refusal() const { return refusal_; }
  size_t scratchpad_size() const { return scratchpad_size_; }

  dnnl_status_t Run(const MatmulData& data) const;

 private:
  bool Describe();

  MatmulKey key_;
  Owned<dnnl_primitive_desc_t, &Api::primitive_desc_destroy> description_;
  Owned<dnnl_primitive_t, &Api::primitive_destroy> primitive_;
  const char* refusal_ = nullptr;
  size_t scratchpad_size_ = 0;
};

}  // namespace treadle::cpu::onednn

#endif  // TREADLE_BACKENDS_CPU_ONEDNN_MATMUL_H_
