// How attention's work is divided and ordered, and where its workspace goes.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "backends/cuda/hopper/attention_kernels.h"
#include "backends/cuda/native/attention_steps.h"

namespace treadle::cuda::hopper {
namespace {

// For items that do not wait for each other.
Schedule IndependentItems(const AttentionProblem& p, int tile_tokens,
                          int64_t tracks) {
  const int blocks = InfoOf(p.device.index).sm_count;
  return {.tile_tokens = tile_tokens,
          .tracks = static_cast<int>(tracks),
          .section_tiles = blocks,
          .last_section_tiles = 3 * blocks};
}

// An item of the single pass follows the previous tile of its track. Too close
// behind, it waits; too far behind, that tile's data has left L2.
void SpaceItems(const AttentionProblem& p, BackwardPass& pass) {
  Schedule& schedule = pass.schedule;
  schedule.tapers = p.scoring.causal;
  schedule.last_section_tiles = 0;
  // Under a short window, each item begins on queries of its own.
  if (p.scoring.window > 0 && p.scoring.window <= p.key_tokens / 4) {
    schedule.section_tiles = 1;
    return;
  }
  constexpr double kStepsApart = 3;
  // An item has this many steps for each tile of its track, on average.
  const double steps_of_tile = (p.scoring.causal ? 0.5 : 1) *
                               pass.heads_of_part * kBackwardRows /
                               pass.kernel.columns;
  schedule.section_tiles = static_cast<int>(
      std::ceil(kStepsApart * InfoOf(p.device.index).sm_count / steps_of_tile));
  // Bands put the long items first, and keep the chains of waiting ones short.
  if (p.scoring.causal) schedule.band_tiles = 8;
}

BackwardPass PlanPass(const AttentionProblem& p, Gradients gradients,
                      int parts) {
  BackwardPass pass;
  pass.kernel = p.query.dtype == DataType::kBFloat16
                    ? ChooseBackward<DataType::kBFloat16>(p, gradients)
                    : ChooseBackward<DataType::kFloat16>(p, gradients);
  if (gradients == Gradients::kQuery) {
    pass.schedule = IndependentItems(p, kBackwardRows, p.heads);
    return pass;
  }
  pass.parts = parts;
  pass.heads_of_part = static_cast<int>(p.heads / p.kv_heads / parts);
  pass.schedule = IndependentItems(p, kBackwardRows, p.kv_heads * parts);
  pass.schedule.of_keys = true;
  // A track's queries and their gradients are large, and few fit in L2.
  if (p.key_width > kWidestInOnePass) {
    pass.schedule.section_tiles /= 3;
    pass.schedule.last_section_tiles /= 3;
  }
  if (gradients == Gradients::kAll || parts > 1)
    pass.schedule.counters_of_item = kBackwardCounters;
  if (gradients == Gradients::kAll) {
    pass.query_sums = OrderedSums(QueryShape(p, p.key_width));
    SpaceItems(p, pass);
  }
  return pass;
}

// The passes with the longest items go first, and the others fill the gaps.
BackwardPlan PlanPasses(const AttentionProblem& p, bool is_single, int parts) {
  BackwardPlan plan;
  const auto add = [&](Gradients gradients) {
    BackwardPass& pass = plan.passes[plan.pass_count];
    pass = PlanPass(p, gradients, parts);
    pass.is_first = plan.pass_count++ == 0;
  };
  if (p.key_width > kWidestInOnePass) {
    add(Gradients::kKey);
    add(Gradients::kValue);
  } else {
    add(is_single ? Gradients::kAll : Gradients::kKeyAndValue);
  }
  if (!is_single) add(Gradients::kQuery);
  return plan;
}

// The backward's time, in that which the single pass takes over 128 queries by
// 128 keys. Packed sequences count as equally long. The constants are fitted to
// an H200's times.
double EstimateTime(const AttentionProblem& p, bool is_single, int parts) {
  const auto tiles_of = [&](int64_t tokens) {
    return static_cast<double>(CeilDiv(
        p.packed() ? CeilDiv(tokens, p.sequences) : tokens, kBackwardRows));
  };
  const double key_tiles = tiles_of(p.key_tokens);
  const double query_tiles = tiles_of(p.query_tokens);
  // The tiles of queries that meet a tile of keys: the most, and the mean.
  double most = query_tiles, mean = query_tiles;
  if (p.scoring.causal) mean -= (std::min(key_tiles, query_tiles) - 1) / 2;
  if (p.scoring.window > 0) {
    most = std::min(most,
                    static_cast<double>(p.scoring.window) / kBackwardRows + 1);
    mean = std::min(mean, most);
  }
  const double heads =
      static_cast<double>(p.heads) / static_cast<double>(p.kv_heads * parts);
  const double items_of_block = key_tiles * parts *
                                static_cast<double>(p.sequences * p.kv_heads) /
                                InfoOf(p.device.index).sm_count;
  // Each item stores its part, and the last reads them all.
  const double for_parts = parts > 1 ? 1 : 0;
  // Separate passes compute the scores twice, but each has shorter items.
  const double mean_item = (is_single ? 1 : 1.2) * heads * mean + for_parts;
  const double longest_item =
      (is_single ? 1 : 0.65) * heads * most + for_parts * (1 + parts / 16.0);
  const double longest_in_a_row =
      p.scoring.causal ? 1 : std::ceil(items_of_block);
  // Blocks that start together wait in a chain, and no pass fills the last
  // wave.
  const double idle = is_single ? key_tiles / 2 + heads * mean / 4 : 0;
  return idle +
         std::max(items_of_block * mean_item, longest_in_a_row * longest_item);
}

int64_t PartSumCount(const AttentionProblem& p, const BackwardPass& pass) {
  if (pass.parts == 1) return 0;
  return pass.schedule.MostTiles(p) * pass.schedule.tracks * kBackwardRows *
         pass.kernel.summed_width;
}

}  // namespace

Schedule PlanForward(const AttentionProblem& p,
                     const ForwardKernelChoice& kernel) {
  return IndependentItems(p, kernel.queries, p.heads / kernel.heads);
}

BackwardPlan PlanBackward(const AttentionProblem& p) {
  // More parts take more workspace, so they have to gain something.
  constexpr double kLeastGain = 1.03;
  const int group = static_cast<int>(p.heads / p.kv_heads);
  double best_time = std::numeric_limits<double>::infinity();
  bool best_is_single = false;
  int best_parts = 1;
  for (int parts = 1; parts <= group; ++parts) {
    if (group % parts != 0) continue;
    const double separate = EstimateTime(p, false, parts);
    const double time = p.key_width > kWidestInOnePass
                            ? separate
                            : std::min(separate, EstimateTime(p, true, parts));
    if (time * kLeastGain >= best_time) continue;
    best_time = time;
    best_is_single = time < separate;
    best_parts = parts;
  }
  return PlanPasses(p, best_is_single, best_parts);
}

size_t BackwardPlan::WorkspaceSize(const AttentionProblem& p) const {
  size_t size = sizeof(float) * DeltaCount(p);
  for (const BackwardPass& pass : std::span(passes, pass_count)) {
    size += sizeof(float) * (pass.query_sums.count + PartSumCount(p, pass)) +
            pass.schedule.WorkspaceSize(p);
  }
  return size;
}

treadle_status BackwardPlan::Run(const Context& context,
                                 const AttentionBackwardProblem& p) {
  // The sums go first, since they need the workspace's alignment.
  auto* deltas = static_cast<float*>(context.workspace);
  for (BackwardPass& pass : std::span(passes, pass_count)) {
    pass.query_sums.data = deltas;
    pass.part_sums = deltas + pass.query_sums.count;
    deltas = pass.part_sums + PartSumCount(p, pass);
  }
  auto* rest = reinterpret_cast<std::byte*>(deltas + DeltaCount(p));
  Schedule schedules[kMostSchedules];
  for (int i = 0; i < pass_count; ++i) {
    passes[i].deltas = deltas;
    passes[i].schedule.Lay(p, rest);
    schedules[i] = passes[i].schedule;
    rest += schedules[i].WorkspaceSize(p);
  }
  TREADLE_RETURN_IF_ERROR(PrepareGradients(context, p, deltas));
  TREADLE_RETURN_IF_ERROR(LaunchSchedules(
      context, p, std::span(schedules, pass_count), /*follows=*/true));
  for (const BackwardPass& pass : std::span(passes, pass_count))
    TREADLE_RETURN_IF_ERROR(pass.kernel.launch(context, p, pass));
  return TREADLE_OK;
}

}  // namespace treadle::cuda::hopper
