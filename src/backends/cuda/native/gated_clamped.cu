// SiLU's gated forms with their options, and their gradients: one thread for
// each pack.
//
//   g = min(gate, limit), u = clamp(value, -limit, limit)
//   out = g * sigmoid(alpha * g) * (u + up_offset)
#include "backends/cuda/native/gated_clamped.cuh"
#include "backends/cuda/native/rows.cuh"
#include "backends/cuda/native/silu.cuh"
#include "ops/gated.h"

namespace treadle::cuda {
namespace {

constexpr int kQuad = kPack / 2;

// How a gate and a value, or their gradients, lie in memory.
enum class Order { kApart, kGateFirst, kValueFirst };

// Where they alternate, both operands are the one row of twice the width.
template <typename Problem>
struct Params : Problem {
  PackGrid grid;
  Order order = Order::kApart;
  Order grad_order = Order::kApart;
};

template <typename T>
struct Both {
  T gate, value;
};

template <DataType kDtype, Layout kLayout>
Access<kDtype, Layout::kPacks> PacksOf(Access<kDtype, kLayout>);

// A thread's columns of a gate and a value. Only the layout of quads lets them
// alternate: four columns of both are then one pack of the doubled row, so that
// every access of a warp stays coalesced.
template <typename A>
class PackPair {
 public:
  using Raw = typename A::Raw;

  TREADLE_DEVICE PackPair(const Vector& gate, const Vector& value, Order order,
                          int64_t pack, int64_t width)
      : gate_(gate), value_(value), order_(order), pack_(pack), width_(width) {}

  TREADLE_DEVICE Both<Floats> Read() const {
    if constexpr (A::kQuads) {
      if (order_ != Order::kApart) return ReadAlternating();
    }
    const Raw gate = A::Load(gate_, pack_, width_);
    const Raw value = A::Load(value_, pack_, width_);
    return {A::Widen(gate, gate_), A::Widen(value, value_)};
  }

  TREADLE_DEVICE void Write(const Both<Floats>& x) const {
    if constexpr (A::kQuads) {
      if (order_ != Order::kApart) return WriteAlternating(x);
    }
    A::Write(gate_, pack_, width_, x.gate);
    A::Write(value_, pack_, width_, x.value);
  }

 private:
  using Doubled = decltype(PacksOf(A()));

  TREADLE_DEVICE int64_t DoubledPack(int half) const {
    return A::Column(pack_, half * kQuad) >> 2;
  }

  TREADLE_DEVICE Both<Floats> ReadAlternating() const {
    const typename Doubled::Raw raw[] = {
        Doubled::Load(gate_, DoubledPack(0), 2 * width_),
        Doubled::Load(gate_, DoubledPack(1), 2 * width_)};
    const bool swapped = order_ == Order::kValueFirst;
    Both<Floats> x;
    TREADLE_UNROLLED (half, 2) {
      const Floats pairs = Doubled::Widen(raw[half], gate_);
      TREADLE_UNROLLED (j, kQuad) {
        x.gate[half * kQuad + j] = swapped ? pairs[2 * j + 1] : pairs[2 * j];
        x.value[half * kQuad + j] = swapped ? pairs[2 * j] : pairs[2 * j + 1];
      }
    }
    return x;
  }

  TREADLE_DEVICE void WriteAlternating(const Both<Floats>& x) const {
    const bool swapped = order_ == Order::kValueFirst;
    TREADLE_UNROLLED (half, 2) {
      Floats pairs;
      TREADLE_UNROLLED (j, kQuad) {
        const int i = half * kQuad + j;
        pairs[2 * j] = swapped ? x.value[i] : x.gate[i];
        pairs[2 * j + 1] = swapped ? x.gate[i] : x.value[i];
      }
      Doubled::Write(gate_, DoubledPack(half), 2 * width_, pairs);
    }
  }

