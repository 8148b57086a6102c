// The order in which resident blocks claim attention's work.
//
// An item is one tile of one track: of a head's queries, or of the keys of some
// heads. The kernels number tiles from the most costly, and packed sequences go
// from the longest, so the last items are small.
//
// From the outermost, the order is: bands of neighbouring tiles, sections of
// tracks, the band's tiles, and the section's tracks. The tiles of one track
// and band read the same data at nearly the same time, so only the first misses
// L2.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_SCHEDULE_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_SCHEDULE_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/attention.h"

namespace treadle::cuda::hopper {

// The tiles of one packed sequence, among those of all.
struct TileRun {
  int sequence, first, tiles;
};

struct ScheduleState {
  int next_item, tiles;
};

struct Schedule {
  int tile_tokens = 0;
  bool of_keys = false;  // Whether the tiles divide the keys or the queries.
  int tracks = 0;        // Of a sequence.
  int band_tiles = 1 << 30;
  bool tapers = false;  // Whether a tile costs as much as there are after it.
  // A section has as many tracks as hold about this many tiles of average cost.
  int section_tiles = 0;
  int last_section_tiles = 0;  // More, so that all blocks end together.
  int counters_of_item = 0;    // Which the kernel gets as zeros.

  // Lay() sets these.
  int most_tiles = 0;
  ScheduleState* state = nullptr;
  int* counters = nullptr;
  TileRun* runs = nullptr;  // For each packed tile.

  TREADLE_HOST_DEVICE int TilesOf(int64_t queries, int64_t keys) const {
    return static_cast<int>((of_keys ? keys : queries) + tile_tokens - 1) /
           tile_tokens;
  }

  // A bound on the tiles of all sequences, for any valid offsets.
  int64_t MostTiles(const AttentionProblem& p) const;
  size_t WorkspaceSize(const AttentionProblem& p) const;
  void Lay(const AttentionProblem& p, void* workspace);
};

inline constexpr int kMostSchedules = 3;

// Starts the kernel that sets the schedules' memory. If it `follows` a kernel
// of the same call, the two run side by side.
treadle_status LaunchSchedules(const Context& context,
                               const AttentionProblem& p,
                               std::span<const Schedule> schedules,
                               bool follows);

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_SCHEDULE_H_
