// The native providers of the rotations and their gradients.
#include "ops/rotary.h"

#include "backends/ascend/native/weight_gradient.h"

namespace treadle::ascend::native {
namespace {

Matrix MatrixOfHeads(const Heads& heads) {
  return {StripOf(heads, heads.head_stride),
          {heads.batch_stride, heads.token_stride}};
}

Matrix MatrixOfTable(const RotaryProblem& p, const Heads& table) {
  if (!p.positions) return MatrixOfHeads(table);
  return {StripOf(table, table.token_stride), {}};
}

// In place, the channels that pass through need not be touched.
int64_t ChannelsToMove(const RotaryProblem& p) {
  const bool in_place =
      p.query.in.data == p.query.out.data && p.key.in.data == p.key.out.data;
  return in_place && !p.normalize ? p.rotary_dim : p.head_size;
}

RotarySections SectionsOf(const Sections& sections) {
  return {.axes = sections ? Sections::kAxes : 1,
          .pairs = {static_cast<int32_t>(sections.time),
                    static_cast<int32_t>(sections.height),
                    static_cast<int32_t>(sections.width)},
          .interleaved = sections.interleaved};
}

RotaryArgs Describe(const RotaryProblem& p) {
  const int64_t width = ChannelsToMove(p);
  Plan plan(p.device, RotaryArgs::kFootprint, width);
  const auto describe = [&](const RotarySide& side) {
    RotaryHeads heads{};
    heads.tiling =
        plan.AddRows(width > 0 ? p.batch * p.tokens : 0, side.heads, width);
    heads.in = MatrixOfHeads(side.in);
    heads.out = MatrixOfHeads(side.out);
    heads.weight = StripOf(side.weight);
    return heads;
  };
  RotaryArgs args{};
  args.sides[0] = describe(p.query);
  args.sides[1] = describe(p.key);
  args.layout = plan.layout();
  args.axes = {{p.batch, p.tokens}, 2};
  args.cos = MatrixOfTable(p, p.cos);
  args.sin = MatrixOfTable(p, p.sin);
  args.positions = MatrixOfHeads(p.positions);
  args.sections = SectionsOf(p.sections);
  args.max_position = p.max_position;
  args.pairs = static_cast<int32_t>(p.rotary_dim / 2);
  args.table_step = static_cast<int32_t>(p.cos.step);
  args.interleaved = p.interleaved;
  args.inverse = p.inverse;
  args.norm = p.normalize ? HeadNorm::kBefore : HeadNorm::kNone;
  args.settings = {width > 0 ? 1 / static_cast<float>(width) : 0, p.eps,
                   p.weight_offset, p.round_before_weight};
  return args;
}

struct Rotary : KernelProvider {
  static Answer Accepts(const Context& /*context*/, const RotaryProblem& p) {
    if (ChannelsToMove(p) > kMaxPitch) {
      return Refuse("a head has more than 2048 channels");
    }
    // An interleaved, pre-gathered table holds each value twice. With sections,
    // a tile would not hold three such rows.
    const int64_t max_step = p.sections ? 1 : 2;
    if (p.rotary_dim > 2 &&
        (p.cos.step != p.sin.step || p.cos.step < 1 || p.cos.step > max_step)) {
      return Refuse("the last axis of a table needs stride 1");
    }
    return AcceptAdjacent({p.query.in, p.query.out, p.query.weight, p.key.in,
                           p.key.out, p.key.weight});
  }

  static treadle_status Run(const Context& context, const RotaryProblem& p) {
    return Launch(context, p.device, Describe(p));
  }
};

struct WeightGradients {
  WeightGradients(const QkNormRotaryBackwardProblem& p, int cores)
      : query(p.grad_q_weight, p.rotation.head_size, cores),
        key(p.grad_k_weight, p.rotation.head_size, cores,
            query.workspace_size()) {}

  WeightGradient query, key;
};

struct QkNormRotaryBackward : KernelProvider {
  static Answer Accepts(const Context& context,
                        const QkNormRotaryBackwardProblem& p) {
    const Answer rotation = Rotary::Accepts(context, p.rotation);
    if (rotation.fit == TREADLE_FIT_NO) return rotation;
    const WeightGradients gradients(p, Describe(p.rotation).layout.cores);
    return AcceptAdjacent({p.query, p.key, p.grad_q_weight, p.grad_k_weight},
                          gradients.key.workspace_size());
  }

  static treadle_status Run(const Context& context,
                            const QkNormRotaryBackwardProblem& p) {
    const Device device = p.rotation.device;
    RotaryArgs args = Describe(p.rotation);
    const WeightGradients gradients(p, args.layout.cores);
    args.norm = HeadNorm::kGradientAfter;
    args.sides[0].x = MatrixOfHeads(p.query);
    args.sides[0].shares = gradients.query.Shares(context);
    args.sides[1].x = MatrixOfHeads(p.key);
    args.sides[1].shares = gradients.key.Shares(context);
    TREADLE_RETURN_IF_ERROR(Launch(context, device, args));
    TREADLE_RETURN_IF_ERROR(gradients.query.Sum(context, device));
    return gradients.key.Sum(context, device);
  }
};

const Registration<Rotary, RotaryOps> kRotary;
const Registration<QkNormRotaryBackward, QkNormRotaryBackwardOps> kBackward;

}  // namespace
}  // namespace treadle::ascend::native
