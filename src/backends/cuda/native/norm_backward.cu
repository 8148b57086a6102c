// The norms' gradients in one pass. Resident blocks stride over the rows, each
// keeping its share of the weight's gradient in registers. Rows of 16-bit
// values arrive through a ring in shared memory, so that loads never pause.
#include <algorithm>
#include <optional>

#include "backends/cuda/native/norm.cuh"
#include "backends/cuda/native/partials.cuh"
#include "backends/cuda/native/staging.cuh"

namespace treadle::cuda {
namespace {

struct Params : NormBackwardProblem {
  float inverse_width;
  int stages;
  float* partials;  // Null if one block writes grad_weight, or none is wanted.
};

template <typename A>
constexpr int kHeld = A::kPacked ? 2 : 1;
template <typename A>
constexpr int kBlock = A::kHalf && !A::kPacked ? kMostThreads : 512;

TREADLE_DEVICE Floats Plus(Floats a, const Floats& b) {
  TREADLE_UNROLLED (j, kPack) a[j] += b[j];
  return a;
}

TREADLE_DEVICE uint4* SharedMemory() {
  extern __shared__ uint4 memory[];
  return memory;
}

// The inputs of a team's rows, in the order in which it takes them.
template <typename A>
class Inputs {
 public:
  using Index = typename A::Index;
  using Staged = StagedRow<A, kHeld<A>>;
  enum Input { kGradOut, kX, kGradSum };

  TREADLE_DEVICE Inputs(const Params& p, int64_t stride)
      : p_(p), stride_(stride) {}

  TREADLE_DEVICE void Start(int64_t row) const {
#pragma unroll 1
    for (int stage = 0; stage < p_.stages; ++stage)
      Request(row + stage * stride_, stage);
  }

  TREADLE_DEVICE void Await(int64_t row) {
    Find(row, rows_, rstd_);
    if constexpr (A::kHalf) AwaitStage(p_.stages);
    if constexpr (A::kHalf && !A::kPacked) __syncthreads();
  }

  TREADLE_DEVICE typename A::Raw Load(Input input, int k, Index width) const {
    if constexpr (A::kHalf)
      return Staged::Load(Image(stage_, input), rows_[input], k, width);
    else
      return A::Load(rows_[input], OwnPack<A>(k), width);
  }

  TREADLE_DEVICE const Vector& row(Input input) const { return rows_[input]; }
  TREADLE_DEVICE float rstd() const {
    return A::kHalf ? *StagedRstd(stage_) : *rstd_;
  }

  // Once the whole team has loaded this row.
  TREADLE_DEVICE void Release(int64_t row) {
    Request(row + p_.stages * stride_, stage_);
    stage_ = stage_ + 1 == p_.stages ? 0 : stage_ + 1;
  }

 private:
  TREADLE_DEVICE int InputCount() const { return p_.grad_sum ? 3 : 2; }
  static TREADLE_DEVICE unsigned Threads() { return blockDim.x * blockDim.y; }

  TREADLE_DEVICE uint4* Image(int stage, int input) const {
    return SharedMemory() +
           ((stage * InputCount() + input) * blockDim.y + threadIdx.y) *
               blockDim.x * kHeld<A>;
  }
  TREADLE_DEVICE float* StagedRstd(int stage) const {
    return reinterpret_cast<float*>(SharedMemory() + p_.stages * InputCount() *
                                                         Threads() * kHeld<A>) +
           stage * Threads() + threadIdx.y * blockDim.x + threadIdx.x;
  }

  TREADLE_DEVICE void Find(int64_t row, Vector (&rows)[3],
                           const float*& rstd) const {
    int64_t at[4];
    Locate(p_.rows, row, at, p_.grad_out, p_.x, p_.grad_sum, p_.rstd);
    rows[kGradOut] = A::At(p_.grad_out, at[0]);
    rows[kX] = A::At(p_.x, at[1]);
    rows[kGradSum] = A::At(p_.grad_sum, at[2]);
    rstd = static_cast<const float*>(p_.rstd.data) + at[3];
  }

