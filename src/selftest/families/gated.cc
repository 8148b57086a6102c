// The gated activations. A shape is that of the forward result.
#include <algorithm>
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

constexpr double kGateSize = 6;

// Halves of one column each make the gates and the values alternate.
Shape ResultShape(const Builder& b) {
  const bool adds_axis =
      b.Has("alternating") && b.Is("_and_mul") && b.shape().size() < 8;
  return adds_axis ? Join(b.shape(), {1}) : b.shape();
}

// The even and the odd columns of one buffer.
std::vector<View> PlaceAlternating(Builder& b, const Shape& shape) {
  const Shape doubled = Join(Leading(shape), {2 * shape.back()});
  View even = b.Has("in_place") ? b.PlaceDense(b.Dtype(), doubled)
                                : b.Place(b.Dtype(), doubled);
  even.shape = shape;
  View odd = even;
  odd.offset += even.strides.back();
  odd.strides.back() = even.strides.back() *= 2;
  if (b.Has("up_first")) return {odd, even};
  return {even, odd};
}

// Returns the tensor that the forward result may overwrite, if there is one.
const Array* DescribeInputs(Builder& b, Shape shape) {
  b.SetFlag("exact");
  if (b.Is("silu") || b.Is("swiglu")) DescribeSiluOptions(b);
  if (b.Is("_and_mul")) {
    const int64_t rank = std::ssize(shape);
    int64_t dim = b.Has("first_dim") ? 0 : -1;
    if (b.Has("middle_dim") && rank > 1) dim = -2;
    b.Set("dim", static_cast<double>(dim));
    shape[(dim + rank) % rank] *= 2;
    b.Activation("x", shape, b.Dtype(), kGateSize);
    return nullptr;
  }
  if (!b.Has("fused") && !b.Has("alternating")) {
    b.Activation("gate", shape, b.Dtype(), kGateSize);
    return &b.Activation("x", shape, b.Dtype());
  }
  const std::vector<View> halves =
      b.Has("alternating") ? PlaceAlternating(b, shape)
                           : b.PlaceFused(b.Dtype(), Leading(shape),
                                          {shape.back(), shape.back()});
  b.call().Add("gate", halves[0], b.Activations(halves[0], kGateSize));
  return &b.call().Add("x", halves[1], b.Activations(halves[1], 2));
}

void DescribeGated(Builder& b) {
  if (const Array* x = DescribeInputs(b, ResultShape(b))) {
    b.OutputOver("out", *x, b.Dtype("f32_out"), b.call().Find("gate"));
  } else {
    b.Output("out", ResultShape(b), b.Dtype("f32_out"));
  }
}

void DescribeGatedFp8(Builder& b) {
  DescribeInputs(b, QuantizedShape(b));
  DescribeQuantized(b, QuantizedShape(b));
}

void DescribeGatedBackward(Builder& b) {
  DescribeInputs(b, ResultShape(b));
  const Array& grad_out =
      b.Activation("grad_out", ResultShape(b), b.Dtype("f32_out"));
  const Array& x = b.call()["x"];
  const Array* gate = b.call().Find("gate");
  b.OutputOver("grad_x", x, b.Dtype(), gate);
  if (gate != nullptr) b.OutputOver("grad_gate", *gate, b.Dtype(), &grad_out);
  if (b.Has("out")) {
    b.OutputOver("out", grad_out, b.Dtype(), gate != nullptr ? &x : nullptr);
  }
}

// The elements from a gate to its value, where both are in x.
int64_t HalfDistance(const Call& call) {
  const Shape& shape = call["x"].shape;
  const int64_t rank = std::ssize(shape);
  const int64_t dim = (static_cast<int64_t>(call.Scalar("dim")) + rank) % rank;
  return shape[dim] / 2 * DenseStrides(shape)[dim];
}

