// The provider of linear_quantized on Hopper. Its limits are fitted to an
// H200's times.
#include "backends/cuda/hopper/quantized_product.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "backends/cuda/hopper/provider.h"
#include "backends/cuda/hopper/quantized_stream.h"

namespace treadle::cuda::hopper {
namespace {

QuantizedPlan FastestPlan(const QuantizedProduct& p) {
  QuantizedPlan best(p, 32, 1);
  for (const int rows : {32, 64, 128, 256}) {
    for (const int parts : {1, 2, 3, 4, 5, 6, 8}) {
      if (parts > p.lines) break;
      const QuantizedPlan plan(p, rows, parts);
      if (plan.microseconds < best.microseconds) best = plan;
    }
  }
  return best;
}

// Nothing if the kernel for any number of rows is to run.
std::optional<StreamPlan> ChosenStream(const QuantizedProduct& p) {
  const std::optional<StreamPlan> plan = FastestStream(p);
  const bool loses = plan && p.rows > FewRowsPlan::kTileSide &&
                     FastestPlan(p).microseconds < plan->microseconds;
  return loses ? std::nullopt : plan;
}

struct LinearQuantized : HopperProvider {
  static constexpr bool kIsBatchInvariant = false;

  static Answer Accepts(const Context& /*context*/,
                        const LinearQuantizedProblem& problem) {
    if (const char* reason = WhyNoKernel(problem.device, problem.x.dtype))
      return Refuse(reason);
    if (const char* reason = WhyNoQuantizedKernel(problem))
      return Refuse(reason);
    const QuantizedProduct p(problem);
    if (p.format != WeightFormat::kFloat8 && p.scales.dtype != p.dtype)
      return Refuse("with integer codes it needs scales in the dtype of x");
    if (const auto stream = ChosenStream(p); stream && stream->pays)
      return Tuned();
    const double weights = static_cast<double>(p.columns) * p.depth;
    if (p.rows <= FewRowsPlan::kTileSide ||
        (p.rows <= kMostFewRows && p.rows * weights <= 1 << 27))
      return Slow("with few rows it is tuned for large weights");
    const double by_dequantizing = 6 + weights / 2e6 + p.rows * weights / 4e8;
    return p.rows <= kMostFewRows ||
                   FastestPlan(p).microseconds < by_dequantizing
               ? Tuned()
               : Slow("with so many rows it is faster to dequantise first");
  }

  static treadle_status Run(const Context& context,
                            const LinearQuantizedProblem& problem) {
    const QuantizedProduct p(problem);
    if (const auto stream = ChosenStream(p))
      return LaunchStream(context, p, *stream);
    return LaunchQuantized(context, p, FastestPlan(p));
  }
};
const Registration<LinearQuantized, LinearQuantizedOps> kLinearQuantized;

}  // namespace

QuantizedPlan::QuantizedPlan(const QuantizedProduct& p, int most_rows,
                             int part_count)
    : row_tiles(static_cast<int>(CeilDiv(p.rows, most_rows))),
      tile_rows(static_cast<int>(CeilDiv(p.rows, row_tiles))),
      parts(part_count),
      groups_in_line(
          std::max(SlicesInLine(p.format) >> p.scales.slice_shift, 1)) {
  const int lines = static_cast<int>(CeilDiv(p.lines, parts));
  const int steps = lines * SlicesInLine(p.format) * kSliceDepth / kStepDepth;
  const int64_t waves =
      CeilDiv(row_tiles * CeilDiv(p.columns, kColumns) * parts,
              BlocksAtOnce(p.device.index, parts));
  const double of_tile =
      steps * (0.21 + 0.0016 * ComputedRows()) + 0.6 + 0.0165 * tile_rows;
  microseconds =
      (parts == 1 ? 1.5 : 2.2) + static_cast<double>(waves) * of_tile;

  // Half of the shared memory lets the next kernel start early. But then two
  // blocks of such clusters may share a multiprocessor while others idle.
  const bool takes_all =
      ComputedRows() > 64 || (parts > 2 && waves == 1 && steps >= 16);
  const int bytes = (takes_all ? 227 : 113) * 1024 - kBarrierBytes;
  weight_stages = std::min(lines, p.format == WeightFormat::kInt4 ? 3 : 4);
  input_stages = std::min(
      {(bytes - weight_stages * WeightStageBytes()) / InputStageBytes(), steps,
       kMostStages});
}

}  // namespace treadle::cuda::hopper