  TREADLE_DEVICE void Request(int64_t row, int stage) const {
    if (row < p_.rows.count) {
      const auto width = static_cast<Index>(p_.width);
      Vector rows[3];
      const float* rstd;
      Find(row, rows, rstd);
      TREADLE_UNROLLED (input, 3) {
        if (input >= InputCount()) break;
        if constexpr (A::kHalf) {
          Staged::Copy(Image(stage, input), rows[input], width);
        } else {
          TREADLE_UNROLLED (k, kHeld<A>)
            A::Prefetch(rows[input], OwnPack<A>(k), width);
        }
      }
      if constexpr (A::kHalf) CopyWordAsync(StagedRstd(stage), rstd);
    }
    if constexpr (A::kHalf) EndStage();
  }

  const Params& p_;
  int64_t stride_;
  int stage_ = 0;
  Vector rows_[3];
  const float* rstd_ = nullptr;
};

// Adds the sums of the block's teams, and stores them.
template <typename A>
TREADLE_DEVICE void WriteSums(const Params& p, const Vector& partial,
                              const Floats (&sums)[kHeld<A>]) {
  using F32 = Access<kF32, A::kPacked>;
  const auto width = static_cast<typename A::Index>(p.width);
  if (blockDim.y == 1) {
    TREADLE_UNROLLED (k, kHeld<A>) {
      if (p.partials != nullptr)
        F32::Write(partial, OwnPack<A>(k), width, sums[k]);
      else
        A::Write(p.grad_weight, OwnPack<A>(k), width, sums[k]);
    }
    return;
  }
  const unsigned columns = blockDim.x * kHeld<A> * kPack;
  auto* of_team = reinterpret_cast<float*>(SharedMemory());
  __syncthreads();
  TREADLE_UNROLLED (k, kHeld<A>)
    F32::Write({of_team + threadIdx.y * columns}, OwnPack<A>(k), width,
               sums[k]);
  __syncthreads();
  for (unsigned column = threadIdx.y * blockDim.x + threadIdx.x; column < width;
       column += blockDim.x * blockDim.y) {
    float sum = 0;
#pragma unroll 8
    for (unsigned team = 0; team < blockDim.y; ++team)
      sum += of_team[team * columns + column];
    if (p.partials != nullptr)
      StoreFloat(partial, column, sum);
    else
      StoreFloat(p.grad_weight, column * p.grad_weight.step, sum);
  }
}

template <typename A>
__global__ void __launch_bounds__(kBlock<A>, 1)
    NormBackwardKernel(const __grid_constant__ Params p) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  using In = Inputs<A>;
  using F32 = Access<kF32, A::kPacked>;
  const auto full_width = static_cast<Index>(p.width);
  const Vector partial{p.partials + blockIdx.x * PartialStride(p.width)};
  const int64_t teams = static_cast<int64_t>(gridDim.x) * blockDim.y;
  In inputs(p, teams);
  WarpExchange::Prepare();
  WaitForEarlierKernels();

