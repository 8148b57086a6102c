// experts and its gradients, as grouped products of rows that are sorted by
// expert. The policy chooses the provider of the activation.
#include "ops/experts.h"

#include <cstdint>
#include <initializer_list>

#include "backends/ascend/aclnn/arithmetic.h"
#include "backends/ascend/aclnn/expert_rows.h"
#include "backends/ascend/aclnn/product.h"
#include "backends/ascend/aclnn/provider.h"
#include "treadle/ops/gated.h"

namespace treadle::ascend {
namespace {

// The forward and the backward have the same limits.
const char* ExpertsObstacle(const ExpertsBlock& p) {
  constexpr int64_t kMostGroups = 1024, kMostChoices = 512;
  constexpr int64_t kMostSlots = (1 << 24) - 2;
  if (p.choices.experts > kMostGroups) {
    return "CANN's grouped product takes at most 1024 experts";
  }
  if (p.width == 0 || p.gate.inner == 0 || p.width > kLongestInnerAxis ||
      2 * p.gate.inner > kLongestInnerAxis) {
    return "CANN's grouped product takes widths from 1 to 65535";
  }
  if (p.choices.top_k > kMostChoices || p.choices.slots() > kMostSlots) {
    return "CANN permutes at most 512 choices of a token, and 2^24 - 2 in all";
  }
  return nullptr;
}

// Returns whether there are rows to multiply. With none, the outputs are zeros.
bool Begin(Sequence& s, const ExpertsBlock& p,
           std::initializer_list<const treadle_tensor*> outputs) {
  if (p.choices.slots() > 0) {
    if (const char* obstacle = ExpertsObstacle(p)) s.Refuse(obstacle);
    return s.ok();
  }
  for (const treadle_tensor* output : outputs) {
    if (output != nullptr) s.Fill(s.Output(*output, TypeOf(*output)), 0.0F);
  }
  return false;
}

// Reads each row as a matrix of this many columns, and transposes that.
Tensor TransposeEachRow(Sequence& s, const Tensor& rows, int64_t columns) {
  const Tensor matrices =
      Reshape(rows, {rows.shape[0], rows.shape[1] / columns, columns});
  return ReshapeLike(s.Clone(matrices.Transpose(1, 2), TypeOf(rows)), rows);
}

Tensor GateFirst(Sequence& s, const ExpertGate& gate, const Tensor& projected) {
  return gate.is_interleaved ? TransposeEachRow(s, projected, 2) : projected;
}

// `silu` and `gelu` have the tensors, and get the options here.
template <typename Args, typename Silu, typename Gelu>
void RunActivation(Sequence& s, const Args& a, Silu silu, Gelu gelu) {
  gelu.exact = a.exact;
  silu.limit = a.limit;
  silu.alpha_minus_one = a.alpha_minus_one;
  silu.up_offset = a.up_offset;
  a.gelu != 0 ? s.Run(gelu) : s.Run(silu);
}

// out[e] = the sum of weight * row over the rows of expert e, formed in f32.
void SumByExpert(Sequence& s, const ExpertRows& sorted, const Tensor& rows,
                 const Tensor& weights, const treadle_tensor& out) {
  const Tensor sums = s.Output(out, kF32);
  const Sequence::Scope scope(s);
  sorted.MultiplyAcross(s.Input(rows, kF32), weights,
                        Reshape(sums, {out.shape[0], out.shape[1], 1}));
}

// Adds each f32 row's dot product with `others` to `sums`.
void AddDots(Sequence& s, const Tensor& rows, const Tensor& others,
             const Tensor& sums) {
  const Sequence::Scope scope(s);
  s.Call(aclnn::kInplaceAdd, sums,
         SumAlong(s, Times(s, rows, s.Input(others, kF32)), 1), 1.0F);
}

struct ExpertsOnCann : AclnnProvider<ExpertsOnCann> {
  static void Describe(Sequence& s, const ExpertsArgs& a) {
    const ExpertsBlock p = ExpertsBlockOf(a);
    if (!Begin(s, p, {a.out})) return;
    const ExpertRows sorted(s, *a.x, *a.ids, p.choices.experts);
    const Tensor projected =
        sorted.Multiply(sorted.x(), Transposed(*a.gate_up), a.gate_up_bias);
    if (a.projected != nullptr) {
      sorted.Unsort(projected, s.Output(*a.projected, p.dtype));
    }
    const Tensor halves = GateFirst(s, p.gate, projected);
    const Tensor hidden =
        s.Temporary({p.choices.slots(), p.gate.inner}, p.dtype);
    RunActivation(s, a, SiluAndMulArgs{.x = &halves, .out = &hidden},
                  GeluAndMulArgs{.x = &halves, .out = &hidden});
    const Tensor results =
        sorted.Multiply(hidden, Transposed(*a.down), a.down_bias);
    sorted.Combine(results, a.weights, s.Output(*a.out, p.dtype));
  }

