// The norms' gradients in one pass. Resident blocks stride over the rows, each
// adding up its share of the weight's gradient in shared memory.
#include <algorithm>

#include "backends/cuda/native/norm.cuh"

namespace treadle::cuda {
namespace {

struct Params : NormBackwardProblem {
  float inverse_width;
  float* partials;  // A row for each block; null without a grad_weight.
  int ahead;  // KNOB
};

template <typename A>
constexpr int kHeld = A::kGeneral ? 1 : 2;

// A thread's running sums for one pack, laid out free of bank conflicts.
class SharedSums {
 public:
  TREADLE_DEVICE SharedSums(int k, unsigned team) {
    extern __shared__ float4 sums[];
    threads_ = blockDim.x * blockDim.y;
    own_ = sums + 2 * k * threads_ + team * blockDim.x + threadIdx.x;
  }
  TREADLE_DEVICE Floats Get() const {
    const float4 a = own_[0];
    const float4 b = own_[threads_];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }
  TREADLE_DEVICE void Set(const Floats& x) const {
    own_[0] = make_float4(x[0], x[1], x[2], x[3]);
    own_[threads_] = make_float4(x[4], x[5], x[6], x[7]);
  }

 private:
  float4* own_;
  unsigned threads_;
};

TREADLE_DEVICE Floats Plus(Floats a, const Floats& b) {
  TREADLE_UNROLLED(j, kPack) a[j] += b[j];
  return a;
}

// Adds the teams' sums in a tree, which leaves the total with the first team.
TREADLE_DEVICE void AddTeams(int held) {
  for (unsigned gap = 1; gap < blockDim.y; gap *= 2) {
    __syncthreads();
    if (threadIdx.y % (2 * gap) != 0 || threadIdx.y + gap >= blockDim.y) continue;
    for (int k = 0; k < held; ++k) {
      const SharedSums own(k, threadIdx.y);
      own.Set(Plus(own.Get(), SharedSums(k, threadIdx.y + gap).Get()));
    }
  }
}

template <typename A>
__global__ void __launch_bounds__(kMostThreads) NormBackwardKernel(const __grid_constant__ Params p) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  using F32 = Access<kF32, A::kPacked>;
  const auto full_width = static_cast<Index>(p.width);
  const Vector partial{p.partials + blockIdx.x * p.width};
  const int64_t teams = static_cast<int64_t>(gridDim.x) * blockDim.y;
  TREADLE_UNROLLED(k, kHeld<A>) SharedSums(k, threadIdx.y).Set({});
  WaitForEarlierKernels();

  int slot = 0;
  for (int64_t row = TeamIndex(); row - threadIdx.y < p.rows.count; row += teams, slot ^= 1) {
    const Index width = row < p.rows.count ? full_width : 0;
    int64_t at[6];
    Locate(p.rows, row, at, p.grad_out, p.x, p.grad_sum, p.rstd, p.grad_x, p.grad_residual);
    const Vector grad_out = A::At(p.grad_out, at[0]);
    const Vector x = A::At(p.x, at[1]);
    const Vector grad_sum = A::At(p.grad_sum, at[2]);
    Raw held_grad[kHeld<A>];
    Raw held_x[kHeld<A>];
    TREADLE_UNROLLED(k, kHeld<A>) {
      held_grad[k] = A::Load(grad_out, OwnPack<A>(k), width);
      held_x[k] = A::Load(x, OwnPack<A>(k), width);
    }
    const float rstd = width > 0 ? static_cast<const float*>(p.rstd.data)[at[3]] : 0.0F;
    // The next row travels to L2 meanwhile, which takes no registers.
    if (p.ahead > 0 && p.rows.rank == 1 && row + teams * p.ahead < p.rows.count) {
      const auto prefetch = [&](Index pack) {
        A::Prefetch(A::At(grad_out, teams * p.ahead * p.grad_out.strides[0]), pack, width);
        A::Prefetch(A::At(x, teams * p.ahead * p.x.strides[0]), pack, width);
        if (p.grad_sum) A::Prefetch(A::At(grad_sum, teams * p.ahead * p.grad_sum.strides[0]), pack, width);
      };
      TREADLE_UNROLLED(k, kHeld<A>) prefetch(OwnPack<A>(k));
      ForSpilledPacks<A>(kHeld<A>, width, prefetch);
      if (threadIdx.x == 0) PrefetchToL2(static_cast<const float*>(p.rstd.data) + at[3] + teams * p.ahead * p.rstd.strides[0]);
    }
    const auto scale_of = [&](Index pack) { return A::Scale(A::LoadWeight(p.weight, pack, width), p.weight, p.weight_offset); };

    float dot = 0;
    // Returns this row's term of the weight's gradient.
    const auto take = [&](Index pack, const Raw& raw_grad, const Raw& raw_x) {
      const Floats scale = scale_of(pack);
      const Floats value = A::Widen(raw_x, x);
      Floats term = A::Widen(raw_grad, grad_out);
      TREADLE_UNROLLED(j, kPack) {
        term[j] *= value[j] * rstd;
        // Past the row's end, an infinite rstd would make a NaN of 0.
        if (A::Column(pack, A::kPacked ? 0 : j) < width) dot = fmaf(term[j], scale[j], dot);
      }
      return term;
    };
    TREADLE_UNROLLED(k, kHeld<A>) {
      const SharedSums sums(k, threadIdx.y);
      sums.Set(Plus(take(OwnPack<A>(k), held_grad[k], held_x[k]), sums.Get()));
    }
    ForSpilledPacks<A>(kHeld<A>, width, [&](Index pack) {
      const Floats term = take(pack, A::Load(grad_out, pack, width), A::Load(x, pack, width));
      if (p.partials != nullptr) F32::Write(partial, pack, width, Plus(term, F32::Read(partial, pack, row < teams ? 0 : width)));
    });
    const float mean = ReduceTeam<Sum>(dot, slot) * p.inverse_width;

    const auto give = [&](Index pack, const Raw& raw_grad, const Raw& raw_x) {
      const Floats scale = scale_of(pack);
      const Floats value = A::Widen(raw_x, x);
      Floats grad = A::Widen(raw_grad, grad_out);
      TREADLE_UNROLLED(j, kPack) grad[j] = rstd * (grad[j] * scale[j] - value[j] * rstd * mean);
      if (p.grad_sum) grad = Plus(grad, A::Read(grad_sum, pack, width));
      A::Write(A::At(p.grad_x, at[4]), pack, width, grad);
      if (p.grad_residual) A::Write(A::At(p.grad_residual, at[5]), pack, width, grad);
    };
    TREADLE_UNROLLED(k, kHeld<A>) give(OwnPack<A>(k), held_grad[k], held_x[k]);
    ForSpilledPacks<A>(kHeld<A>, width, [&](Index pack) { give(pack, A::Load(grad_out, pack, width), A::Load(x, pack, width)); });
  }

