// The RMS norms. A shape is that of x.
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

bool IsGemma(const Call& call) { return call.op().starts_with("gemma"); }

Values ScaleOf(const Call& call, int64_t width) {
  return NormScale(call.Find("weight"),
                   IsGemma(call) ? 1 : call.Scalar("weight_offset"), width);
}

void DescribeNorm(Builder& b) {
  const Array& x = b.Activation("x", b.shape(), b.Dtype());
  DescribeNormScale(b, x.width());
  const View* other = x.shape.size() == 1 ? b.call().Find("weight") : nullptr;
  if (b.Is("add_")) {
    const Array& residual =
        b.Activation("residual", x.shape, b.Dtype("f32_residual"));
    other = residual.dtype == x.dtype ? &residual : nullptr;
    b.OutputOver("residual_out", residual, residual.dtype,
                 other != nullptr ? &x : nullptr);
  }
  b.OutputOver("out", x, b.Dtype("f32_out"), other);
  if (b.Has("rstd") || b.Is("gemma")) {
    b.Output("rstd_out", Join(Leading(x.shape), {1}), kF32);
  }
  b.SetFlag("round_before_weight");
}

void DescribeNormFp8(Builder& b) {
  const Array& x = b.Activation("x", QuantizedShape(b), b.Dtype());
  DescribeNormScale(b, x.width());
  if (b.Has("residual")) {
    const View view = b.Place(b.Dtype("f32_residual"), x.shape);
    b.call().Add("residual", view, b.Activations(view, 2));
  }
  DescribeQuantized(b, x.shape);
}

void SolveNorm(Call& call) {
  const Array& x = call["x"];
  const bool is_fp8 = call.op().ends_with("fp8");
  std::vector<double> sum = x.values;
  if (const Array* residual = call.Find("residual")) {
    for (size_t i = 0; i < sum.size(); ++i) {
      sum[i] =
          Round(Round(sum[i] + residual->values[i], kF32), residual->dtype);
    }
    call.Expect(is_fp8 ? "residual" : "residual_out", Exactly(sum));
  }
  std::optional<DataType> between;
  if (call.Flag("round_before_weight") && !IsGemma(call)) {
    between = (call.Find("residual") != nullptr ? call["residual"] : x).dtype;
  }
  const Values scale = ScaleOf(call, x.width());
  Values y(sum.size());
  Values rstd(x.rows());
  for (int64_t i = 0; i < std::ssize(rstd); ++i) {
    const Row row = RowOf(sum, i, x.width());
    rstd[i] = Rstd(row, call.Scalar("eps"));
    Normalize(row, rstd[i], scale, between, RowOf(y, i, x.width()));
  }
  if (is_fp8) return ExpectQuantized(call, std::move(y));
  call.Expect("out", std::move(y));
  call.Expect("rstd_out", std::move(rstd));
}

void DescribeNormBackward(Builder& b) {
  const bool adds = b.Is("add_");
  const Shape& shape = b.shape();
  const Array& grad_out = b.Activation("grad_out", shape, b.Dtype("f32_out"));
  Array& x = b.Activation(adds ? "sum" : "x", shape, b.Dtype("f32_residual"));
  DescribeNormScale(b, x.width());
  b.call().Add("rstd", b.Place(kF32, Join(Leading(shape), {1})),
               [&x, eps = b.call().Scalar("eps")](int64_t row) {
                 return Rstd(RowOf(x.values, row, x.width()), eps).value;
               });
  b.OutputOver("grad_x", grad_out, b.Dtype(), &x);
  const Array* weight = b.call().Find("weight");
  if (weight != nullptr && !b.Has("frozen_weight")) {
    b.OutputOver("grad_weight", *weight, weight->dtype);
  }
  if (!adds) return;
  const Array* grad_sum = b.Has("no_grad_sum")
                              ? nullptr
                              : &b.Activation("grad_sum", shape, x.dtype);
  if (b.Has("f32_residual")) {
    b.OutputOver("grad_residual", grad_sum != nullptr ? *grad_sum : x, x.dtype,
                 &grad_out);
  }
}

void SolveNormBackward(Call& call) {
  Array& x = call[call.op().starts_with("add_") ? "sum" : "x"];
  const std::vector<double>& rstd = call["rstd"].values;
  const Values scale = ScaleOf(call, x.width());
  Values gradient = Exactly(call["grad_out"].values);
  std::vector<Sum> grad_weight(x.width());
  for (int64_t i = 0; i < std::ssize(rstd); ++i) {
    NormalizeBackward(RowOf(x.values, i, x.width()), rstd[i], scale,
                      RowOf(gradient, i, x.width()), grad_weight);
  }
  if (const Array* grad_sum = call.Find("grad_sum")) {
    for (size_t i = 0; i < gradient.size(); ++i) {
      gradient[i] = gradient[i] + grad_sum->values[i];
    }
  }
  call.Expect("grad_residual", gradient);
  call.Expect("grad_x", std::move(gradient));
  call.Expect("grad_weight", Totals(grad_weight));
}

void AddNormFamilies(std::vector<Family>& families) {
  families.push_back(RowFamily(
      "rms_norm add_rms_norm", "gemma_rms_norm", DescribeNorm, SolveNorm,
      "in_place,in_place "
      "crossed,rstd,no_weight,offset,eps,round_before_weight,f32_weight,"
      "f32_out,f32_residual f32_weight f32_out rstd,no_weight offset,"
      "round_before_weight offset f32_weight,round_before_weight f32_residual,"
      "in_place f32_residual rstd,any_dtypes,large,small,nan,infinity,"
      "subnormal"));
  families.push_back(RowFamily(
      "rms_norm_backward add_rms_norm_backward", "gemma_rms_norm_backward",
      DescribeNormBackward, SolveNormBackward,
      "in_place,in_place crossed f32_residual,no_weight,frozen_weight,offset "
      "eps,no_grad_sum,f32_weight,"
      "f32_residual f32_weight,f32_residual f32_weight f32_out,"
      "in_place f32_residual,any_dtypes,large,small,nan,infinity,subnormal"));
  families.push_back(RowFamily(
      "rms_norm_fp8", "", DescribeNormFp8, SolveNorm,
      "residual,block128,given_scale,given_scale saturate,no_weight,offset eps,"
      "residual block128,residual f32_residual f32_weight,any_dtypes,large,"
      "subnormal"));
}

const FamilyRegistration kNormFamilies(AddNormFamilies);

}  // namespace
}  // namespace treadle::selftest
