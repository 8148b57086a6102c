// The gated activations and their gradients.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_GATED_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_GATED_H_

#include "backends/ascend/native/kernels/alternation.h"
#include "backends/ascend/native/kernels/swish.h"

namespace treadle::ascend::native {

class GatedKernel {
 public:
  AICORE GatedKernel(Core& core, const GatedArgs& args)
      : core_(core),
        a_(args),
        alternation_(core),
        gate_(AllocateOperand()),
        value_(AllocateOperand()),
        active_(AllocateOperand()),
        t_(AllocateOperand()),
        u_(AllocateOperand()),
        slope_(AllocateOperand()),
        backward_(IsGiven(args.grad_out)) {
    if (HasAlternation()) alternation_.Prepare(args, slope_, u_);
  }

  // Every input is read before an output, which may replace it, is written.
  AICORE void Run(const Place& place) {
    const Region tile = place.region();
    if (a_.inputs == Pairing::kApart) {
      core_.Read(tile, gate_, place.In(a_.gate, a_.axes));
      core_.Read(tile, value_, place.In(a_.value, a_.axes));
    } else {
      alternation_.Read(tile, gate_, value_, place.InPairs(a_.gate, a_.axes));
    }
    if (a_.activation == Gate::kSilu) Silu(tile);
    if (a_.activation == Gate::kGeluTanh) GeluTanh(tile);
    if (a_.activation == Gate::kGeluErf) GeluErf(tile);

    const Buffer up = Up(tile);
    if (backward_) {
      core_.Read(tile, u_, place.In(a_.grad_out, a_.axes));
      tile.Mul(slope_, slope_, up);
      tile.Mul(slope_, slope_, u_);
      tile.Mul(u_, u_, active_);
    }
    if (IsGiven(a_.out)) {
      tile.Mul(active_, active_, up);
      core_.Write(tile, place.In(a_.out, a_.axes), active_);
    }
    if (backward_) WriteGradients(place);
  }

 private:
  AICORE bool HasAlternation() const {
    return a_.inputs != Pairing::kApart || a_.gradients != Pairing::kApart;
  }

  AICORE Buffer AllocateOperand() const {
    return HasAlternation() ? core_.AllocateHalfTile() : core_.AllocateTile();
  }

  // The gate's is in slope_, and the value's in u_.
  AICORE void WriteGradients(const Place& place) {
    const Region tile = place.region();
    if (a_.silu.has_limit) {
      tile.ClearWhereAbove(slope_, gate_, a_.silu.limit_bits, t_);
      tile.Abs(value_, value_);
      tile.ClearWhereAbove(u_, value_, a_.silu.limit_bits, t_);
    }
    if (a_.gradients == Pairing::kApart) {
      core_.Write(tile, place.In(a_.grad_gate, a_.axes), slope_);
      core_.Write(tile, place.In(a_.grad_value, a_.axes), u_);
    } else {
      alternation_.Write(tile, place.InPairs(a_.grad_gate, a_.axes));
    }
  }

  // PTO does not say that a clamp keeps a NaN. -0 * exp(-|x|) is NaN for a NaN,
  // and -0 for anything else, infinities included.
  AICORE static void KeepNans(const Region& tile, Buffer clamped, Buffer x,
                              Buffer scratch) {
    tile.Abs(scratch, x);
    tile.Scale(scratch, scratch, -1);
    tile.Exp(scratch, scratch);
    tile.Scale(scratch, scratch, -0.0F);
    tile.Add(clamped, clamped, scratch);
  }

  // The value after its limit and offset. It is value_ itself or t_, and may
  // use u_.
  AICORE Buffer Up(const Region& tile) const {
    Buffer up = value_;
    if (a_.silu.has_limit) {
      tile.AtLeast(t_, up, -a_.silu.limit);
      tile.AtMost(t_, t_, a_.silu.limit);
      KeepNans(tile, t_, value_, u_);
      up = t_;
    }
    if (a_.silu.up_offset == 0) return up;
    tile.Shift(t_, up, a_.silu.up_offset);
    return t_;
  }

