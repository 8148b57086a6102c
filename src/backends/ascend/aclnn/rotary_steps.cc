#include "backends/ascend/aclnn/rotary_steps.h"

#include <cstdint>
#include <limits>

#include "backends/ascend/aclnn/arithmetic.h"
#include "ops/rotary.h"

namespace treadle::ascend {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

Tensor ViewOf(const RotaryProblem& p, const Heads& heads, int64_t count,
              int64_t channels) {
  return Tensor(heads.data, heads.dtype, {p.batch, p.tokens, count, channels},
                p.device)
      .WithStrides({heads.batch_stride, heads.token_stride, heads.head_stride,
                    heads.step});
}

// Each token's row of the table: its cosines, then its sines.
Tensor GatherRows(Sequence& s, const RotaryProblem& p) {
  const Tensor rows =
      s.Temporary({p.batch * p.tokens, p.rotary_dim}, p.cos.dtype);
  if (p.max_position == 0) {
    s.Fill(rows, kNan);
    return rows;
  }
  const Tensor table =
      Tensor(p.cos.data, p.cos.dtype, {p.max_position, p.rotary_dim}, p.device)
          .WithStrides({p.cos.token_stride, p.cos.step});
  const ClampedIndices positions = ClampPositions(s, p);
  s.Call(aclnn::kIndexSelect, s.Input(table, p.cos.dtype), 0, positions.inside,
         rows);
  s.Call(aclnn::kInplaceMaskedFillScalar, rows,
         Reshape(positions.outside, {rows.shape[0], 1}), kNan);
  return rows;
}

}  // namespace

Tensor HeadsView(const RotaryProblem& p, const RotarySide& side,
                 const Heads& heads) {
  return ViewOf(p, heads, side.heads, p.head_size);
}

Tensor PairMembers(const RotaryProblem& p, const Tensor& heads, int member) {
  const int64_t pairs = p.rotary_dim / 2;
  Tensor members =
      heads.Slice(3, p.interleaved ? member : member * pairs, pairs);
  if (p.interleaved) members.strides[3] *= 2;
  return members;
}

ClampedIndices ClampPositions(Sequence& s, const RotaryProblem& p) {
  return ClampIndices(s, ViewOf(p, p.positions, 1, 1), p.max_position);
}

Angles AnglesOf(Sequence& s, const RotaryProblem& p) {
  const int64_t pairs = p.rotary_dim / 2;
  Angles angles{ViewOf(p, p.cos, 1, pairs), ViewOf(p, p.sin, 1, pairs)};
  if (p.positions) {
    const Tensor rows =
        Reshape(GatherRows(s, p), {p.batch, p.tokens, 1, p.rotary_dim});
    angles = {rows.Slice(3, 0, pairs), rows.Slice(3, pairs, pairs)};
  }
  if (p.inverse) angles.sin = Scaled(s, s.Input(angles.sin, p.sin.dtype), -1);
  return angles;
}

Angles ChannelAnglesOf(Sequence& s, const RotaryProblem& p, DataType dtype) {
  Angles angles = AnglesOf(s, p);
  for (Tensor* values : {&angles.cos, &angles.sin}) {
    const Tensor both =
        s.Temporary({p.batch, p.tokens, 1, p.rotary_dim}, dtype);
    s.Copy(PairMembers(p, both, 0), *values);
    s.Copy(PairMembers(p, both, 1), *values);
    *values = both;
  }
  return angles;
}

DataType SharedType(const RotaryProblem& p) {
  for (const Heads& heads :
       {p.query.in, p.query.out, p.key.in, p.key.out, p.sin}) {
    if (heads && heads.dtype != p.cos.dtype) return kF32;
  }
  return p.cos.dtype;
}

}  // namespace treadle::ascend
