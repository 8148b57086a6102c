// The limits here are fitted to an H200's times.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "backends/cuda/hopper/product_operands.h"
#include "backends/cuda/hopper/product_short.h"
#include "backends/cuda/hopper/provider.h"

namespace treadle::cuda::hopper {
namespace {

constexpr int kHalfBytes = 112 * 1024;  // Of a multiprocessor's shared memory.

// More of a large weight would get in the way of the kernel before.
constexpr double kPrefetchedMegabytes = 4;

struct Tiling {
  Tiling(Terms products, bool is_gated, int64_t row_parts, int width,
         int part_count)
      : rows(static_cast<int>(CeilDiv(products[0].m, row_parts))),
        columns(width),
        parts(part_count),
        down(CeilDiv(products[0].m, rows)),
        panels(CeilDiv(CeilDiv(products[0].k, kStepDepth), parts)) {
    for (const GemmProblem& p : is_gated ? products.first(1) : products)
      across += CeilDiv(p.n, is_gated ? columns / 2 : columns);
    waves = CeilDiv(down * across * parts,
                    BlocksAtOnce(products[0].device.index, parts));
  }

  // Beyond what every launch takes. A block loads only so fast, and passing
  // sums between blocks costs as much as several panels.
  double Microseconds() const {
    const int computed = ShortPlan::ComputedColumns(columns);
    const double of_panel =
        (computed > 32 ? 0.05 : 0.02) + 0.0002 * rows + 0.0003 * columns;
    const double of_parts = parts > 1 ? 0.3 + 0.00007 * computed * rows : 0;
    return static_cast<double>(waves) *
           (static_cast<double>(panels) * of_panel + of_parts);
  }

  int rows, columns, parts;
  int64_t down, across = 0, panels, waves = 0;
};

Tiling FastestTiling(Terms products, bool is_gated, int most_parts) {
  const GemmProblem& p = products[0];
  const int64_t fewest = CeilDiv(p.m, ShortPlan::kMostTileRows);
  Tiling best(products, is_gated, fewest, 64, 1);
  const auto consider = [&](const Tiling& tiling) {
    if (tiling.Microseconds() < best.Microseconds()) best = tiling;
  };
  if (fewest > 1) consider({products, is_gated, fewest, 96, 1});
  int64_t columns = 0;
  for (const GemmProblem& each : products) columns += each.n;
  for (const int64_t down : {fewest, 2 * fewest, 4 * fewest}) {
    if (down > fewest && p.m < down * kWarpRows) break;
    for (int parts = 1; parts <= most_parts; ++parts) {
      // The narrowest tiles that make one wave. A list's ragged ends may need
      // the next width.
      const int64_t across = std::max<int64_t>(
          BlocksAtOnce(p.device.index, parts) / (down * parts), 1);
      const int64_t least = RoundUp(CeilDiv(columns, across), 8);
      if (least > 96) break;
      int width = static_cast<int>(std::max<int64_t>(least, 16));
      if (is_gated) width = ShortPlan::ComputedColumns(width);
      Tiling tiling(products, is_gated, down, width, parts);
      if (tiling.waves > 1 && width < 96 && !is_gated)
        tiling = {products, is_gated, down, width + 8, parts};
      consider(tiling);
    }
  }
  return best;
}

// `native` sets up no ring, which wins on the smallest products.
bool BeatsNative(const GemmProblem& p) {
  return p.m > 16 || (p.m > 8 && std::max(p.n, p.k) > 1024);
}

// With more than 64 rows each weight is read twice, and with wide tiles the
// ring is too short. cuBLAS then wins.
bool BeatsCublas(const Tiling& tiling, const GemmProblem& p, double megabytes) {
  const int64_t blocks = tiling.down * tiling.across * tiling.parts;
  if (tiling.waves > 1 || (tiling.panels > 128 && blocks < 64)) return false;
  if (p.m <= ShortPlan::kMostTileRows)
    return tiling.columns <= 64 || megabytes <= 20;
  return megabytes <= 9 ||
         (megabytes <= 16 && tiling.columns <= 48 && p.k <= 4096);
}

}  // namespace

bool AreShort(Terms products) {
  const GemmProblem& first = products[0];
  return products.size() <= kMostShortProducts && first.m <= kMostShortRows &&
         DenseAxesOf(first) == DenseAxes::kInnerInner &&
         std::ranges::all_of(products, [&](const GemmProblem& p) {
           return p.m == first.m && p.k == first.k;
         });
}

ShortPlan::ShortPlan(const Context& context, Terms products, bool is_gated) {
  const GemmProblem& p = products[0];
  const bool is_invariant = IsBatchInvariant(context);
  // Each part must have a step, which may be two panels deep.
  const int64_t most_parts =
      std::min<int64_t>(CeilDiv(p.k, int64_t{2} * kStepDepth),
                        is_gated || is_invariant ? 1 : kMostParts);
  const Tiling tiling =
      FastestTiling(products, is_gated, static_cast<int>(most_parts));
  tile_rows = tiling.rows;
  tile_columns = tiling.columns;
  row_tiles = static_cast<int>(tiling.down);
  column_tiles = static_cast<int>(tiling.across);
  parts = tiling.parts;
  const int computed = ComputedColumns(tile_columns);
  const int panels = PanelsOfStep(computed);
  steps = static_cast<int>(CeilDiv(p.k, int64_t{panels} * kStepDepth));

  double megabytes = 0;
  for (const GemmProblem& each : products)
    megabytes += 0x1p-19 * static_cast<double>(each.n * each.k);
  const bool beats_cublas = BeatsCublas(tiling, p, megabytes);
  // In a list, the launches that it saves outweigh the rest.
  pays = is_invariant ||
         (products.size() > 1 ? p.m > 8 && (megabytes <= 32 || beats_cublas)
                              : BeatsNative(p) && beats_cublas);

  // Half of the shared memory lets the next call start early, and prefetch its
  // whole weight. Where a block reads more than that, a longer ring may be
  // worth more, above all among a model's other kernels.
  const bool overflows = tiling.panels * PanelBytes() > kHalfBytes;
  const double least_megabytes = p.m <= kMostTileRows ? 4 : 7;
  const bool takes_all =
      tiling.waves == 1 &&
      (megabytes > 9 || (overflows && megabytes >= least_megabytes));
  const int own_steps = static_cast<int>(CeilDiv(steps, parts));
  prefetched_steps = takes_all || megabytes > 9
                         ? static_cast<int>(std::ceil(
                               own_steps * kPrefetchedMegabytes / megabytes))
                         : own_steps;
  // The inbox, or else what the tensor cores read beyond the last panel.
  const int64_t slots =
      parts == 1 ? 0 : RoundUp(computed / kStripColumns, parts);
  const int after_stages =
      std::max({static_cast<int>(slots * SlotThreads() * 4 * sizeof(float)),
                (computed - tile_columns) * 2 * kStepDepth,
                kMostTileRows * 2 * kStepDepth - PanelBytes()});
  const int room = (takes_all ? 226 * 1024 : kHalfBytes) - kBarrierBytes;
  stages = std::min({(room - after_stages) / (panels * PanelBytes()), own_steps,
                     kMostStages});
  shared_bytes = kBarrierBytes + stages * panels * PanelBytes() + after_stages;
}

}  // namespace treadle::cuda::hopper
