// route and its gradient: a warp for each token.
#include <cstdint>

#include "backends/common/routing.h"
#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda {
namespace {

struct WarpTeam {
  static constexpr int kSize = kWarp;

  static TREADLE_DEVICE int rank() { return static_cast<int>(threadIdx.x); }
  static TREADLE_DEVICE void Sync() { __syncwarp(); }
  static TREADLE_DEVICE float Sum(float own) {
    return cuda::Sum::OverWarp(own);
  }
  static TREADLE_DEVICE float Max(float own) {
    return cuda::Max::OverWarp(own);
  }
  static TREADLE_DEVICE int BestOf(const float* keys, int count) {
    Ranked own;
    for (int i = rank(); i < count; i += kSize) own.Offer({keys[i], i});
    return __reduce_min_sync(kAllLanes,
                             own.key == Max(own.key) ? own.id : INT32_MAX);
  }
  static TREADLE_DEVICE void Read(const Vector& row, int count, float* to) {
#pragma unroll 4
    for (int i = rank(); i < count; i += kSize)
      to[i] = LoadFloat(row, i * row.step);
  }
  static TREADLE_DEVICE void Write(const float* from, int count,
                                   const Vector& row) {
    for (int i = rank(); i < count; i += kSize)
      StoreFloat(row, i * row.step, from[i]);
  }
  static TREADLE_DEVICE int64_t LoadId(const Vector& row, int j) {
    return LoadIndex(row, j * row.step);
  }
  static TREADLE_DEVICE void StoreId(const Vector& row, int j, int id) {
    StoreIndex(row, j * row.step, id);
  }
};

__global__ void RouteKernel(const __grid_constant__ RouteProblem p,
                            Overlap overlap) {
  extern __shared__ float routing_scratch[];
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  WaitAndLaunchNext(overlap);
  if (token >= p.tokens) return;
  TokenRouter<WarpTeam>(p, token,
                        routing_scratch + threadIdx.y * RoutingFloats(p))
      .Run();
}

struct Routing : AlwaysTuned {
  static treadle_status Run(const Context& context, const RouteProblem& p) {
    const size_t bytes = RoutingFloats(p) * sizeof(float);
    const unsigned warps = bytes <= 8192 ? 4 : 1;
    return Launch(RouteKernel,
                  {CeilDiv(p.tokens, warps), dim3(kWarp, warps), warps * bytes},
                  context, p.device, p);
  }
};
const Registration<Routing, RouteOps> kRouting;

}  // namespace
}  // namespace treadle::cuda