void SolveGated(Call& call) {
  const auto activate = call.op().starts_with('s') ? Silu
                        : call.Flag("exact")       ? ExactGelu
                                                   : TanhGelu;
  const double limit = call.Flag("limit") ? call.Scalar("limit") : kInfinity;
  const Approx alpha = Constant(1 + call.Scalar("alpha_minus_one"));
  const double up_offset = call.Scalar("up_offset");
  const std::vector<double>& x = call["x"].values;
  const bool halves = call.Find("gate") == nullptr;
  const std::vector<double>& gates = halves ? x : call["gate"].values;
  const int64_t distance = halves ? HalfDistance(call) : 0;
  const Array* grad_out = call.Find("grad_out");
  Values out(halves ? x.size() / 2 : x.size());
  Values grad_x(grad_out != nullptr ? x.size() : 0);
  Values grad_gate(halves ? 0 : grad_x.size());
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const int64_t gate_at = halves ? i + i / distance * distance : i;
    const double up = x[gate_at + distance];
    Approx value = std::clamp(up, -limit, limit);
    if (up_offset != 0) value = value + up_offset;
    const double capped = std::min(gates[gate_at], limit);
    const Activated gate =
        alpha.value == 1 ? activate(capped) : Swish(capped, alpha);
    out[i] = gate.value * value;
    if (grad_out == nullptr) continue;
    const double upstream = grad_out->values[i];
    grad_x[gate_at + distance] =
        std::abs(up) > limit ? 0 : upstream * gate.value;
    (halves ? grad_x : grad_gate)[gate_at] =
        gates[gate_at] > limit ? 0 : Approx(upstream) * value * gate.slope;
  }
  if (call.op().ends_with("fp8")) return ExpectQuantized(call, std::move(out));
  call.Expect("out", std::move(out));
  call.Expect("grad_x", std::move(grad_x));
  call.Expect("grad_gate", std::move(grad_gate));
}

void AddGatedFamilies(std::vector<Family>& families) {
  families.push_back(RowFamily(
      "silu_and_mul", "gelu_and_mul", DescribeGated, SolveGated,
      "exact,first_dim,middle_dim exact,f32_out,any_dtypes,large,large exact,"
      "small,nan,nan exact,infinity,subnormal,limit,alpha,up_offset,limit "
      "alpha up_offset f32_out,limit nan,limit "
      "infinity,alternating,alternating limit alpha up_offset"));
  families.push_back(
      RowFamily("", "swiglu geglu", DescribeGated, SolveGated,
                "exact,in_place,in_place crossed,fused,fused "
                "in_place,f32_out,any_dtypes,large,nan,"
                "infinity exact,subnormal,limit alpha up_offset,limit in_place "
                "fused,alternating,alternating in_place,alternating up_first "
                "limit alpha up_offset"));
  families.push_back(RowFamily(
      "silu_and_mul_backward", "gelu_and_mul_backward", DescribeGatedBackward,
      SolveGated,
      "exact,out,in_place,in_place out,first_dim out,middle_dim exact,f32_out,"
      "any_dtypes out,large,large "
      "exact,small,nan,infinity,subnormal,limit,alpha,up_offset,limit alpha "
      "up_offset out in_place,limit nan,limit infinity,alternating,alternating "
      "limit alpha up_offset out"));
  families.push_back(RowFamily(
      "", "swiglu_backward geglu_backward", DescribeGatedBackward, SolveGated,
      "exact,out,in_place,in_place out,in_place crossed out,fused,fused "
      "in_place,f32_out,"
      "any_dtypes out,large,nan,infinity exact,subnormal,limit alpha up_offset "
      "out,limit any_dtypes,alternating,alternating up_first in_place "
      "out,alternating up_first limit alpha up_offset"));
  families.push_back(RowFamily(
      "silu_and_mul_fp8", "", DescribeGatedFp8, SolveGated,
      "block128,given_scale,given_scale saturate,large,small block128,"
      "subnormal"));
}

const FamilyRegistration kGatedFamilies(AddGatedFamilies);

}  // namespace
}  // namespace treadle::selftest
