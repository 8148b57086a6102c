// CANN's SwiGLU takes one matrix whose rows hold the gate and then the value.
// It has no options, so those and GELU go by steps.
#include "ops/gated.h"

#include <cstdint>
#include <limits>

#include "backends/ascend/aclnn/gated_steps.h"
#include "backends/ascend/aclnn/provider.h"

namespace treadle::ascend {
namespace {

using gated_internal::Halves;
using gated_internal::Split;

// The gradient's operator wants each half to be a multiple of 64 bytes.
constexpr int64_t kHalfMultiple = 32;

// The columns that `half` has when the axes from `dim` on are flattened.
int64_t HalfWidth(const treadle_tensor& half, int64_t dim) {
  int64_t width = 1;
  for (int64_t axis = dim < 0 ? dim + half.rank : dim; axis < half.rank;
       ++axis) {
    width *= half.shape[axis];
  }
  return width;
}

Tensor WithWidth(const Tensor& dense, int64_t width) {
  return Reshape(dense, {ElementCount(dense) / width, width});
}

// One row, of parts that each have room for a tensor like `like`.
class PackedRow {
 public:
  PackedRow(Sequence& s, int64_t parts, const treadle_tensor& like,
            DataType dtype)
      : like_(like), part_size_(RoundUp(ElementCount(like), kHalfMultiple)) {
    if (parts * part_size_ > std::numeric_limits<int32_t>::max()) {
      s.Refuse("the gate and the value exceed 2^31 elements in one row");
    }
    row_ = s.Temporary({1, parts * part_size_}, dtype);
  }

  const Tensor& row() const { return row_; }
  Tensor Part(int64_t index) const {
    return ReshapeLike(row_.Slice(1, index * part_size_, part_size_), like_);
  }

 private:
  Tensor like_;
  int64_t part_size_;
  Tensor row_;
};

PackedRow Pack(Sequence& s, const treadle_tensor& gate,
               const treadle_tensor& value, DataType dtype) {
  const PackedRow packed(s, 2, gate, dtype);
  s.Copy(packed.Part(0), gate);
  s.Copy(packed.Part(1), value);
  return packed;
}

void DeliverActivation(Sequence& s, const treadle_tensor& out,
                       const PackedRow& x) {
  const PackedRow result(s, 1, out, TypeOf(x.row()));
  s.Call(aclnn::kSwiGlu, x.row(), -1, result.row());
  s.Deliver(out, result.Part(0));
}

struct FusedSilu {
  static void Describe(Sequence& s, const SiluAndMulArgs& a) {
    if (ElementCount(*a.out) == 0) return;
    const DataType dtype = SharedType({a.x, a.out});
    const int64_t width = HalfWidth(*a.out, a.dim);
    const Tensor x = WithWidth(s.Input(*a.x, dtype), 2 * width);
    s.Call(aclnn::kSwiGlu, x, -1, WithWidth(s.Output(*a.out, dtype), width));
  }

  static void Describe(Sequence& s, const SwigluArgs& a) {
    if (ElementCount(*a.out) == 0) return;
    DeliverActivation(s, *a.out,
                      Pack(s, *a.gate, *a.x, SharedType({a.x, a.gate, a.out})));
  }

  static void Describe(Sequence& s, const SiluAndMulBackwardArgs& a) {
    if (ElementCount(*a.x) == 0) return;
    const int64_t width = HalfWidth(*a.grad_out, a.dim);
    if (width % kHalfMultiple != 0) {
      const Halves x = Split(*a.x, a.dim);
      const Halves grad = Split(*a.grad_x, a.dim);
      return Describe(s, SwigluBackwardArgs{.grad_out = a.grad_out,
                                            .x = &x.value,
                                            .gate = &x.gate,
                                            .grad_x = &grad.value,
                                            .grad_gate = &grad.gate,
                                            .out = a.out});
    }
    const DataType dtype = SharedType({a.grad_out, a.x, a.grad_x});
    const Tensor grad_out = WithWidth(s.Input(*a.grad_out, dtype), width);
    const Tensor x = s.Input(*a.x, dtype);
    s.Call(aclnn::kSwiGluGrad, grad_out, WithWidth(x, 2 * width), -1,
           WithWidth(s.Output(*a.grad_x, dtype), 2 * width));
    if (a.out != nullptr) {
      Describe(s, SiluAndMulArgs{.x = &x, .out = a.out, .dim = a.dim});
    }
  }

  static void Describe(Sequence& s, const SwigluBackwardArgs& a) {
    if (ElementCount(*a.x) == 0) return;
    const DataType dtype =
        SharedType({a.grad_out, a.x, a.gate, a.grad_x, a.grad_gate, a.out});
    const PackedRow x = Pack(s, *a.gate, *a.x, dtype);
    const PackedRow grad_out(s, 1, *a.x, dtype);
    const PackedRow grad(s, 2, *a.x, dtype);
    s.Copy(grad_out.Part(0), *a.grad_out);
    s.Call(aclnn::kSwiGluGrad, grad_out.row(), x.row(), -1, grad.row());
    s.Deliver(*a.grad_gate, grad.Part(0));
    s.Deliver(*a.grad_x, grad.Part(1));
    if (a.out != nullptr) DeliverActivation(s, *a.out, x);
  }
};

template <typename Args>
GatedTensors GatedTensorsOf(const Args& a) {
  GatedTensors tensors;
  if (a.out != nullptr) tensors.out = Tensor(*a.out);
  if constexpr (requires { a.gate; }) {
    tensors.inputs = {Tensor(*a.gate), Tensor(*a.x)};
  } else {
    tensors.inputs = Split(*a.x, a.dim);
  }
  if constexpr (requires { a.grad_gate; }) {
    tensors.gradients = {Tensor(*a.grad_gate), Tensor(*a.grad_x)};
  } else if constexpr (requires { a.grad_x; }) {
    tensors.gradients = Split(*a.grad_x, a.dim);
  }
  if constexpr (requires { a.grad_out; }) {
    tensors.grad_out = Tensor(*a.grad_out);
  }
  return tensors;
}

struct Gated : AclnnProvider<Gated> {
  template <typename Args>
  static void Describe(Sequence& s, const Args& a) {
    if constexpr (requires { a.exact; }) {
      GeluBySteps(s, GatedTensorsOf(a), a.exact != 0);
    } else if (SiluOptionsOf(a).AreSet()) {
      SiluBySteps(s, GatedTensorsOf(a), SiluOptionsOf(a));
    } else {
      FusedSilu::Describe(s, a);
    }
  }
};

const Registration<Gated, GatedOps> kGated;
const Registration<Gated, GatedBackwardOps> kGatedBackward;

}  // namespace
}  // namespace treadle::ascend
