#include <algorithm>

#include "backends/cuda/native/partials.cuh"
#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda {
namespace {

struct Params {
  Partials sets[2];
  int64_t width;
  int64_t blocks_per_set;
};

// A thread takes four columns of every blockDim.y-th row of partial sums.
constexpr int kLoads = 5;
constexpr int kMostBlock = 256;

__global__ void __launch_bounds__(kMostBlock, 4)
    AddPartialsKernel(const __grid_constant__ Params p, Overlap overlap) {
  __shared__ float4 of_thread[kMostBlock];
  LaunchNextEarly(overlap);
  const bool second = blockIdx.x >= p.blocks_per_set;
  const Partials set = second ? p.sets[1] : p.sets[0];
  if (!set.total) return WaitAndLaunchNext(overlap);
  const int64_t first_column =
      (blockIdx.x - (second ? p.blocks_per_set : 0)) * blockDim.x * 4;
  const int64_t stride = PartialStride(p.width);
  const int64_t column = first_column + threadIdx.x * 4;
  const unsigned count =
      column < p.width ? static_cast<unsigned>(set.count) : 0;
  const float* from = set.data + threadIdx.y * stride + column;
  float4 terms[kLoads];
  // All loads come before the additions, so that they are in flight together.
  const auto load = [&](unsigned first) {
    TREADLE_UNROLLED (i, kLoads) {
      terms[i] = {};
      if (first + threadIdx.y + i * blockDim.y < count) {
        terms[i] = *reinterpret_cast<const float4*>(
            from + (first + i * blockDim.y) * stride);
      }
    }
  };
  WaitAndLaunchNext(overlap, from);

  float4 sum = {};
  load(0);
#pragma unroll 1
  for (unsigned next = kLoads * blockDim.y;; next += kLoads * blockDim.y) {
    for (const float4& term : terms) sum = Plus(sum, term);
    if (next >= count) break;
    load(next);
  }
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  of_thread[thread] = sum;
  __syncthreads();
  const unsigned columns = blockDim.x * 4;
  for (unsigned i = thread; i < columns && first_column + i < p.width;
       i += blockDim.x * blockDim.y) {
    const float* terms = reinterpret_cast<const float*>(of_thread) + i;
    float total = 0;
#pragma unroll 2
    for (unsigned y = 0; y < blockDim.y; y += 4) {
      total += (terms[y * columns] + terms[(y + 1) * columns]) +
               (terms[(y + 2) * columns] + terms[(y + 3) * columns]);
    }
    StoreFloat(set.total, (first_column + i) * set.total.step, total);
  }
}

}  // namespace

treadle_status AddPartials(const Context& context, Device device, int64_t width,
                           const Partials& first, const Partials& second) {
  const int64_t depth = std::clamp<int64_t>(
      RoundUp(CeilDiv(std::max(first.count, second.count), kLoads), 4), 4, 32);
  const int64_t quads = depth == 4 ? 16 : 8;
  const int64_t blocks = CeilDiv(width, 4 * quads);
  const int sets = second.total ? 2 : first.total ? 1 : 0;
  return Launch(AddPartialsKernel,
                {blocks * sets, dim3(static_cast<unsigned>(quads),
                                     static_cast<unsigned>(depth))},
                context, device, Params{{first, second}, width, blocks});
}

}  // namespace treadle::cuda
