// The limits here are fitted to an H200's times.
#include <algorithm>
#include <cstdint>

#include "backends/cuda/hopper/product_operands.h"
#include "backends/cuda/hopper/product_short.h"

namespace treadle::cuda::hopper {
namespace {

struct Choice {
  int parts;
  // Of a block. Two or three share a multiprocessor, so that those of the next
  // call can start early.
  int kilobytes;
  bool pays;
};

// With more rows, the parts' sums take longer to pass between blocks, and each
// tile reads more of x. cuBLAS then wins from fewer columns on.
Choice Choose(int64_t rows, int64_t tiles, int64_t steps, int64_t megabytes) {
  const bool is_shallow = steps <= 16;
  if (rows <= 48) {
    return {tiles <= 24 ? 8 : 4, tiles > 32 && is_shallow ? 54 : 72,
            tiles <= (is_shallow ? 48 : 40) && megabytes <= 16};
  }
  const int fewer =
      tiles > 14 && tiles <= 16 && steps >= (rows <= 64 ? 48 : 32) ? 6 : 4;
  if (rows <= 64)
    return {tiles <= 14 ? 8 : fewer, 110, tiles <= 28 && megabytes <= 10};
  return {tiles <= 4 ? 8 : fewer, is_shallow ? 72 : 110,
          tiles <= 16 && megabytes <= 10};
}

// `native` passes nothing between blocks, which wins on the smallest products.
bool IsFasterInOneBlock(const GemmProblem& p) {
  return p.m <= 8 ||
         (p.k <= 1024 && (p.m <= 16 || (p.m <= 32 && p.n * p.k <= 1 << 20)));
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
  row_tiles = static_cast<int>(CeilDiv(p.m, kMostShortRows / 2));
  tile_rows = static_cast<int>(CeilDiv(p.m, row_tiles));
  int64_t columns = 0;
  for (const GemmProblem& each : products) {
    columns += each.n;
    column_tiles += static_cast<int>(CeilDiv(each.n, kColumns));
  }
  if (is_gated) column_tiles = static_cast<int>(CeilDiv(p.n, kColumns / 2));
  const int64_t steps = CeilDiv(p.k, kStepDepth);
  const int64_t megabytes = CeilDiv(2 * columns * p.k, 1 << 20);
  Choice choice = Choose(p.m, column_tiles, steps, megabytes);
  choice.pays =
      choice.pays && columns >= 256 && p.k >= 512 && !IsFasterInOneBlock(p);
  if (IsBatchInvariant(context)) {
    choice = {1, 110, true};
    // One block has the whole inner axis, and loads only so fast. Smaller tiles
    // spread that over more of them.
    while (products.size() == 1 &&
           4 * row_tiles * column_tiles <= InfoOf(p.device.index).sm_count &&
           tile_columns > kWarpRows) {
      if (tile_rows > tile_columns) {
        tile_rows = static_cast<int>(CeilDiv(tile_rows, 2));
        row_tiles = static_cast<int>(CeilDiv(p.m, tile_rows));
      } else {
        tile_columns /= 2;
        column_tiles = static_cast<int>(CeilDiv(p.n, tile_columns));
      }
    }
    is_narrow = std::max(tile_rows, tile_columns) <= kColumns / 2;
  } else if (products.size() > 1) {
    // The launches that it saves outweigh the rest.
    const int room =
        InfoOf(p.device.index).sm_count / (row_tiles * column_tiles);
    choice = {is_gated ? 1 : std::clamp(room, 1, choice.parts), 110,
              p.m > 8 && megabytes <= 32};
  }
  parts = static_cast<int>(std::min<int64_t>(choice.parts, steps));
  // At least two, since a stage is given back only once the next is in use.
  const int64_t most =
      std::clamp<int64_t>(CeilDiv(steps, parts), 2, kMostStages);
  stages = std::clamp((choice.kilobytes * 1024 - InboxBytes()) / StageBytes(),
                      2, static_cast<int>(most));
  // Larger prefetches only get in the way of the kernel before.
  prefetches = megabytes <= 9;
  pays = choice.pays;
}

}  // namespace treadle::cuda::hopper
