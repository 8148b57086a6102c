// The gated activations and their gradients: one thread for each pack.
#include "backends/cuda/native/activation.cuh"
#include "backends/cuda/native/gated_clamped.cuh"
#include "backends/cuda/native/rows.cuh"
#include "ops/gated.h"

namespace treadle::cuda {
namespace {

template <typename Problem>
struct Params : Problem {
  PackGrid grid;
  Lookahead ahead;
};

// Unaligned rows take more registers, so fewer of their loads are in flight.
template <typename A, typename P>
TREADLE_DEVICE void Prefetch(const P& p, int64_t row, int64_t pack,
                             const Operand& input, int64_t offset) {
  if (A::kHalf && A::kSingles && p.ahead.Serves(row)) {
    p.ahead.template Prefetch<A>(A::At(input, offset), input.strides[0], pack,
                                 p.width);
  }
}

template <typename A>
__global__ void __launch_bounds__(256)
    GatedKernel(const __grid_constant__ Params<GatedProblem> p,
                Overlap overlap) {
  LaunchNextEarly(overlap, 128);
  int64_t row;
  int64_t pack;
  if (!p.grid.Find(row, pack)) return;
  const auto [gate_at, value_at, out_at] =
      RowOffsets(p.rows, row, p.gate, p.value, p.out);
  const Vector gate = A::At(p.gate, gate_at);
  const Vector values = A::At(p.value, value_at);
  Prefetch<A>(p, row, pack, p.gate, gate_at);
  Prefetch<A>(p, row, pack, p.value, value_at);
  WaitAndLaunchNext(overlap, A::Address(gate, pack), A::Address(values, pack),
                    A::Address(A::At(p.out, out_at), pack));
  const auto raw_gate = A::Load(gate, pack, p.width);
  const auto raw_value = A::Load(values, pack, p.width);
  Floats out = Activate<A::kHalf>(A::Widen(raw_gate, p.gate), p.activation);
  const Floats value = A::Widen(raw_value, p.value);
  TREADLE_UNROLLED (j, kPack) out[j] *= value[j];
  A::Write(A::At(p.out, out_at), pack, p.width, out);
}

// With 0 the compiler chooses. For unaligned rows it would leave room for
// three.
template <typename A>
constexpr int kResidentBlocks = A::kHalf && A::kSingles ? 4 : 0;

template <typename A>
__global__ void __launch_bounds__(256, kResidentBlocks<A>)
    GatedBackwardKernel(const __grid_constant__ Params<GatedBackwardProblem> p,
                        Overlap overlap) {
  LaunchNextEarly(overlap, 128);
  int64_t row;
  int64_t pack;
  if (!p.grid.Find(row, pack)) return;
  const auto [gate_at, value_at, grad_out_at, grad_gate_at, grad_value_at,
              out_at] = RowOffsets(p.rows, row, p.gate, p.value, p.grad_out,
                                   p.grad_gate, p.grad_value, p.out);
  const auto address = [&](const Operand& operand, int64_t offset) {
    return A::Address(A::At(operand, offset), pack);
  };
  Prefetch<A>(p, row, pack, p.gate, gate_at);
  Prefetch<A>(p, row, pack, p.value, value_at);
  Prefetch<A>(p, row, pack, p.grad_out, grad_out_at);
  WaitAndLaunchNext(
      overlap, address(p.gate, gate_at), address(p.value, value_at),
      address(p.grad_out, grad_out_at), address(p.grad_gate, grad_gate_at),
      address(p.grad_value, grad_value_at));
  const auto raw_gate = A::Load(A::At(p.gate, gate_at), pack, p.width);
  const auto raw_value = A::Load(A::At(p.value, value_at), pack, p.width);
  const auto raw_grad = A::Load(A::At(p.grad_out, grad_out_at), pack, p.width);
  Floats activated = A::Widen(raw_gate, p.gate);
  // With the activation known, SiLU skips the terms of GELU's tanh form.
  Floats grad_gate =
      p.activation == Activation::kSilu
          ? ActivateWithSlope<A::kHalf>(activated, Activation::kSilu)
          : ActivateWithSlope<A::kHalf>(activated, p.activation);
  Floats value = A::Widen(raw_value, p.value);
  Floats grad = A::Widen(raw_grad, p.grad_out);
  TREADLE_UNROLLED (j, kPack) {
    grad_gate[j] *= grad[j] * value[j];
    grad[j] *= activated[j];
  }
  A::Write(A::At(p.grad_gate, grad_gate_at), pack, p.width, grad_gate);
  A::Write(A::At(p.grad_value, grad_value_at), pack, p.width, grad);
  if (!p.out) return;
  TREADLE_UNROLLED (j, kPack) value[j] *= activated[j];
  A::Write(A::At(p.out, out_at), pack, p.width, value);
}

template <typename A, typename Problem>
treadle_status LaunchPacks(Kernel<Params<Problem>> kernel,
                           const Context& context, const Problem& p,
                           const Lookahead& ahead) {
  const PackGrid grid(p.rows.count, A::PackCount(p.width));
  return Launch(kernel, grid.ToLaunch(p.device), context, p.device,
                Params<Problem>{p, grid, ahead});
}

struct Gated : AlwaysTuned {
  static treadle_status Run(const Context& context, const GatedProblem& p) {
    if (TakesClampedKernel(p)) return RunClamped(context, p);
    return Profile(p.width, true)
        .Add(p.rows, {&p.gate, &p.value, &p.out})
        .Choose<kUnaligned | kQuads>([&]<typename A>(A) {
          return LaunchPacks<A>(
              GatedKernel<typename A::AligningStores>, context, p,
              Lookahead(p.rows, p.width, {&p.gate, &p.value}));
        });
  }
};
const Registration<Gated, GatedOps> kGated;

struct GatedBackward : AlwaysTuned {
  static treadle_status Run(const Context& context,
                            const GatedBackwardProblem& p) {
    if (TakesClampedKernel(p)) return RunClamped(context, p);
    return Profile(p.width, true)
        .Add(p.rows, {&p.gate, &p.value, &p.out, &p.grad_out, &p.grad_gate,
                      &p.grad_value})
        .Choose<kUnaligned | kQuads>([&]<typename A>(A) {
          return LaunchPacks<A>(
              GatedBackwardKernel<typename A::AligningStores>, context, p,
              Lookahead(p.rows, p.width, {&p.gate, &p.value, &p.grad_out}));
        });
  }
};
const Registration<GatedBackward, GatedBackwardOps> kGatedBackward;

}  // namespace
}  // namespace treadle::cuda