  inputs.Start(TeamIndex());
  const auto scale_of = [&](Index pack) {
    return A::Scale(A::LoadWeight(p.weight, pack, full_width), p.weight,
                    p.weight_offset);
  };
  Floats scales[kHeld<A>];
  TREADLE_UNROLLED (k, kHeld<A>) scales[k] = scale_of(OwnPack<A>(k));
  Floats sums[kHeld<A>] = {};
  unsigned turn = 0;
  for (int64_t row = TeamIndex(); row - threadIdx.y < p.rows.count;
       row += teams, ++turn) {
    const Index width = row < p.rows.count ? full_width : 0;
    inputs.Await(row);
    const float rstd = width > 0 ? inputs.rstd() : 0.0F;
    // Becomes x * rstd and grad_out * scale.
    struct Pack {
      Floats x, grad;
    };
    float dot = 0;
    const auto take = [&](Index pack, Pack in, const Floats& scale,
                          Floats& sum) {
      TREADLE_UNROLLED (j, kPack) {
        // Past the row's end, an infinite rstd would make a NaN of 0.
        in.x[j] *= A::Column(pack, A::kPacked ? 0 : j) < width ? rstd : 0.0F;
        sum[j] = fmaf(in.grad[j], in.x[j], sum[j]);
        in.grad[j] *= scale[j];
        dot = fmaf(in.grad[j], in.x[j], dot);
      }
      return in;
    };
    const auto reread = [&](Index pack, Floats& sum) {
      return take(pack,
                  {A::Read(inputs.row(In::kX), pack, width),
                   A::Read(inputs.row(In::kGradOut), pack, width)},
                  scale_of(pack), sum);
    };
    Raw raw[kHeld<A>][3];
    TREADLE_UNROLLED (k, kHeld<A>) {
      raw[k][0] = inputs.Load(In::kX, k, width);
      raw[k][1] = inputs.Load(In::kGradOut, k, width);
      raw[k][2] = inputs.Load(In::kGradSum, k, p.grad_sum ? width : 0);
    }
    Pack held[kHeld<A>];
    TREADLE_UNROLLED (k, kHeld<A>)
      held[k] =
          take(OwnPack<A>(k),
               {A::Widen(raw[k][0], p.x), A::Widen(raw[k][1], p.grad_out)},
               scales[k], sums[k]);
    if constexpr (!A::kHalf) {
      ForSpilledPacks<A, kHeld<A>>(width, [&](Index pack) {
        Floats sum = F32::Read(partial, pack,
                               p.partials == nullptr || turn == 0 ? 0 : width);
        reread(pack, sum);
        if (p.partials != nullptr) F32::Write(partial, pack, width, sum);
      });
    }
    const float mean = ReduceTeam<Sum>(dot, turn) * p.inverse_width;
    if constexpr (!A::kPacked) __syncwarp();
    inputs.Release(row);

    int64_t at[2];
    Locate(p.rows, row, at, p.grad_x, p.grad_residual);
    const auto give = [&](Index pack, Pack in, const Raw& raw_grad_sum) {
      TREADLE_UNROLLED (j, kPack)
        in.grad[j] = rstd * fmaf(-mean, in.x[j], in.grad[j]);
      if (p.grad_sum)
        in.grad = Plus(in.grad, A::Widen(raw_grad_sum, p.grad_sum));
      A::Write(A::At(p.grad_x, at[0]), pack, width, in.grad);
      if (p.grad_residual)
        A::Write(A::At(p.grad_residual, at[1]), pack, width, in.grad);
    };
    TREADLE_UNROLLED (k, kHeld<A>) give(OwnPack<A>(k), held[k], raw[k][2]);
    if constexpr (!A::kHalf) {
      ForSpilledPacks<A, kHeld<A>>(width, [&](Index pack) {
        Floats unused = {};
        give(pack, reread(pack, unused),
             A::Load(inputs.row(In::kGradSum), pack, p.grad_sum ? width : 0));
      });
    }
  }
  if (p.grad_weight) WriteSums<A>(p, partial, sums);
}

struct Plan {
  void (*kernel)(Params) = nullptr;
  Grid grid;
  int stages = 1;
  bool has_partials = false;
};

// Nothing if a staged row would not fit.
template <typename A>
std::optional<Plan> PlanFor(const NormBackwardProblem& p) {
  const int64_t packs =
      A::PackCount(p.width + (A::kHalf && !A::kPacked ? kPack - 1 : 0));
  const int64_t wanted_parts = CeilDiv(packs, kHeld<A> * kBlock<A>);
  const bool spills = !A::kHalf && wanted_parts > 1;
  const int parts =
      spills
          ? 1
          : static_cast<int>(std::clamp<int64_t>(wanted_parts, 1, kMostParts));
  if (parts > (A::kPacked ? 4 : 1) ||
      (parts > 1 && !HasHopperKernels(p.device.index)))
    return std::nullopt;
  const int team_size =
      std::min(TeamSize<A>(CeilDiv(packs, parts) * kPack, kHeld<A>), kBlock<A>);
  if (parts * team_size > 64 * kWarp) return std::nullopt;
  const int most_threads =
      parts > 1 ? team_size : std::min(Knob("K_BWD_THREADS", 1024), kBlock<A>);

  Plan plan{NormBackwardKernel<A>,
            TeamGrid(p.rows.count, team_size, most_threads, p.device)};
  Grid& grid = plan.grid;
  // One block saves the second kernel.
  const int64_t all_teams =
      RoundUp(p.rows.count, std::max(kWarp / team_size, 1));
  if (all_teams > 0 &&
      all_teams * team_size <= std::min(Knob("K_BWD_ONE", 512), most_threads))
    grid = {1, dim3(team_size, static_cast<unsigned>(all_teams))};
  grid.parts = parts;
  // A cluster lies within one group of multiprocessors; larger ones leave some
  // over.
  const int sm_count = InfoOf(p.device.index).sm_count;
  const int per_sm = Knob("K_BWD_BLOCKS", 1);
  grid.blocks = std::min<int64_t>(
      grid.blocks, per_sm * (parts > 2 ? sm_count * 7 / 8 : sm_count) / parts);

  const size_t threads = size_t{grid.threads.x} * grid.threads.y;
  grid.shared_bytes =
      grid.threads.y > 1 ? threads * kHeld<A> * sizeof(Floats) : 0;
  if constexpr (A::kHalf) {
    const size_t stage_bytes =
        threads *
        ((p.grad_sum ? 3 : 2) * kHeld<A> * sizeof(uint4) + sizeof(float));
    const int64_t rounds = CeilDiv(
        p.rows.count, std::max<int64_t>(grid.blocks * grid.threads.y, 1));
    plan.stages = static_cast<int>(std::clamp<int64_t>(
        std::min<int64_t>(rounds,
                          MostSharedBytes(p.device) / per_sm / stage_bytes),
        1, Knob("K_BWD_STAGES", 3)));
    grid.shared_bytes = plan.stages * stage_bytes;
  }
  const Profile outputs = Profile(p.width).Add(p.x).Add(p.grad_weight);
  const bool writes_weight =
      A::kGeneral || ((A::kPacked ? outputs.packed() : outputs.dense()) &&
                      (!A::kFixed || outputs.dtype() != kAnyFloat));
  plan.has_partials =
      p.grad_weight && (grid.blocks != 1 || spills || !writes_weight);
  return plan;
}

Plan PlanOf(const NormBackwardProblem& p) {
  const Profile profile = Profile(p.width)
                              .Add(p.rows, {&p.grad_out, &p.grad_sum, &p.x,
                                            &p.grad_x, &p.grad_residual})
                              .Add(p.weight);
  if (const auto plan = profile.Choose<kUnaligned>(
          [&]<typename A>(A) { return PlanFor<A>(p); }))
    return *plan;
  return *(profile.packed() ? PlanFor<MixedAccess>(p)
                            : PlanFor<GeneralAccess>(p));
}

struct NormBackward : NativeProvider {
  static Answer Accepts(const Context& /*context*/,
                        const NormBackwardProblem& p) {
    return Tuned(NormBackwardWorkspace(p));
  }
  static treadle_status Run(const Context& context,
                            const NormBackwardProblem& p) {
    return RunNormBackward(context, p);
  }
};
const Registration<NormBackward, NormBackwardOps> kNormBackward;

}  // namespace

size_t NormBackwardWorkspace(const NormBackwardProblem& p) {
  const Plan plan = PlanOf(p);
  return plan.has_partials
             ? plan.grid.blocks * PartialStride(p.width) * sizeof(float)
             : 0;
}

treadle_status RunNormBackward(const Context& context,
                               const NormBackwardProblem& p) {
  const Plan plan = PlanOf(p);
  auto* partials =
      plan.has_partials ? static_cast<float*>(context.workspace) : nullptr;
  if (p.width == 0) return TREADLE_OK;
  TREADLE_RETURN_IF_ERROR(
      Launch(plan.kernel, plan.grid, context, p.device,
             Params{p, InverseWidth(p.width), plan.stages, partials}));
  return plan.has_partials
             ? AddPartials(context, p.device, p.width,
                           {partials, plan.grid.blocks, p.grad_weight})
             : TREADLE_OK;
}

}  // namespace treadle::cuda
