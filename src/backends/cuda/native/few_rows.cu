// Products of at most eight rows, which stream the weight once. A block takes 8
// or 16 of the weight's rows, and its warps share the inner axis. Tensor cores
// do the arithmetic, so eight rows cost what one does.
#include <algorithm>

#include "backends/cuda/native/product.cuh"

namespace treadle::cuda {
namespace {

constexpr int kRows = 8;
constexpr int kSlice = 4 * kPack;  // Of the inner axis, in one load of a warp.
constexpr int kLoads = 4;
constexpr int kMostWarps = 32;

struct Params : GemmProblem {
  int prefetching_blocks;
};

// The weight is read once, so it should not push the input out of L1.
TREADLE_DEVICE uint4 LoadOnce(const uint16_t* address) {
  uint4 quad;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(quad.x), "=r"(quad.y), "=r"(quad.z), "=r"(quad.w) : "l"(address));
  return quad;
}

// Both operands hold the inner axis in one order, which need not be the usual.
template <DataType kDtype>
TREADLE_DEVICE void MultiplyAdd(uint2 upper, uint2 lower, uint2 input, float (&sums)[4]) {
#define TREADLE_MMA(type)                                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                          \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(input.x), "r"(input.y))
  if constexpr (kDtype == kBF16) {
    TREADLE_MMA("bf16");
  } else {
    TREADLE_MMA("f16");
  }
#undef TREADLE_MMA
}

template <DataType kDtype, int kTiles>
__global__ void __launch_bounds__(kMostWarps * kWarp) FewRowsKernel(const __grid_constant__ Params p) {
  __shared__ float2 of_warp[kMostWarps][kTiles][kWarp];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int warps = blockDim.x / kWarp;
  const int depth = static_cast<int>(p.k);
  const int64_t first_column = int64_t{blockIdx.x} * kTiles * kRows;
  const auto weight_row = [&](int i) { return static_cast<const uint16_t*>(p.b.data) + min(first_column + i, p.n - 1) * p.b.step; };
  // The weight travels while the kernel before this one still runs.
  if (static_cast<int>(blockIdx.x) < p.prefetching_blocks && threadIdx.x < kTiles * kRows) PrefetchRangeToL2(weight_row(threadIdx.x), depth * sizeof(uint16_t));
  const uint16_t* weights[kTiles];
  TREADLE_UNROLLED(tile, kTiles) weights[tile] = weight_row(tile * kRows + lane / 4);
  const uint16_t* input = static_cast<const uint16_t*>(p.a.data) + lane / 4 * p.a.row_stride;
  const bool has_input = lane / 4 < p.m;
  WaitForEarlierKernels();

  float sums[4] = {};
#pragma unroll 1
  for (int first = warp * kLoads * kSlice; first < depth; first += warps * kLoads * kSlice) {
    uint4 w[kLoads][2] = {};
    uint4 x[kLoads] = {};
    TREADLE_UNROLLED(i, kLoads) {
      const int k = first + i * kSlice + lane % 4 * kPack;
      TREADLE_UNROLLED(tile, kTiles) {
        if (k < depth) w[i][tile] = LoadOnce(weights[tile] + k);
      }
      if (k < depth && has_input) x[i] = *reinterpret_cast<const uint4*>(input + k);
    }
    TREADLE_UNROLLED(i, kLoads) {
      MultiplyAdd<kDtype>({w[i][0].x, w[i][0].y}, {w[i][1].x, w[i][1].y}, {x[i].x, x[i].y}, sums);
      MultiplyAdd<kDtype>({w[i][0].z, w[i][0].w}, {w[i][1].z, w[i][1].w}, {x[i].z, x[i].w}, sums);
    }
  }

  TREADLE_UNROLLED(tile, kTiles) of_warp[warp][tile][lane] = {sums[2 * tile], sums[2 * tile + 1]};
  __syncthreads();
  // A warp's sums lie as [column][row].
  for (int i = threadIdx.x; i < p.m * kTiles * kRows; i += blockDim.x) {
    const int row = i / (kTiles * kRows);
    const int column = i % (kTiles * kRows);
    float sum = 0;
#pragma unroll 8
    for (int other = 0; other < warps; ++other) sum += reinterpret_cast<const float*>(of_warp[other])[column * kRows + row];
    if (first_column + column < p.n) FinishElement(p, 0, 0, row, first_column + column, sum);
  }
}

template <int kTiles>
treadle_status LaunchTiles(const Context& context, const GemmProblem& p) {
  const int64_t blocks = CeilDiv(p.n, kTiles * kRows);
  // Half of the chip's threads, so that the next kernel fits beside this one.
  const int64_t room = std::clamp<int64_t>(InfoOf(p.device.index).sm_count * Knob("K_GEMV_WARPS", 32) / blocks, Knob("K_GEMV_LEAST", 4), kMostWarps);
  const int64_t steps = CeilDiv(p.k, kLoads * kSlice);
  const int64_t warps = CeilDiv(steps, CeilDiv(steps, room));
  const int64_t prefetched_bytes = int64_t{Knob("K_GEMV_MB", 16)} << 20;
  return Launch(p.a.dtype == kBF16 ? FewRowsKernel<kBF16, kTiles> : FewRowsKernel<kF16, kTiles>, {blocks, dim3(warps * kWarp)}, context, p.device,
                Params{p, static_cast<int>(prefetched_bytes / (kTiles * kRows * p.k * 2))});
}

}  // namespace

const char* WhyNotFewRows(const GemmProblem& p) {
  if (p.batch.count != 1 || p.m > kRows || p.m * p.n * p.k == 0) return "it is tuned for one product of 1 to 8 rows";
  if (p.a.dtype != p.b.dtype || p.a.dtype == kF32) return "it is tuned for factors that are both f16 or both bf16";
  const Vector weight{p.b.data, p.b.dtype, p.b.row_stride};
  if (!Profile(p.k).Add(p.a, {p.a.row_stride}).Add(weight, {p.b.step}).packed()) return "it is tuned for factors whose inner axis is dense, in aligned pieces of 16 bytes";
  return nullptr;
}

treadle_status RunFewRows(const Context& context, const GemmProblem& p) {
  return p.n >= Knob("K_GEMV_TALL", 4096) ? LaunchTiles<2>(context, p) : LaunchTiles<1>(context, p);
}

}  // namespace treadle::cuda
