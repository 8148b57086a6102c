// A block scans one head of one sequence, or half of its columns where that
// leaves no multiprocessor with two. One thread moves all the chunks.
#include <cstddef>
#include <cstdint>

#include "backends/cuda/hopper/delta_rule_steps.cuh"

namespace treadle::cuda::hopper {
namespace {

constexpr int kStages = 3;
constexpr int kGroupsOfHead = kHeadWidth / kGroupRows;

template <int kGroups>
struct Memory {
  ChunkStage<kGroups> stages[kStages];
  SharedTile<kWarpRows, kHeadWidth> staging[kGroups * kGroupWarps];
  Ring<kStages> ring;
};

template <typename Problem, int kGroups>
class ScanBlock {
 public:
  // In the backward, the first half of the blocks carry the gradient.
  TREADLE_DEVICE explicit ScanBlock(const MappedChunks<Problem>& p)
      : p_(p),
        m_(BlockMemory<Memory<kGroups>>()),
        warp_(WarpOfBlock()),
        goes_back_(kIsBackward && blockIdx.x < gridDim.x / 2),
        task_(kIsBackward ? blockIdx.x % (gridDim.x / 2) : blockIdx.x),
        first_group_(task_ % kBlocksOfHead),
        head_(task_ / kBlocksOfHead % static_cast<int>(p.heads)),
        sequence_(
            p.sequences[task_ / kBlocksOfHead / static_cast<int>(p.heads)]),
        chunks_(static_cast<int>(CeilDiv(sequence_.size(), kChunk))),
        first_slot_(
            static_cast<int>(DeltaChunks{p.sequences}.FirstSlot(sequence_))) {}

  TREADLE_DEVICE void Run() {
    if (warp_ >= kGroups * kGroupWarps) {
      Registers<kGroups>::GiveUp();
      if (threadIdx.x == kGroups * kGroupThreads) Move();
    } else {
      Registers<kGroups>::Take();
      Compute();
    }
  }

 private:
  static constexpr bool kIsBackward = Problem::kIsBackward;
  static constexpr int kBlocksOfHead = kGroupsOfHead / kGroups;

  TREADLE_DEVICE int ChunkOf(int turn) const {
    return goes_back_ ? chunks_ - 1 - turn : turn;
  }
  TREADLE_DEVICE int EntryOf(int turn) const {
    return (first_slot_ + ChunkOf(turn)) * static_cast<int>(p_.heads) + head_;
  }
  TREADLE_DEVICE int TokenOf(int turn) const {
    return static_cast<int>(sequence_.begin) + ChunkOf(turn) * kChunk;
  }

  TREADLE_DEVICE void Move() {
    const int key_head =
        head_ / (static_cast<int>(p_.heads) / static_cast<int>(p_.key_heads));
    const HeadMap& rows_map = goes_back_ ? p_.out_map : p_.value_map;
#pragma unroll 1
    for (int turn = 0; turn < chunks_ + kStages; ++turn) {
      ChunkStage<kGroups>& stage = m_.stages[m_.ring.Stage(turn)];
      m_.ring.WaitUntilEmpty(turn);
      if (turn >= kStages) StoreResult(turn - kStages, stage);
      if (turn >= chunks_) continue;
      Barrier& full = m_.ring.Full(turn);
      const int token = TokenOf(turn);
      StartLoad(stage.key, p_.key_map, PlaceOf(sequence_, p_.key_map, key_head),
                token, full);
      if (kIsBackward && !goes_back_) {
        full.Arrive();
      } else {
        StartLoad(stage.query, p_.query_map,
                  PlaceOf(sequence_, p_.query_map, key_head), token, full);
      }
      StartLoad(stage.prepared, p_.memory.prepared[EntryOf(turn)], full);
      WaitUntilStoresHaveRead();
      StartLoad(stage.rows, rows_map, PlaceOf(sequence_, rows_map, head_),
                token, full, Reuse::kLikely, first_group_);
    }
    WaitUntilStoresHaveRead();
  }

  TREADLE_DEVICE void StoreResult(int turn, const ChunkStage<kGroups>& stage) {
    if constexpr (kIsBackward) {
      const int row = ScannedRow(EntryOf(turn),
                                 goes_back_ ? offsetof(ScannedChunk, grad_terms)
                                            : offsetof(ScannedChunk, updates));
      TREADLE_UNROLLED (group, kGroups) {
        StartBoxStore(stage.rows.Address(0, group * kGroupRows),
                      p_.scanned_by_chunk, (first_group_ + group) * kGroupRows,
                      row);
      }
    } else {
      StartStore(stage.rows.Address(), p_.out_map,
                 PlaceOf(sequence_, p_.out_map, head_), TokenOf(turn),
                 first_group_);
    }
    CommitStores();
  }

