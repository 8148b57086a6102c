// How the backward's single pass computes grad_query.
//
// Each step gives a term of its queries' gradient. Those are added up in global
// memory in the order of the tiles of keys, so their bits never vary: an item
// counts its finished steps, and the next item stays behind that count. The
// item with a sum's last term reads the sum, and stores it rounded.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_TERMS_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_TERMS_CUH_

#include "backends/cuda/hopper/attention_backward_work.cuh"
#include "backends/cuda/hopper/copy.cuh"

namespace treadle::cuda::hopper {

// One warpgroup's half of a step's term: 64 queries by one panel.
template <typename Shape>
struct TermCursor {
  static constexpr bool kByQueries = Shape::kColumns == 2 * kGroupRows;

  TREADLE_DEVICE TermCursor(int last_tile_column, int group)
      : at(last_tile_column), group(group) {}

  TREADLE_DEVICE int panel() const { return kByQueries ? 0 : group; }
  TREADLE_DEVICE int first_query() const {
    return at.first_column + (kByQueries ? group * kGroupRows : 0);
  }

  TREADLE_DEVICE float* SumsOf(const BackwardParams& p,
                               const BackwardWork& work) const {
    return p.pass.query_sums.At(p.problem.packed() ? 0 : work.sequence,
                                work.first_column_head + at.head, panel(),
                                first_query());
  }

  StepCursor<Shape> at;
  int group;
};

// One thread serves one warpgroup. It hands the group a panel for each step:
// empty for a term that it then adds to the sums, or with the sums if the group
// has their last term.
template <typename Shape>
TREADLE_DEVICE void MoveTerms(const BackwardParams& p, BackwardMemory<Shape>& m,
                              int group) {
  auto& ring = m.terms.rings[group];
  uint32_t use = 0;
  m.works.ForEach([&](const BackwardWork& work) {
    int* const counter = CountersOf(p.pass, work.number) + group;
    Progress earlier_keys;
    const auto wait_for_earlier_keys = [&](int step) {
      earlier_keys.WaitFor(counter - kBackwardCounters, step + work.lead + 1);
    };
    // Each turn hands over the next step's panel, and takes back this step's.
    TermCursor<Shape> next(work.last_tile_column, group);
    float* sums = nullptr;
    int rows = 0;
    for (int step = -1; step < work.steps; ++step) {
      float* const next_sums = next.SumsOf(p, work);
      const int next_rows = work.column_end - next.first_query();
      next.at.Advance(p.pass);
      if (step + 1 < work.steps) {
        const uint32_t handed = use + step + 1;
        const bool has_sums =
            step + 1 >= work.first_finishing_step && step + 1 + work.lead >= 0;
        if (has_sums) wait_for_earlier_keys(step + 1);
        m.panels[group][ring.Stage(handed)].StartLoad(
            next_sums, has_sums ? next_rows : 0, ring.Full(handed));
      }
      const bool adds = step >= 0 && step < work.first_finishing_step;
      if (adds) wait_for_earlier_keys(step);
      if (step >= 0) ring.WaitUntilEmpty(use + step + TermMemory::kStages);
      if (adds) {
        m.panels[group][ring.Stage(use + step)].Send(
            sums, rows, /*is_first=*/step + work.lead < 0);
        FenceGlobalCopies();
        if (step + 1 < work.first_finishing_step) {
          m.terms.outbox.Leave(group, counter - p.pass.schedule.counters,
                               step + 1);
        } else {
          Publish(counter, step + 1);
        }
      }
      sums = next_sums;
      rows = next_rows;
    }
    use += work.steps;
  });
}

// A warpgroup's terms in one item. Each is a step late, since it needs both
// groups' grad_scores.
template <typename Shape, DataType kDtype>
class QueryTerms {
 public:
  using Term = Sums<kPanelColumns>;

  TREADLE_DEVICE QueryTerms(const BackwardParams& p, BackwardMemory<Shape>& m,
                            const BackwardWork& work, int group, int warp)
      : p_(p),
        m_(m),
        work_(work),
        warp_(warp),
        first_finishing_step_(Uniform(work.first_finishing_step)),
        cursor_(Uniform(work.last_tile_column), group) {}

  // term = grad_scores^T . key. `use` counts steps over all items.
  TREADLE_DEVICE void Start(Term& term, uint32_t use) {
    m_.terms.grad_scores_stored.Wait(use);
    StartProduct<kDtype, kBackwardRows>(
        term,
        ColumnsOf(m_.grad_scores[use % 2],
                  cursor_.kByQueries ? cursor_.group : 0),
        ColumnsOf(m_.row_scores[0], cursor_.panel()));
  }

  // An item's first term is of stale values, and is dropped here. A branch
  // around its product would make ptxas serialise all products.
  TREADLE_DEVICE void Deliver(Term& term, uint32_t use) {
    if (step_++ < 0) return FenceSharedStores();
    auto& ring = m_.terms.rings[cursor_.group];
    SumsPanel& panel = m_.panels[cursor_.group][ring.Stage(use)];
    const int query = cursor_.first_query();
    const bool finishes = step_ > first_finishing_step_;
    ring.WaitUntilFull(use);
    if (!finishes) {
      panel.Store(term, warp_, query);
    } else if (Uniform(step_ + work_.lead) > 0) {
      panel.AddTo(term, warp_, query);
      DiscardSums(cursor_.SumsOf(p_, work_), query, work_.column_end, warp_);
    }
    FenceSharedStores();
    ring.Empty(use).Arrive();
    if (finishes) {
      StoreRowsDirectly<kDtype>(
          term, p_.problem.scoring.scale, p_.problem.grad_query, work_.sequence,
          work_.first_column_head + cursor_.at.head, query + warp_ * kWarpRows,
          work_.column_end, cursor_.panel() * kPanelColumns);
    }
    cursor_.at.Advance(p_.pass);
  }

 private:
  const BackwardParams& p_;
  BackwardMemory<Shape>& m_;
  const BackwardWork& work_;
  const int warp_;  // Within the group.
  const int first_finishing_step_;
  TermCursor<Shape> cursor_;
  int step_ = -1;  // Whose term is next.
};

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_TERMS_CUH_
