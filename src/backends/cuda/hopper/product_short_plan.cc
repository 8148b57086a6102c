// The limits here are fitted to an H200's times.
#include <algorithm>
#include <cstdint>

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

ShortPlan::ShortPlan(const GemmProblem& p)
    : row_tiles(static_cast<int>(CeilDiv(p.m, kMostShortRows / 2))) {
  tile_rows = static_cast<int>(CeilDiv(p.m, row_tiles));
  const int64_t steps = CeilDiv(p.k, kStepDepth);
  const int64_t megabytes = CeilDiv(2 * p.n * p.k, 1 << 20);
  const Choice choice = Choose(p.m, CeilDiv(p.n, kColumns), steps, megabytes);
  parts = static_cast<int>(std::min<int64_t>(choice.parts, steps));
  // At least two, since a stage is given back only once the next is in use.
  const int64_t most =
      std::clamp<int64_t>(CeilDiv(steps, parts), 2, kMostStages);
  stages = std::clamp((choice.kilobytes * 1024 - InboxBytes()) / StageBytes(),
                      2, static_cast<int>(most));
  // Larger prefetches only get in the way of the kernel before.
  prefetches = megabytes <= 9;
  pays = choice.pays && p.n >= 256 && p.k >= 512 && !IsFasterInOneBlock(p);
}

}  // namespace treadle::cuda::hopper
