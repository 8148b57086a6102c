// Treadle's C++ API: inline wrappers of the C ABI, which throw nothing of their
// own.
//
//   treadle::Tensor x(x_data, treadle::DataType::kFloat32, {rows, width});
//   treadle::Tensor y(y_data, treadle::DataType::kFloat32, {rows, width});
//   treadle::Status status = treadle::RmsNorm({}, {.x = &x, .out = &y});
#ifndef TREADLE_TREADLE_HPP_
#define TREADLE_TREADLE_HPP_

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include "treadle/treadle.h"

namespace treadle {

enum class DataType : int32_t {
  kInt8 = TREADLE_INT8,
  kInt16 = TREADLE_INT16,
  kInt32 = TREADLE_INT32,
  kInt64 = TREADLE_INT64,
  kUint8 = TREADLE_UINT8,
  kUint16 = TREADLE_UINT16,
  kUint32 = TREADLE_UINT32,
  kUint64 = TREADLE_UINT64,
  kFloat16 = TREADLE_FLOAT16,
  kBFloat16 = TREADLE_BFLOAT16,
  kFloat32 = TREADLE_FLOAT32,
  kFloat64 = TREADLE_FLOAT64,
  kFloat8E4M3FN = TREADLE_FLOAT8_E4M3FN,
};

// The bytes of one element; 0 for an unknown type.
constexpr int64_t SizeOf(DataType dtype) {
  // A hexadecimal digit for each type, the first type's last.
  constexpr uint64_t kSizes = 0x1842284218421;
  const auto index = static_cast<uint32_t>(dtype);
  return index < 16 ? static_cast<int64_t>((kSizes >> (4 * index)) & 15) : 0;
}

enum class DeviceType : int32_t {
  kCpu = TREADLE_DEVICE_CPU,
  kCuda = TREADLE_DEVICE_CUDA,
  kAscend = TREADLE_DEVICE_ASCEND,
};

struct Device {
  DeviceType type = DeviceType::kCpu;
  int32_t index = 0;
};

class [[nodiscard]] Status {
 public:
  Status() = default;
  // Takes the message of a failure from this thread's last error.
  explicit Status(treadle_status code)
      : code_(code), message_(code == TREADLE_OK ? "" : treadle_last_error()) {}

  bool ok() const { return code_ == TREADLE_OK; }
  treadle_status code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  treadle_status code_ = TREADLE_OK;
  std::string message_;
};

// A view of memory that the caller owns. A view that cannot be formed (too many
// axes, a slice out of range) gets rank -1, which every operator rejects.
class Tensor : public treadle_tensor {
 public:
  Tensor() = default;
  explicit Tensor(const treadle_tensor& view) : treadle_tensor(view) {}

  // A dense, row-major tensor.
  Tensor(const void* address, DataType type, std::span<const int64_t> extents,
         Device device = {}) {
    data = const_cast<void*>(address);
    dtype = static_cast<int32_t>(type);
    device_type = static_cast<int32_t>(device.type);
    device_index = device.index;
    rank = extents.size() <= TREADLE_MAX_RANK
               ? static_cast<int32_t>(extents.size())
               : -1;
    uint64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      shape[axis] = extents[axis];
      strides[axis] = static_cast<int64_t>(stride);
      stride *= static_cast<uint64_t>(extents[axis]);
    }
  }
  Tensor(const void* address, DataType type,
         std::initializer_list<int64_t> extents, Device device = {})
      : Tensor(address, type, std::span(extents.begin(), extents.size()),
               device) {}

  // The same shape with other strides, in elements.
  Tensor WithStrides(std::initializer_list<int64_t> steps) const {
    if (static_cast<int32_t>(steps.size()) != rank) return Invalid();
    Tensor view = *this;
    int axis = 0;
    for (const int64_t step : steps) view.strides[axis++] = step;
    return view;
  }

  // `length` entries of `axis`, from `start`.
  Tensor Slice(int axis, int64_t start, int64_t length) const {
    if (!HasAxis(axis) || start < 0 || length < 0 ||
        start > shape[axis] - length) {
      return Invalid();
    }
    Tensor view = *this;
    view.shape[axis] = length;
    if (data != nullptr) {
      view.data = static_cast<char*>(data) +
                  start * strides[axis] * SizeOf(static_cast<DataType>(dtype));
    }
    return view;
  }

  Tensor Transpose(int first, int second) const {
    if (!HasAxis(first) || !HasAxis(second)) return Invalid();
    Tensor view = *this;
    view.shape[first] = shape[second];
    view.shape[second] = shape[first];
    view.strides[first] = strides[second];
    view.strides[second] = strides[first];
    return view;
  }

 private:
  bool HasAxis(int axis) const { return axis >= 0 && axis < rank; }
  static Tensor Invalid() {
    Tensor view;
    view.rank = -1;
    return view;
  }
};

using Context = treadle_context;
using Policy = treadle_policy;
using PolicyOptions = treadle_policy_options;

// Names the operator that takes `Args`.
template <typename Args>
struct OperatorOf;

