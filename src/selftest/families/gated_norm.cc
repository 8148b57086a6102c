// The gated norm. A shape is that of x.
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

void DescribeGatedNorm(Builder& b) {
  const Array& x = b.Activation("x", b.shape(), b.Dtype());
  const Array& gate = b.Activation("gate", x.shape, b.Dtype("f32_gate"), 6);
  const Array* weight =
      b.Has("no_weight") ? nullptr : &b.Weight("weight", {x.width()});
  b.Set("eps", b.Has("eps") ? 0.25 : 1e-6);
  if (!b.Is("backward")) {
    const bool takes_weight = weight != nullptr && x.shape.size() == 1;
    b.OutputOver("out", x, b.Dtype("f32_out"), takes_weight ? weight : &gate);
    return;
  }
  const Array& grad_out = b.Activation("grad_out", x.shape, b.Dtype("f32_out"));
  b.OutputOver("grad_x", x, x.dtype, &grad_out);
  b.OutputOver("grad_gate", gate, gate.dtype, &x);
  if (weight != nullptr && !b.Has("frozen_weight"))
    b.OutputOver("grad_weight", *weight, weight->dtype);
}

void SolveGatedNorm(Call& call) {
  Array& x = call["x"];
  const int64_t width = x.width();
  const std::vector<double>& gates = call["gate"].values;
  const Array* grad_out = call.Find("grad_out");
  const Values scale = NormScale(call.Find("weight"), 0, width);
  Values out(gates.size());
  Values grad_x(gates.size());
  Values grad_gate(gates.size());
  std::vector<Sum> grad_weight(width);
  for (int64_t row = 0, rows = x.rows(); row < rows; ++row) {
    const Row values = RowOf(x.values, row, width);
    const Approx rstd = Rstd(values, call.Scalar("eps"));
    Normalize(values, rstd, scale, std::nullopt, RowOf(out, row, width));
    for (int64_t i = row * width; i < (row + 1) * width; ++i) {
      const Approx sigmoid = Sigmoid(gates[i]);
      const Approx silu = gates[i] * sigmoid;
      if (grad_out == nullptr) {
        out[i] = out[i] * silu;
        continue;
      }
      grad_x[i] = grad_out->values[i] * silu;
      grad_gate[i] = grad_out->values[i] * out[i] *
                     (sigmoid * (1 + gates[i] * (1 - sigmoid)));
    }
    if (grad_out != nullptr) {
      NormalizeBackward(values, rstd, scale, RowOf(grad_x, row, width),
                        grad_weight);
    }
  }
  call.Expect("out", std::move(out));
  call.Expect("grad_x", std::move(grad_x));
  call.Expect("grad_gate", std::move(grad_gate));
  call.Expect("grad_weight", Totals(grad_weight));
}

void AddGatedNormFamily(std::vector<Family>& families) {
  families.push_back(
      RowFamily("gated_rms_norm gated_rms_norm_backward", "", DescribeGatedNorm,
                SolveGatedNorm,
                "in_place,in_place "
                "crossed,no_weight,frozen_weight,eps,f32_weight,f32_gate,f32_"
                "out,any_dtypes,large,small,nan,infinity,subnormal"));
  // Two unaligned packs to a thread of the CUDA kernel: the narrowest row, one
  // that spans a cluster, and one too wide for that.
  families.back().chosen = {Quick({3, 2049}, kBF16, "in_place"),
                            Chosen({2, 10243}, kF16, "f32_weight"),
                            Chosen({2, 40963}, kBF16, "")};
}

const FamilyRegistration kGatedNormFamily(AddGatedNormFamily);

}  // namespace
}  // namespace treadle::selftest
