// Rotations by CANN's fused operator where it applies, else by arithmetic.
#include "backends/ascend/aclnn/rotary.h"

#include <cstdint>

#include "backends/ascend/aclnn/arithmetic.h"
#include "backends/ascend/aclnn/provider.h"
#include "backends/ascend/aclnn/rotary_steps.h"
#include "backends/ascend/rotary_limits.h"
#include "ops/rotary.h"

namespace treadle::ascend {
namespace {

constexpr int64_t kFusedHeadSize = 128;
// Five f32 copies of a token's heads must fit a core's buffer.
constexpr int64_t kMostFusedHeads = 72;
constexpr int64_t kTokensBeforeHeads = 1;

bool CanFuse(const RotaryProblem& p) {
  return p.head_size == kFusedHeadSize && p.rotary_dim == p.head_size &&
         !p.interleaved && p.query.heads > 0 && p.key.heads > 0 &&
         p.query.heads + p.key.heads <= kMostFusedHeads;
}

void RotateFused(Sequence& s, const RotaryProblem& p) {
  // The kernel widens bf16, but would compute f16 in f16.
  const DataType dtype =
      SharedType(p) == DataType::kBFloat16 ? DataType::kBFloat16 : kF32;
  const Angles angles = ChannelAnglesOf(s, p, dtype);
  const auto start = [&](const RotarySide& side) {
    const Tensor heads = s.Output(HeadsView(p, side, side.out), dtype);
    s.Copy(heads, HeadsView(p, side, side.in));
    return heads;
  };
  const Tensor query = start(p.query);
  const Tensor key = start(p.key);
  s.Call(aclnn::kApplyRotaryPosEmbV2, query, key, angles.cos, angles.sin,
         kTokensBeforeHeads, "half");
}

void RotatePairs(Sequence& s, const RotaryProblem& p) {
  const Angles angles = WideAnglesOf(s, p);
  for (const RotarySide* side : {&p.query, &p.key}) {
    if (side->heads == 0) continue;
    const RotatedPairs pairs =
        RotatePairsOf(s, p, angles, HeadsView(p, *side, side->in));
    const Tensor out = HeadsView(p, *side, side->out);
    s.Deliver(PairMembers(p, out, 0), pairs.first);
    s.Deliver(PairMembers(p, out, 1), pairs.second);
  }
}

void PassOtherChannels(Sequence& s, const RotaryProblem& p) {
  for (const RotarySide* side : {&p.query, &p.key}) {
    if (side->in.data == side->out.data) continue;
    const auto rest = [&](const Heads& heads) {
      return HeadsView(p, *side, heads)
          .Slice(3, p.rotary_dim, p.head_size - p.rotary_dim);
    };
    s.Deliver(rest(side->out), s.Clone(rest(side->in), side->in.dtype));
  }
}

struct Rotary : AclnnProvider<Rotary> {
  template <typename Args>
  static void Describe(Sequence& s, const Args& args) {
    if (const char* obstacle = OptionObstacle(args)) return s.Refuse(obstacle);
    RotateHeads(s, Lower(args));
  }
};

const Registration<Rotary, PlainRotaryOps> kRotary;

}  // namespace

Angles WideAnglesOf(Sequence& s, const RotaryProblem& p) {
  const Angles angles = AnglesOf(s, p);
  return {s.Input(angles.cos, kF32), s.Input(angles.sin, kF32)};
}

RotatedPairs RotatePairsOf(Sequence& s, const RotaryProblem& p,
                           const Angles& angles, const Tensor& heads) {
  const Tensor x = s.Input(PairMembers(p, heads, 0), kF32);
  const Tensor y = s.Input(PairMembers(p, heads, 1), kF32);
  const Tensor x_cos = Times(s, x, angles.cos);
  const Tensor y_cos = Times(s, y, angles.cos);
  return {Plus(s, x_cos, Times(s, y, angles.sin), -1),
          Plus(s, y_cos, Times(s, x, angles.sin))};
}

void RotateHeads(Sequence& s, const RotaryProblem& p) {
  if (IsEmpty(p)) return;
  if (CanFuse(p)) return RotateFused(s, p);
  if (p.rotary_dim > 0) RotatePairs(s, p);
  PassOtherChannels(s, p);
}

}  // namespace treadle::ascend