  Vector gate_, value_;
  Order order_;
  int64_t pack_, width_;
};

template <typename A>
__global__ void __launch_bounds__(256)
    ClampedKernel(const __grid_constant__ Params<GatedProblem> p,
                  Overlap overlap) {
  LaunchNextEarly(overlap, 128);
  int64_t row;
  int64_t pack;
  if (!p.grid.Find(row, pack)) return;
  const auto [gate_at, value_at, out_at] =
      RowOffsets(p.rows, row, p.gate, p.value, p.out);
  const Vector gates = A::At(p.gate, gate_at);
  const Vector values = A::At(p.value, value_at);
  const Vector outs = A::At(p.out, out_at);
  WaitAndLaunchNext(overlap, A::Address(gates, pack), A::Address(values, pack),
                    A::Address(outs, pack));
  const auto [gate, value] =
      PackPair<A>(gates, values, p.order, pack, p.width).Read();
  Floats out;
  TREADLE_UNROLLED (j, kPack) {
    const float g = AtMost(gate[j], p.options.limit);
    out[j] = TimesSigmoid<A::kHalf>(g, p.options.alpha * g) *
             Factor(value[j], p.options);
  }
  A::Write(outs, pack, p.width, out);
}

template <typename A>
__global__ void __launch_bounds__(256) ClampedBackwardKernel(
    const __grid_constant__ Params<GatedBackwardProblem> p, Overlap overlap) {
  LaunchNextEarly(overlap, 128);
  int64_t row;
  int64_t pack;
  if (!p.grid.Find(row, pack)) return;
  const auto [gate_at, value_at, grad_out_at, grad_gate_at, grad_value_at,
              out_at] = RowOffsets(p.rows, row, p.gate, p.value, p.grad_out,
                                   p.grad_gate, p.grad_value, p.out);
  const Vector gates = A::At(p.gate, gate_at);
  const Vector values = A::At(p.value, value_at);
  const Vector grad_outs = A::At(p.grad_out, grad_out_at);
  WaitAndLaunchNext(overlap, A::Address(gates, pack), A::Address(values, pack),
                    A::Address(grad_outs, pack));
  const auto raw_grad = A::Load(grad_outs, pack, p.width);
  const auto [gate, value] =
      PackPair<A>(gates, values, p.order, pack, p.width).Read();
  const Floats grad_out = A::Widen(raw_grad, grad_outs);
  const float limit = p.options.limit;
  Both<Floats> grad;
  Floats out;
  TREADLE_UNROLLED (j, kPack) {
    const float g = AtMost(gate[j], limit);
    const float sigmoid = TimesSigmoid<A::kHalf>(1, p.options.alpha * g);
    const float activated = g * sigmoid;
    const float slope =
        fmaf(activated * (1 - sigmoid), p.options.alpha, sigmoid);
    const float factor = Factor(value[j], p.options);
    grad.gate[j] = gate[j] > limit ? 0 : slope * (grad_out[j] * factor);
    grad.value[j] = fabsf(value[j]) > limit ? 0 : grad_out[j] * activated;
    out[j] = activated * factor;
  }
  PackPair<A>(A::At(p.grad_gate, grad_gate_at),
              A::At(p.grad_value, grad_value_at), p.grad_order, pack, p.width)
      .Write(grad);
  if (p.out) A::Write(A::At(p.out, out_at), pack, p.width, out);
}

// If the two alternate, makes each the doubled row.
Order Merge(const RowShape& rows, Operand* gate, Operand* value) {
  const Alternating alternating = AlternatingOf(rows, *gate, *value);
  if (!alternating.both) return Order::kApart;
  *gate = *value = alternating.both;
  return alternating.gate_is_first ? Order::kGateFirst : Order::kValueFirst;
}

// `profile` is that of the merged operands. kernel_of(access) gives the kernel.
template <typename Problem, typename KernelOf>
treadle_status LaunchClamped(const Context& context, const Problem& problem,
                             const Params<Problem>& merged,
                             const Profile& profile, KernelOf kernel_of) {
  const auto launch = [&]<typename A>(A access, Params<Problem> p) {
    p.grid = PackGrid(p.rows.count, A::PackCount(p.width));
    return Launch(kernel_of(access), p.grid.ToLaunch(p.device), context,
                  p.device, p);
  };
  if (!profile.packed()) return launch(GeneralAccess(), {problem, {}});
  const bool apart =
      merged.order == Order::kApart && merged.grad_order == Order::kApart;
  if (profile.dtype() == kBF16) {
    return apart ? launch(Access<kBF16, Layout::kPacks>(), merged)
                 : launch(Access<kBF16, Layout::kQuads>(), merged);
  }
  if (profile.dtype() == kF16) {
    return apart ? launch(Access<kF16, Layout::kPacks>(), merged)
                 : launch(Access<kF16, Layout::kQuads>(), merged);
  }
  return launch(QuadAccess(), merged);
}

}  // namespace

treadle_status RunClamped(const Context& context, const GatedProblem& problem) {
  Params<GatedProblem> p{problem, {}};
  p.order = Merge(p.rows, &p.gate, &p.value);
  return LaunchClamped(
      context, problem, p,
      Profile(p.width, true).Add(p.rows, {&p.gate, &p.value, &p.out}),
      []<typename A>(A) { return ClampedKernel<A>; });
}

treadle_status RunClamped(const Context& context,
                          const GatedBackwardProblem& problem) {
  Params<GatedBackwardProblem> p{problem, {}};
  p.order = Merge(p.rows, &p.gate, &p.value);
  p.grad_order = Merge(p.rows, &p.grad_gate, &p.grad_value);
  return LaunchClamped(context, problem, p,
                       Profile(p.width, true)
                           .Add(p.rows, {&p.gate, &p.value, &p.out, &p.grad_out,
                                         &p.grad_gate, &p.grad_value}),
                       []<typename A>(A) { return ClampedBackwardKernel<A>; });
}

}  // namespace treadle::cuda