  static void Describe(Sequence& s, const ExpertsBackwardArgs& a) {
    const ExpertsBlock p = ExpertsBlockOf(a);
    if (!Begin(s, p,
               {a.grad_x, a.grad_gate_up, a.grad_down, a.grad_gate_up_bias,
                a.grad_down_bias})) {
      return;
    }
    const int64_t count = p.choices.slots();
    const ExpertRows sorted(s, *a.x, *a.ids, p.choices.experts);
    const Tensor slots = sorted.Slots();
    const Tensor weights =
        SelectRows(s, Reshape(s.Input(*a.weights, kF32), {count, 1}), slots);
    const Tensor upstream = sorted.SortTokens(*a.grad_out);
    const Tensor halves = GateFirst(
        s, p.gate, SelectRows(s, s.Input(*a.projected, p.dtype), slots));

    // The hidden rows and their gradient stay in f32 until they have met the
    // weights, so that each is rounded once.
    const Tensor unweighted =
        s.Input(sorted.Multiply(upstream, Tensor(*a.down)), kF32);
    const Tensor grad_hidden = Times(s, unweighted, weights);
    const Tensor hidden = s.TemporaryLike(unweighted, kF32);
    Tensor grads = s.TemporaryLike(halves, p.dtype);
    RunActivation(s, a,
                  SiluAndMulBackwardArgs{.grad_out = &grad_hidden,
                                         .x = &halves,
                                         .grad_x = &grads,
                                         .out = &hidden},
                  GeluAndMulBackwardArgs{.grad_out = &grad_hidden,
                                         .x = &halves,
                                         .grad_x = &grads,
                                         .out = &hidden});
    if (p.gate.is_interleaved) grads = TransposeEachRow(s, grads, p.gate.inner);

    if (a.grad_weights != nullptr) {
      const Tensor sums = Full(s, {count, 1}, kF32, 0.0F);
      AddDots(s, unweighted, hidden, sums);
      if (a.down_bias != nullptr) {
        const Sequence::Scope scope(s);
        const Tensor experts = SelectRows(s, sorted.ids().inside, slots);
        AddDots(s, SelectRows(s, s.Input(*a.down_bias, kF32), experts),
                upstream, sums);
      }
      sorted.Unsort(sums, ReshapeLike(s.Output(*a.grad_weights, kF32), sums));
    }
    if (a.grad_down != nullptr) {
      const Tensor out = s.Output(*a.grad_down, p.dtype);
      const Sequence::Scope scope(s);
      sorted.MultiplyAcross(upstream,
                            s.Input(Times(s, hidden, weights), p.dtype), out);
    }
    if (a.grad_down_bias != nullptr) {
      SumByExpert(s, sorted, upstream, weights, *a.grad_down_bias);
    }
    if (a.grad_gate_up != nullptr) {
      sorted.MultiplyAcross(grads, sorted.x(),
                            s.Output(*a.grad_gate_up, p.dtype));
    }
    if (a.grad_gate_up_bias != nullptr) {
      SumByExpert(s, sorted, grads, Full(s, {count, 1}, kF32, 1.0F),
                  *a.grad_gate_up_bias);
    }
    if (a.grad_x != nullptr) {
      const Tensor terms = sorted.Multiply(grads, Tensor(*a.gate_up));
      sorted.Combine(terms, nullptr, s.Output(*a.grad_x, p.dtype));
    }
  }
};

const Registration<ExpertsOnCann, ExpertsOps> kExpertsOnCann;

}  // namespace
}  // namespace treadle::ascend