  if (p.partials == nullptr) return;
  AddTeams(kHeld<A>);
  if (threadIdx.y != 0) return;
  TREADLE_UNROLLED(k, kHeld<A>) F32::Write(partial, OwnPack<A>(k), full_width, SharedSums(k, 0).Get());
}

struct PartialsParams {
  Partials sets[2];
  int64_t width;
  int64_t blocks_per_set;
};

// Eight columns are one 32-byte sector, and narrow blocks make many blocks.
constexpr int kPartialColumns = 8;
constexpr int kPartialThreads = 256;

__global__ void __launch_bounds__(kPartialThreads) AddPartialsKernel(const __grid_constant__ PartialsParams p) {
  constexpr int kRows = kPartialThreads / kPartialColumns;
  __shared__ float sums[kRows][kPartialColumns + 1];
  const bool second = blockIdx.x >= p.blocks_per_set;
  const Partials& set = p.sets[second ? 1 : 0];
  const int64_t first_column = (blockIdx.x - (second ? p.blocks_per_set : 0)) * kPartialColumns;
  WaitForEarlierKernels();
  if (!set.total) return;
  float sum = 0;
  if (const int64_t column = first_column + threadIdx.x % kPartialColumns; column < p.width) {
#pragma unroll 1
    for (int64_t first = threadIdx.x / kPartialColumns; first < set.count; first += kRows * 9) {
      float terms[9];
      TREADLE_UNROLLED(i, 9) terms[i] = first + i * kRows < set.count ? set.data[(first + i * kRows) * set.stride + column] : 0.0F;
      TREADLE_UNROLLED(i, 9) sum += terms[i];
    }
  }
  sums[threadIdx.x / kPartialColumns][threadIdx.x % kPartialColumns] = sum;
  __syncthreads();
  const int64_t column = first_column + threadIdx.x / kWarp;
  sum = ReduceLanes<Sum>(sums[threadIdx.x % kWarp][threadIdx.x / kWarp]);
  if (threadIdx.x % kWarp == 0 && column < p.width) StoreFloat(set.total, column * set.total.step, sum);
}

template <typename Body>
auto WithGrid(const NormBackwardProblem& p, Body body) {
  return Profile(p.width).Add(p.rows, {&p.grad_out, &p.grad_sum, &p.x, &p.grad_x, &p.grad_residual}).Add(p.weight)
      .Choose<kUnaligned>([&]<typename A>(A access) {
        Grid grid = TeamGrid(p.rows.count, TeamSize<A>(p.width, kHeld<A>), Knob("K_BWD_THREADS", 512), p.device);
        const int threads = static_cast<int>(grid.threads.x * grid.threads.y);
        grid.blocks = std::min<int64_t>(grid.blocks, InfoOf(p.device.index).sm_count * (kMostThreads / threads));
        grid.shared_bytes = sizeof(Floats) * kHeld<A> * threads;
        return body(access, grid);
      });
}

struct NormBackward : NativeProvider {
  static Answer Accepts(const Context& /*context*/, const NormBackwardProblem& p) { return Tuned(NormBackwardWorkspace(p)); }
  static treadle_status Run(const Context& context, const NormBackwardProblem& p) { return RunNormBackward(context, p); }
};
const Registration<NormBackward, NormBackwardOps> kNormBackward;

}  // namespace

treadle_status AddPartials(const Context& context, Device device, int64_t width, const Partials& first, const Partials& second) {
  const int64_t blocks = CeilDiv(width, kPartialColumns);
  const int sets = second.total ? 2 : first.total ? 1 : 0;
  return Launch(AddPartialsKernel, {blocks * sets, dim3(kPartialThreads)}, context, device, PartialsParams{{first, second}, width, blocks});
}

size_t NormBackwardWorkspace(const NormBackwardProblem& p) {
  if (!p.grad_weight) return 0;
  return WithGrid(p, [&](auto, const Grid& grid) { return grid.blocks * p.width * sizeof(float); });
}

treadle_status RunNormBackward(const Context& context, const NormBackwardProblem& p) {
  return WithGrid(p, [&]<typename A>(A, const Grid& grid) {
    auto* partials = p.grad_weight ? static_cast<float*>(context.workspace) : nullptr;
    TREADLE_RETURN_IF_ERROR(Launch(NormBackwardKernel<A>, grid, context, p.device, Params{p, InverseWidth(p.width), partials, Knob("K_BWD_AHEAD", 1)}));
    return AddPartials(context, p.device, p.width, {partials, grid.blocks, p.width, p.grad_weight});
  });
}

}  // namespace treadle::cuda
