// route and its gradient: a warp for each token.
#include <algorithm>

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
  static TREADLE_DEVICE Ranked Best(Ranked own) {
    const float key = Max(own.key);
    return {key,
            __reduce_min_sync(kAllLanes, own.key == key ? own.id : INT32_MAX)};
  }
  static TREADLE_DEVICE float Load(const Vector& row, int i) {
    return LoadFloat(row, i * row.step);
  }
  static TREADLE_DEVICE void Store(const Vector& row, int i, float x) {
    StoreFloat(row, i * row.step, x);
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
  TokenRouter<WarpTeam> router(
      p, token, routing_scratch + threadIdx.y * RoutingFloats(p));
  if (p.grad_logits) {
    router.Differentiate();
  } else {
    router.Route();
  }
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
const Registration<Routing, OpList<RouteArgs, RouteBackwardArgs>> kRouting;

}  // namespace
}  // namespace treadle::cuda
