// How a block claims items of a Schedule, and tells its warps of them.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_WORK_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_WORK_CUH_

#include "backends/cuda/hopper/attention_schedule.h"
#include "backends/cuda/hopper/pipeline.cuh"

namespace treadle::cuda::hopper {

struct Item {
  int sequence, track, tile;
  int tiles;   // Of its track.
  int number;  // Consecutive over a track's tiles, and then over tracks.
};

// `index` is below tiles * s.tracks, where `tiles` counts those of all
// sequences.
TREADLE_DEVICE Item ItemAt(const AttentionProblem& p, const Schedule& s,
                           int tiles, unsigned index) {
  // A batch is one run, with the tracks of all its sequences.
  TileRun run{0, 0, s.TilesOf(p.query_tokens, p.key_tokens)};
  unsigned tracks = s.tracks * static_cast<int>(p.sequences);
  if (p.packed()) {
    run = s.runs[index / s.tracks];
    tracks = s.tracks;
  }
  unsigned within = index - run.first * s.tracks;
  const int first_tile = within / tracks / s.band_tiles * s.band_tiles;
  const unsigned band = min(s.band_tiles, run.tiles - first_tile);
  within -= first_tile * tracks;

  const unsigned cost =
      s.tapers ? 2 * (run.tiles - first_tile) - band : run.tiles;
  const auto tracks_holding = [&](unsigned some_tiles) {
    return (some_tiles + cost - 1) / cost;
  };
  const bool is_last = first_tile + band == run.tiles &&
                       (!p.packed() || run.first + run.tiles == tiles);
  const unsigned last_tracks =
      is_last ? min(tracks, tracks_holding(s.last_section_tiles)) : 0;
  unsigned first_track = tracks - last_tracks;
  unsigned section_tracks = last_tracks;
  if (within < first_track * band) {
    // The sections before the last are made about equal.
    const unsigned end = first_track, wanted = tracks_holding(s.section_tiles);
    const unsigned sections = max((end + wanted / 2) / wanted, 1U);
    section_tracks = (end + sections - 1) / sections;
    first_track = within / (section_tracks * band) * section_tracks;
    section_tracks = min(section_tracks, end - first_track);
  }
  within -= first_track * band;
  const int track = first_track + within % section_tracks;
  const int tile = first_tile + within / section_tracks;
  return {run.sequence + track / s.tracks, track % s.tracks, tile, run.tiles,
          run.first * s.tracks + track * run.tiles + tile};
}

// Query q sees key k if lower <= k - q < upper.
struct Reach {
  int lower, upper;
};

TREADLE_DEVICE Reach ReachOf(const AttentionSequence& sequence,
                             const Scoring& scoring) {
  constexpr int kFar = 1 << 29;  // More than any two tokens lie apart.
  const int upper = static_cast<int>(sequence.diagonal) + 1;
  return {scoring.window > 0 && scoring.window < kFar
              ? upper - static_cast<int>(scoring.window)
              : -kFar,
          scoring.causal ? upper : kFar};
}

// One thread claims items and describes each as a Work, whose member `steps` is
// negative after the last. The other warps read each, and then release it.
template <typename Work>
class WorkQueue {
 public:
  TREADLE_DEVICE void Init(int readers) {
    ring_.Init(1, readers);
    wanted_.Init(1);
  }

  // `describe` returns false for an item that turns out to be empty. Items are
  // claimed in order by running blocks, so one may wait for an earlier one.
  // wait(barrier, phase) waits, and may do other work meanwhile.
  //
  // With kTracks, an item is that many neighbouring tracks, each of which is a
  // Work. None of them may be empty.
  template <int kTracks = 1, typename Describe, typename WaitFor>
  TREADLE_DEVICE void Fill(const AttentionProblem& p, const Schedule& s,
                           Describe describe, WaitFor wait) {
    const int tiles = s.state->tiles;
    int index = 0;
    for (uint32_t use = 0;; ++use) {
      if (use > 0) wait(wanted_, use - 1);
      ring_.WaitUntilEmpty(use);
      Work& work = works_[ring_.Stage(use)];
      const auto claimed = [&] {
        Item item = ItemAt(p, s, tiles, index);
        item.track = item.track * kTracks + use % kTracks;
        return item;
      };
      do {
        if (use % kTracks == 0) index = atomicAdd(&s.state->next_item, 1);
      } while (index < tiles * s.tracks && !describe(claimed(), work));
      if (index >= tiles * s.tracks) work.steps = -1;
      ring_.Full(use).Arrive();
      if (index < tiles * s.tracks) continue;
      if (use > 0) wait(Done(use - 1), (use - 1) / kStages);
      return;
    }
  }

  TREADLE_DEVICE const Work& Wait(uint32_t use) {
    ring_.WaitUntilFull(use);
    return At(use);
  }
  TREADLE_DEVICE const Work& At(uint32_t use) {
    return works_[ring_.Stage(use)];
  }
  TREADLE_DEVICE Barrier& Done(uint32_t use) { return ring_.Empty(use); }

  // One thread calls this once for each item, shortly before its end. An item
  // that is claimed sooner might have been started by another block.
  TREADLE_DEVICE void WantNext() { wanted_.Arrive(); }

  // For a reader that is a single thread.
  template <typename Visit>
  TREADLE_DEVICE void ForEach(Visit visit) {
    for (uint32_t use = 0; Wait(use).steps >= 0; ++use) {
      visit(At(use));
      Done(use).Arrive();
    }
  }

 private:
  static constexpr int kStages = 4;

  Ring<kStages> ring_;
  Barrier wanted_;
  Work works_[kStages];
};

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_WORK_CUH_