// Gives each operator `Name(context, args)` and `WorkspaceSize(context, args,
// &size)`, over the struct `NameArgs`.
#define TREADLE_BIND(Name, op)                                                \
  using Name##Args = treadle_##op##_args;                                     \
  inline Status Name(const Context& context, const Name##Args& args) {        \
    return Status(treadle_##op(&context, &args));                             \
  }                                                                           \
  inline Status WorkspaceSize(const Context& context, const Name##Args& args, \
                              size_t* size) {                                 \
    return Status(treadle_##op##_workspace_size(&context, &args, size));      \
  }                                                                           \
  template <>                                                                 \
  struct OperatorOf<Name##Args> {                                             \
    static constexpr const char* kName = #op;                                 \
    static constexpr auto kRun = &treadle_##op;                               \
  }

TREADLE_BIND(MultiTensorAdam, multi_tensor_adam);
TREADLE_BIND(DecodeAttention, decode_attention);
TREADLE_BIND(Embedding, embedding);
TREADLE_BIND(Argmax, argmax);
TREADLE_BIND(SiluAndMul, silu_and_mul);
TREADLE_BIND(Swiglu, swiglu);
TREADLE_BIND(GeluAndMul, gelu_and_mul);
TREADLE_BIND(Geglu, geglu);
TREADLE_BIND(SiluAndMulBackward, silu_and_mul_backward);
TREADLE_BIND(SwigluBackward, swiglu_backward);
TREADLE_BIND(GeluAndMulBackward, gelu_and_mul_backward);
TREADLE_BIND(GegluBackward, geglu_backward);
TREADLE_BIND(LinearCrossEntropy, linear_cross_entropy);
TREADLE_BIND(LinearCrossEntropyBackward, linear_cross_entropy_backward);
TREADLE_BIND(RmsNorm, rms_norm);
TREADLE_BIND(AddRmsNorm, add_rms_norm);
TREADLE_BIND(GemmaRmsNorm, gemma_rms_norm);
TREADLE_BIND(RmsNormBackward, rms_norm_backward);
TREADLE_BIND(AddRmsNormBackward, add_rms_norm_backward);
TREADLE_BIND(GemmaRmsNormBackward, gemma_rms_norm_backward);
TREADLE_BIND(Linear, linear);
TREADLE_BIND(Gemm, gemm);
TREADLE_BIND(LinearBackward, linear_backward);
TREADLE_BIND(GemmBackward, gemm_backward);
TREADLE_BIND(RmsNormFp8, rms_norm_fp8);
TREADLE_BIND(SiluAndMulFp8, silu_and_mul_fp8);
TREADLE_BIND(RotaryEmbedding, rotary_embedding);
TREADLE_BIND(ApplyRotary, apply_rotary);
TREADLE_BIND(QkNormRotary, qk_norm_rotary);
TREADLE_BIND(RotaryEmbeddingBackward, rotary_embedding_backward);
TREADLE_BIND(ApplyRotaryBackward, apply_rotary_backward);
TREADLE_BIND(QkNormRotaryBackward, qk_norm_rotary_backward);
TREADLE_BIND(CausalSoftmax, causal_softmax);
TREADLE_BIND(CausalSoftmaxBackward, causal_softmax_backward);
TREADLE_BIND(StreamProbe, stream_probe);
#undef TREADLE_BIND

// Runs the operator that takes `Args`.
template <typename Args>
Status Run(const Context& context, const Args& args) {
  return Status(OperatorOf<Args>::kRun(&context, &args));
}

inline Status SetPolicy(const PolicyOptions& options) {
  const Policy* policy = nullptr;
  Status status(treadle_policy_get(&options, &policy));
  if (status.ok()) treadle_set_policy(policy);
  return status;
}

// Applies a policy to this thread while it lives, if status() is ok.
class ScopedPolicy {
 public:
  explicit ScopedPolicy(const PolicyOptions& options)
      : previous_(treadle_thread_policy()) {
    const Policy* policy = nullptr;
    // The cast is for nvcc, which takes an assignment for a discarded Status.
    static_cast<void>(status_ = Status(treadle_policy_get(&options, &policy)));
    if (status_.ok()) treadle_set_thread_policy(policy);
  }
  ScopedPolicy(const ScopedPolicy&) = delete;
  ScopedPolicy& operator=(const ScopedPolicy&) = delete;
  ~ScopedPolicy() { treadle_set_thread_policy(previous_); }

  const Status& status() const { return status_; }

 private:
  const Policy* previous_;
  Status status_;
};

struct ProviderVerdict {
  std::string provider;
  treadle_verdict verdict;
  std::string reason;
};

// Every provider's verdict on one call, in the policy's order. Runs nothing.
template <typename Args>
Status Explain(const Context& context, const Args& args,
               std::vector<ProviderVerdict>* verdicts) {
  const auto collect = [](void* state, const treadle_provider_report* report) {
    static_cast<std::vector<ProviderVerdict>*>(state)->push_back(
        {report->provider, static_cast<treadle_verdict>(report->verdict),
         report->reason});
  };
  verdicts->clear();
  return Status(treadle_explain(treadle_operator_find(OperatorOf<Args>::kName),
                                &context, &args, collect, verdicts));
}

}  // namespace treadle

#endif  // TREADLE_TREADLE_HPP_