  TREADLE_DEVICE void Compute() {
    if constexpr (kIsBackward) {
      if (goes_back_) {
        Scan(p_.grad_state_out, p_.grad_state, [&](auto& step, int turn) {
          step.Retreat(Keeper(turn, offsetof(ScannedChunk, grad_state)));
        });
      } else {
        Scan(p_.state, {}, [&](auto& step, int turn) {
          step.template Advance<false>(
              Keeper(turn, offsetof(ScannedChunk, state)));
        });
      }
      WaitUntilStoresHaveRead();
    } else {
      Scan(p_.state, p_.state_out, [](auto& step, int /*turn*/) {
        step.template Advance<true>([](const RoundedState&) {});
      });
    }
  }

  TREADLE_DEVICE int FirstColumn() const {
    return first_group_ * kGroupRows + warp_ * kWarpRows;
  }

  // Stores a state into the member of a ScannedChunk that has this offset.
  TREADLE_DEVICE auto Keeper(int turn, int offset) const {
    return [this, row = ScannedRow(EntryOf(turn), offset) +
                        FirstColumn()](const RoundedState& state) {
      auto& staging = m_.staging[warp_];
      StoreThrough(state, staging, [&](int panel) {
        StartBoxStore(staging.Address(0, panel * kPanelColumns),
                      p_.scanned_by_warp, panel * kPanelColumns, row);
      });
    };
  }

  // Calls visit(i, entry) for each of the thread's entries, if there is a
  // state.
  template <typename Visit>
  TREADLE_DEVICE void ForEntries(const Heads& x, Visit visit) const {
    if (!x) return;
    float* const first = static_cast<float*>(x.data) +
                         x.Offset(sequence_.index, head_, FirstColumnOfLane()) +
                         (FirstColumn() + FirstRowOfLane()) * x.step;
    TREADLE_UNROLLED (i, StateSums::kCount) {
      visit(i, first[StateSums::ColumnOf(i) * x.head_stride +
                     StateSums::RowOf(i) * 8 * x.step]);
    }
  }

  template <typename Take>
  TREADLE_DEVICE void Scan(const Heads& from, const Heads& to, Take take) {
    StateSums state = {};
    ForEntries(from, [&](int i, float entry) { state[i] = entry; });
#pragma unroll 1
    for (int turn = 0; turn < chunks_; ++turn) {
      ChunkStep<kGroups> step(m_.stages[m_.ring.Stage(turn)], state, warp_);
      m_.ring.WaitUntilFull(turn);
      take(step, turn);
      m_.ring.Empty(turn).Arrive();
    }
    ForEntries(to, [&](int i, float& entry) { entry = state[i]; });
  }

  const MappedChunks<Problem>& p_;
  Memory<kGroups>& m_;
  const int warp_;
  const bool goes_back_;
  const int task_, first_group_, head_;
  const SequenceSpan sequence_;
  const int chunks_, first_slot_;
};

template <typename Problem, int kGroups>
__global__ void __launch_bounds__((kGroups + 1) * kGroupThreads, 1)
    WarpgroupScanKernel(const __grid_constant__ MappedChunks<Problem> p,
                        Overlap overlap) {
  if (threadIdx.x == 0) {
    constexpr int kLoads = 4;
    BlockMemory<Memory<kGroups>>().ring.Init(kLoads, kGroups * kGroupThreads);
    FenceSharedStores();
    PrefetchMaps(p.query_map, p.key_map, p.value_map, p.out_map);
  }
  __syncthreads();
  WaitAndLaunchNext(overlap);
  ScanBlock<Problem, kGroups>(p).Run();
}

template <typename Problem>
treadle_status LaunchScan(const Context& context, const Chunked<Problem>& p) {
  const int64_t tasks =
      (Problem::kIsBackward ? 2 : 1) * p.sequences.count * p.heads;
  const bool halves = tasks * kGroupsOfHead <= InfoOf(p.device.index).sm_count;

  MappedChunks<Problem> params{p};
  TREADLE_RETURN_IF_ERROR(params.Map(halves ? kGroupRows : kHeadWidth));
  const auto launch = [&]<int kGroups>() {
    return Launch(WarpgroupScanKernel<Problem, kGroups>,
                  {tasks * kGroupsOfHead / kGroups,
                   (kGroups + 1) * kGroupThreads, sizeof(Memory<kGroups>)},
                  context, p.device, params);
  };
  return halves ? launch.template operator()<1>()
                : launch.template operator()<kGroupsOfHead>();
}

}  // namespace

treadle_status ScanByWarpgroups(const Context& context,
                                const Chunked<DeltaRuleProblem>& p) {
  return LaunchScan(context, p);
}

treadle_status ScanByWarpgroups(const Context& context,
                                const Chunked<DeltaRuleBackwardProblem>& p) {
  return LaunchScan(context, p);
}

}  // namespace treadle::cuda::hopper
