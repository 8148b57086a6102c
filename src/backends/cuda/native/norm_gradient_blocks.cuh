// What the gradients of the plain and the gated norms share. Each block sums
// the weight's gradient over its own rows, and a second kernel adds those sums.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_NORM_GRADIENT_BLOCKS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_NORM_GRADIENT_BLOCKS_CUH_

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>

#include "backends/cuda/native/normalize.cuh"
#include "backends/cuda/native/partials.cuh"

namespace treadle::cuda {

template <typename Problem>
struct GradientParams : Problem {
  float inverse_width;
  // A row for each block or cluster. Null if the kernel writes grad_weight, or
  // none is wanted.
  float* partials;
  unsigned prefetched_rows;

  TREADLE_DEVICE Vector OwnPartial() const {
    return {partials + blockIdx.x * PartialStride(this->width)};
  }
};

// An int holds it even when it is doubled to bytes.
inline bool IsSmallOffset(int64_t value) { return std::abs(value) < (1 << 30); }

// Whether the rows have a single stride, and it and their index fit in an int.
inline bool HaveSmallOffsets(const RowShape& rows,
                             std::initializer_list<const Operand*> operands) {
  return rows.rank == 1 && IsSmallOffset(rows.count) &&
         std::ranges::all_of(operands, [](const Operand* operand) {
           return IsSmallOffset(operand->strides[0]);
         });
}

// For 16-bit rows with small offsets. Each thread takes another cache line.
template <typename Problem>
TREADLE_DEVICE void PrefetchRow(const GradientParams<Problem>& p,
                                const Operand& input, unsigned row,
                                bool exists = true) {
  const auto column = static_cast<int>(ThreadInTeam() * 64);
  PrefetchToL2If(
      exists && row < p.prefetched_rows && column < static_cast<int>(p.width),
      Advanced(static_cast<char*>(input.data) + 2 * column,
               static_cast<int>(row), 2 * static_cast<int>(input.strides[0])));
}

// Adds up the sums of the block's teams, and stores them. W is the Access of
// grad_weight, and `pack_of(k)` the pack that sums[k] belongs to.
template <typename W, typename Problem, int kPacks, typename PackOf>
TREADLE_DEVICE void WriteSums(const GradientParams<Problem>& p,
                              const Vector& partial,
                              const Floats (&sums)[kPacks], PackOf pack_of) {
  using F32 = Access<kF32, W::kLayout>;
  using Index = decltype(pack_of(0));
  const auto width = static_cast<Index>(p.width);
  if (blockDim.y == 1) {
    TREADLE_UNROLLED (k, kPacks) {
      if (p.partials != nullptr) {
        F32::Write(partial, pack_of(k), width, sums[k]);
      } else {
        W::Write(p.grad_weight, pack_of(k), width, sums[k]);
      }
    }
    return;
  }
  extern __shared__ float4 of_team[];
  const unsigned quads = blockDim.x * kPacks * kPack / 4;
  TREADLE_UNROLLED (k, kPacks)
    F32::Write({of_team + threadIdx.y * quads}, pack_of(k), width, sums[k]);
  __syncthreads();
  for (unsigned quad = threadIdx.y * blockDim.x + threadIdx.x; 4 * quad < width;
       quad += blockDim.x * blockDim.y) {
    float4 sum = {};
#pragma unroll 4
    for (unsigned team = 0; team < blockDim.y; ++team)
      sum = Plus(sum, of_team[team * quads + quad]);
    if (p.partials != nullptr) {
      static_cast<float4*>(partial.data)[quad] = sum;
      continue;
    }
    const float values[] = {sum.x, sum.y, sum.z, sum.w};
    TREADLE_UNROLLED (j, 4) {
      if (4 * quad + j < width) {
        StoreFloat(W::At(p.grad_weight, 0),
                   (4 * quad + j) * (W::kGeneral ? p.grad_weight.step : 1),
                   values[j]);
      }
    }
  }
}

// The shared memory that WriteSums needs.
inline size_t BytesOfTeamSums(dim3 threads, int packs_of_thread) {
  return threads.y > 1
             ? sizeof(Floats) * packs_of_thread * threads.x * threads.y
             : 0;
}

template <typename Problem>
struct GradientPlan {
  size_t Workspace(const Problem& p) const {
    return has_partials ? grid.blocks * PartialStride(p.width) * sizeof(float)
                        : 0;
  }

  treadle_status Run(const Context& context, const Problem& p) const {
    auto* const partials =
        has_partials ? static_cast<float*>(context.workspace) : nullptr;
    TREADLE_RETURN_IF_ERROR(
        Launch(kernel, grid, context, p.device,
               GradientParams<Problem>{
                   p, InverseWidth(p.width), partials,
                   prefetches ? static_cast<unsigned>(p.rows.count) : 0}));
    if (!has_partials) return TREADLE_OK;
    return AddPartials(context, p.device, p.width,
                       {partials, grid.blocks, p.grad_weight});
  }

  Kernel<GradientParams<Problem>> kernel = nullptr;
  Grid grid;
  bool has_partials = false;
  bool prefetches = false;
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_NORM_GRADIENT_BLOCKS_CUH_
