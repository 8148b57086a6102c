// The rotations. Neighbouring threads take the heads of one token, query and
// key alike, so that its row of the table is fetched once.
#include "backends/cuda/native/rotary.cuh"

namespace treadle::cuda {
namespace {

struct Params : RotaryProblem {
  PackGrid grid;  // Its rows are heads, and its packs are their slots.
  Divider heads_of_token;
  Divider tokens_of_batch;
  float inverse_width;
};

// What one thread works on.
struct Place {
  TREADLE_DEVICE explicit Place(const Params& p) {
    exists = p.grid.Find(batch, slot);
    head = p.heads_of_token.Split(batch);
    token = p.tokens_of_batch.Split(batch);
    side = head < p.query.heads ? &p.query : &p.key;
    if (head >= p.query.heads) head -= p.query.heads;
  }

  TREADLE_DEVICE int64_t Of(const Heads& heads) const { return heads.Offset(batch, token, head); }

  // Returns whether the token's position is inside the table.
  TREADLE_DEVICE bool FindTable(const Params& p, int64_t& cos, int64_t& sin) const {
    cos = p.cos.Offset(batch, token, 0);
    sin = p.sin.Offset(batch, token, 0);
    if (!p.positions) return true;
    const int64_t position = LoadIndex(p.positions, p.positions.Offset(batch, token, 0));
    const bool inside = position >= 0 && position < p.max_position;
    cos = sin = (inside ? position : 0) * p.cos.token_stride;
    return inside;
  }

  bool exists;
  int64_t slot = 0;
  int64_t batch, token, head;
  const RotarySide* side;
};

template <typename A, bool kNormalizes>
__global__ void __launch_bounds__(256) RotaryKernel(const __grid_constant__ Params p) {
  const Place place(p);
  if (!kNormalizes && !place.exists) return;
  const Vector in = A::At(place.side->in, place.Of(place.side->in));
  const Vector out = A::At(place.side->out, place.Of(place.side->out));
  const int width = place.exists ? static_cast<int>(p.head_size) : 0;
  const int slot = static_cast<int>(place.slot);
  const int rotating_slots = static_cast<int>(p.rotary_dim) / kTwoPacks;
  const bool rotates = kNormalizes || slot < rotating_slots;
  const bool apart = kNormalizes || (rotates && !p.interleaved);
  const int first = apart ? slot : 2 * slot;
  const int second = first + (apart ? rotating_slots : 1);
  WaitForEarlierKernels();

  const auto raw_x = A::Load(in, first, width);
  const auto raw_y = A::Load(in, second, width);
  int64_t cos_at;
  int64_t sin_at;
  const bool inside = place.FindTable(p, cos_at, sin_at);
  const auto raw_cos = A::Load(A::At(p.cos, cos_at), slot, rotates && inside ? width : 0);
  const auto raw_sin = A::Load(A::At(p.sin, sin_at), slot, rotates && inside ? width : 0);
  Floats x;
  Floats y;
  if constexpr (kNormalizes) {
    const Vector& weight = place.side->weight;
    const auto x_weight = A::LoadWeight(weight, first, width);
    const auto y_weight = A::LoadWeight(weight, second, width);
    x = A::Widen(raw_x, in);
    y = A::Widen(raw_y, in);
    const float rstd = Rstd(ReduceLanes<Sum>(SumOfSquares(x) + SumOfSquares(y), rotating_slots), p.inverse_width, p.eps);
    x = A::Round(Normalized<A>(x, rstd, A::Scale(x_weight, weight, p.weight_offset), p.round_before_weight, in), out);
    y = A::Round(Normalized<A>(y, rstd, A::Scale(y_weight, weight, p.weight_offset), p.round_before_weight, in), out);
  } else {
    x = A::Widen(raw_x, in);
    y = A::Widen(raw_y, in);
  }
  if (rotates) {
    const Floats cos = A::Widen(raw_cos, p.cos);
    Floats sin = A::Widen(raw_sin, p.sin);
    const float sign = !inside ? NotANumber() : p.inverse ? -1.0F : 1.0F;
    TREADLE_UNROLLED(j, kPack) sin[j] *= sign;
    if (apart) {
      TREADLE_UNROLLED(j, kPack) RotatePair(x[j], y[j], cos[j], sin[j]);
    } else {
      TREADLE_UNROLLED(j, kPack / 2) {
        RotatePair(x[2 * j], x[2 * j + 1], cos[j], sin[j]);
        RotatePair(y[2 * j], y[2 * j + 1], cos[j + kPack / 2], sin[j + kPack / 2]);
      }
    }
  }
  A::Write(out, first, width, x);
  A::Write(out, second, width, y);
}

// For any layout: a pair to a thread.
__global__ void __launch_bounds__(256) RotaryPairKernel(const __grid_constant__ Params p) {
  const Place place(p);
  if (!place.exists) return;
  const Heads& in = place.side->in;
  const Heads& out = place.side->out;
  const bool rotates = place.slot < p.rotary_dim / 2;
  const bool apart = rotates && !p.interleaved;
  const int64_t first = apart ? place.slot : 2 * place.slot;
  const int64_t second = min(first + (apart ? p.rotary_dim / 2 : 1), p.head_size - 1);
  WaitForEarlierKernels();
  float x = LoadFloat(in, place.Of(in) + first * in.step);
  float y = LoadFloat(in, place.Of(in) + second * in.step);
  if (rotates) {
    int64_t cos_at;
    int64_t sin_at;
    if (place.FindTable(p, cos_at, sin_at)) {
      const float sin = LoadFloat(p.sin, sin_at + place.slot * p.sin.step);
      RotatePair(x, y, LoadFloat(p.cos, cos_at + place.slot * p.cos.step), p.inverse ? -sin : sin);
    } else {
      x = y = NotANumber();
    }
  }
  StoreFloat(out, place.Of(out) + first * out.step, x);
  StoreFloat(out, place.Of(out) + second * out.step, y);
}

treadle_status NormalizeThenRotate(const Context& context, RotaryProblem p) {
  for (RotarySide* side : {&p.query, &p.key}) {
    TREADLE_RETURN_IF_ERROR(RunNorm(context, HeadNorm(p, *side, side->in, side->out)));
    side->in = side->out;
    side->weight = {};
  }
  p.normalize = false;
  return RunRotary(context, p);
}

struct Rotary : AlwaysTuned {
  static treadle_status Run(const Context& context, const RotaryProblem& p) { return RunRotary(context, p); }
};
const Registration<Rotary, RotaryOps> kRotary;

}  // namespace

treadle_status RunRotary(const Context& context, const RotaryProblem& p) {
  const Profile profile = ProfileOf(p);
  if (p.normalize && !NormFuses(p, profile)) return NormalizeThenRotate(context, p);
  const int64_t heads = p.query.heads + p.key.heads;
  const bool in_place = p.query.in.data == p.query.out.data && p.key.in.data == p.key.out.data;
  const PackGrid grid(p.batch * p.tokens * heads, CeilDiv(in_place ? p.rotary_dim : p.head_size, profile.packed() ? kTwoPacks : 2));
  const auto kernel = !profile.packed() ? RotaryPairKernel : profile.ChoosePacked<kNoExtras>([&]<typename A>(A) {
    return p.normalize ? RotaryKernel<A, true> : RotaryKernel<A, false>;
  });
  return Launch(kernel, grid.ToLaunch(p.device), context, p.device, Params{p, grid, Divider(heads), Divider(p.tokens), InverseWidth(p.head_size)});
}

}  // namespace treadle::cuda