  // Each activation leaves its value in active_ and, for the backward, its
  // slope in slope_. It may use t_ and u_.
  AICORE void Silu(const Region& tile) const {
    Buffer capped = gate_;
    if (a_.silu.has_limit) {
      tile.AtMost(active_, gate_, a_.silu.limit);
      KeepNans(tile, active_, gate_, t_);
      capped = active_;
    }
    if (a_.silu.alpha == 1) {
      const Swish swish(tile, active_, capped, capped, t_);
      if (backward_) swish.FindSlope(slope_);
      return;
    }
    tile.Scale(t_, capped, a_.silu.alpha);
    const Swish swish(tile, active_, capped, t_, t_);
    if (!backward_) return;
    tile.Fill(u_, a_.silu.alpha);
    swish.FindSlope(slope_, u_);
  }

  // Beyond this either GELU is 0 or the identity, and powers could overflow.
  AICORE void ClampGate(const Region& tile, Buffer out) const {
    tile.AtLeast(out, gate_, -30);
    tile.AtMost(out, out, 30);
  }

  // (1 + tanh(y)) / 2 is sigmoid(2y), which does not cancel for negative y.
  AICORE void GeluTanh(const Region& tile) const {
    constexpr float kLinear = 1.5957691216F;  // 2 * sqrt(2 / pi).
    constexpr float kCubic = 0.0713548163F;   // That times 0.044715.
    ClampGate(tile, active_);
    tile.Mul(t_, active_, active_);
    if (backward_) tile.Affine(u_, t_, 3 * kCubic, kLinear);
    tile.Affine(t_, t_, kCubic, kLinear);
    tile.Mul(t_, t_, active_);
    const Swish swish(tile, active_, gate_, t_, t_);
    if (backward_) swish.FindSlope(slope_, u_);
  }

  AICORE void HornerStep(const Region& tile, float coefficient) const {
    tile.Shift(active_, active_, coefficient);
    tile.Mul(active_, active_, t_);
  }

  // The normal distribution's tail beyond |g| is exp(-g^2 / 2) times a
  // polynomial in t = 1 / (1 + 5|g| / 16), fitted to a relative error
  // of 2.2e-7.
  AICORE void GeluErf(const Region& tile) const {
    ClampGate(tile, u_);
    tile.Abs(active_, u_);
    tile.Affine(active_, active_, 0.3125F, 1);
    tile.Invert(t_, active_);
    tile.Scale(active_, t_, -0.00728384266F);
    HornerStep(tile, 0.0694184974F);
    HornerStep(tile, -0.203214407F);
    HornerStep(tile, 0.213651061F);
    HornerStep(tile, -0.0522585101F);
    HornerStep(tile, 0.124396347F);
    HornerStep(tile, 0.105180226F);
    HornerStep(tile, 0.125478834F);
    HornerStep(tile, 0.12463183F);
    tile.Mul(slope_, u_, u_);
    tile.Scale(slope_, slope_, -0.5F);
    tile.Exp(slope_, slope_);
    tile.Mul(active_, active_, slope_);
    if (backward_) {
      tile.Mul(slope_, slope_, gate_);
      tile.Scale(slope_, slope_, 0.3989422804F);  // 1 / sqrt(2 * pi).
    }
    // The distribution is the tail, plus 1 - 2 * tail where g is positive. The
    // step is a steep ramp, on which that term vanishes.
    tile.Scale(t_, u_, 1e30F);
    tile.AtLeast(t_, t_, 0);
    tile.AtMost(t_, t_, 1);
    tile.Affine(u_, active_, -2, 1);
    tile.Mul(t_, t_, u_);
    tile.Add(active_, active_, t_);
    if (backward_) tile.Add(slope_, slope_, active_);
    tile.Mul(active_, active_, gate_);
  }

  Core& core_;
  const GatedArgs& a_;
  Alternation alternation_;
  Buffer gate_, value_, active_, t_;
  Buffer u_, slope_;  // Side by side, for Alternation.
  bool backward_;
};

AICORE inline void Run(Core& core, const GatedArgs& args) {
  const Tiling& tiling = args.tiling;
  GatedKernel kernel(core, args);
  for (int64_t i = core.index(); i < tiling.tiles * tiling.chunks;
       i += core.count()) {
    kernel.Run(Place(tiling, i / tiling.chunks, i % tiling.chunks));
  }
}

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_GATED_H_
