// embedding: copies the row of the table that each id names.
#include "backends/cuda/native/rows.cuh"
#include "ops/decode.h"

namespace treadle::cuda {
namespace {

// Packs per thread. Two share the latency of loading the id.
constexpr int kEmbeddedPacks = 2;

struct EmbeddingParams : EmbeddingProblem {
  PackGrid grid;
};

template <typename A>
__global__ void __launch_bounds__(512)
    EmbeddingKernel(const __grid_constant__ EmbeddingParams p,
                    Overlap overlap) {
  LaunchNextEarly(overlap);
  int64_t row;
  int64_t pack;
  if (!p.grid.Find(row, pack)) return;
  const auto [id_at, out_at] = RowOffsets(p.rows, row, p.ids, p.out);
  const Vector out = A::At(p.out, out_at);
  const auto own = [&](int k) { return pack + k * p.grid.packs.divisor(); };
  WaitAndLaunchNext(overlap, id_at, p.ids.data, p.table_stride,
                    A::Address(p.table, own(0)), A::Address(out, own(0)),
                    A::Address(out, own(kEmbeddedPacks - 1)));
  const int64_t id = LoadIndex(p.ids, id_at);
  const bool inside = id >= 0 && id < p.table_rows;
  typename A::Raw raw[kEmbeddedPacks];
  TREADLE_UNROLLED (k, kEmbeddedPacks)
    raw[k] = A::Load(A::At(p.table, inside ? id * p.table_stride : 0), own(k),
                     inside ? p.width : 0);
  TREADLE_UNROLLED (k, kEmbeddedPacks) {
    if (A::kFixed && inside) {
      A::StoreRaw(out, own(k), p.width, raw[k]);
      continue;
    }
    Floats x = A::Widen(raw[k], p.table);
    if (!inside) {
      TREADLE_UNROLLED (j, kPack) x[j] = NotANumber();
    }
    A::Write(out, own(k), p.width, x);
  }
}

// About three or four blocks of 256 threads for each multiprocessor are spread
// unevenly, and take up to a fifth longer than half as many of 512.
int ThreadsOfBlock(const PackGrid& grid, Device device) {
  const int64_t threads_of_sm =
      CeilDiv(grid.count, InfoOf(device.index).sm_count);
  return threads_of_sm > 720 && threads_of_sm <= 1024 ? 512 : 256;
}

struct Embedding : AlwaysTuned {
  static treadle_status Run(const Context& context, const EmbeddingProblem& p) {
    return Profile(p.width, true)
        .Add(p.rows, {&p.out})
        .Add(p.table, {p.table_stride})
        .Choose<kNoExtras>([&]<typename A>(A) {
          const PackGrid grid(p.rows.count,
                              CeilDiv(A::PackCount(p.width), kEmbeddedPacks));
          return Launch(EmbeddingKernel<A>,
                        grid.ToLaunch(p.device, ThreadsOfBlock(grid, p.device)),
                        context, p.device, EmbeddingParams{p, grid});
        });
  }
};
const Registration<Embedding, EmbeddingOps> kEmbedding;

}  // namespace
}  // namespace treadle::cuda
