// The limits here are fitted to an H200's times.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "backends/cuda/hopper/provider.h"
#include "backends/cuda/hopper/quantized_stream.h"

namespace treadle::cuda::hopper {
namespace {

// `native` starts sooner, and takes a line of up to 8 rows of int4 as fast. But
// it pauses after every 16 lines, and to load more rows of x.
bool BeatsNative(const QuantizedProduct& p) {
  const int64_t weights = int64_t{p.columns} * p.depth;
  if (p.rows > 8) return weights >= 8 << 20;
  if (weights < 14 << 20) return false;
  return p.format != WeightFormat::kInt4 || p.depth > 8192 ||
         (p.rows > 4 && weights >= 48 << 20);
}

}  // namespace

StreamPlan::StreamPlan(const QuantizedProduct& p, int columns, int parts)
    : rows(static_cast<int>(std::bit_ceil<unsigned>(std::max(p.rows, 8)))),
      tile_columns(columns),
      team_shift(columns > 64 ? 1 : 2),
      part_shift(std::countr_zero<unsigned>(parts)) {
  const int lines = static_cast<int>(CeilDiv(p.lines, parts));
  const int slices = SlicesInLine(p.format);
  const int group_bytes = lines * slices / kSpanSlices * Pitch() * 4;
  stage_bytes = 2 * rows * slices * kSliceDepth + TeamColumns() * kLineBytes;
  // Each stage stays with one team, which so sees all its barriers' phases.
  const int room = InfoOf(p.device.index).shared_bytes - kBarrierBytes;
  // More than three for each team would only queue in memory.
  stages = Teams() * std::min((room - group_bytes) / stage_bytes / Teams(), 3);
  shared_bytes = kBarrierBytes + stages * stage_bytes + group_bytes;

  const bool is_int4 = p.format == WeightFormat::kInt4;
  const int64_t blocks = CeilDiv(p.columns, tile_columns) * parts;
  const int64_t waves = CeilDiv(blocks, BlocksAtOnce(p.device.index, parts));
  const double of_line = (is_int4 ? 0.36 + 0.012 * rows : 0.36 + 0.004 * rows) *
                         (TeamColumns() + tile_columns) / 240;
  microseconds =
      static_cast<double>(waves) * ((parts == 1 ? 3 : 3.4) + lines * of_line);
  pays = blocks >= 64 && (waves == 1 || p.depth >= 4096) && BeatsNative(p);
}

std::optional<StreamPlan> FastestStream(const QuantizedProduct& p) {
  std::optional<StreamPlan> best;
  if (p.rows > StreamPlan::kMostRows ||
      1 << p.scales.slice_shift < StreamPlan::kSpanSlices)
    return best;
  for (const int parts : {1, 2, 4}) {
    if (parts > p.lines) break;
    const int64_t at_once = BlocksAtOnce(p.device.index, parts) / parts;
    const int64_t tiles = RoundUp(CeilDiv(p.columns, 128), at_once);
    // Narrower tiles would only read x more often.
    const int64_t columns =
        std::max<int64_t>(RoundUp(CeilDiv(p.columns, tiles), 8), 64);
    const StreamPlan plan(p, static_cast<int>(columns), parts);
    if (plan.stages >= 2 * plan.Teams() &&
        (!best || plan.microseconds < best->microseconds))
      best = plan;
  }
  return best;
}

}  // namespace treadle::cuda::hopper
