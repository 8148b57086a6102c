// The two forward kernels of attention, and how a call's rows are shared among
// threads. A row's bits depend on its own sequence, never on the sharing.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_ATTEND_H_
#define TREADLE_BACKENDS_CPU_NATIVE_ATTEND_H_

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "backends/cpu/native/attend_group.h"
#include "backends/cpu/native/tasks.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// For up to kMostFewRows rows, whose time goes into reading the keys.
inline constexpr int64_t kMostFewRows = 8;
void AttendFewRows(const HeadGroup& group, Span rows, float* scratch);
int64_t FewRowsFloats(int64_t key_width, int64_t value_width, bool paged);

// For any number of rows, whose time goes into the products.
void AttendManyRows(const HeadGroup& group, Span rows, float* scratch);
int64_t ManyRowsFloats(int64_t rows, int64_t keys, int64_t key_width,
                       int64_t value_width);
// How many of them to take at once.
int64_t MostManyRows(int64_t key_width, int64_t value_width);

// What is known of a call without reading its offsets and lengths.
struct AttentionExtents {
  int64_t sequences, kv_heads;
  int64_t all_rows;
  int64_t most_rows, most_keys;  // Of one group.
  int64_t key_width, value_width;
  bool paged = false;

  int64_t Tasks(const Context& context) const {
    // Eight multiply-adds are a unit of work.
    const double work = static_cast<double>(all_rows) *
                        static_cast<double>(most_keys) *
                        static_cast<double>(key_width + value_width) / 8;
    return TaskCount(context, all_rows,
                     static_cast<int64_t>(std::min(work, 0x1p60)));
  }
};

// Calls body(sequence, piece, scratch) for the pieces_of(sequence) pieces of
// each sequence. They differ in size, so a task takes the next when it is free.
template <typename PiecesOf, typename Body>
void SharePieces(const Context& context, int64_t tasks, int64_t floats,
                 int64_t sequences, const PiecesOf& pieces_of,
                 const Body& body) {
  std::atomic<int64_t> next = 0;
  ParallelFor(context, tasks, tasks, [&](int64_t task, Range /*share*/) {
    const Scratch scratch(context, task, floats);
    int64_t own = next++;
    for (int64_t sequence = 0, first = 0; sequence < sequences; ++sequence) {
      const int64_t end = first + pieces_of(sequence);
      for (; own < end; own = next++)
        body(sequence, own - first, scratch.data());
      first = end;
    }
  });
}

class AttentionPlan {
 public:
  AttentionPlan(const Context& context, const AttentionExtents& extents)
      : context_(context),
        extents_(extents),
        is_batch_invariant_(IsBatchInvariant(context)),
        tasks_(extents.Tasks(context)) {
    const AttentionExtents& e = extents;
    few_ = std::clamp<int64_t>(e.all_rows / tasks_, 1, kMostFewRows);
    many_ = MostManyRows(e.key_width, e.value_width);
    // Several pieces for each task even out their sizes.
    if (tasks_ > 1)
      many_ = std::min(many_, RoundUp(CeilDiv(e.all_rows, 4 * tasks_), kPack));
    floats_ = FewRowsFloats(e.key_width, e.value_width, e.paged);
    if (AreFew(e.most_rows)) return;
    floats_ = std::max(floats_,
                       ManyRowsFloats(std::min(many_, e.most_rows), e.most_keys,
                                      e.key_width, e.value_width));
  }

  size_t WorkspaceSize() const {
    return Scratch::WorkspaceSize(tasks_, floats_);
  }

  // group_of(sequence, key head) gives a HeadGroup.
  template <typename GroupOf>
  void Run(const GroupOf& group_of) const {
    SharePieces(
        context_, tasks_, floats_, extents_.sequences,
        [&](int64_t sequence) {
          return extents_.kv_heads * Pieces(group_of(sequence, 0).rows());
        },
        [&](int64_t sequence, int64_t piece, float* scratch) {
          const int64_t rows = group_of(sequence, 0).rows();
          const int64_t pieces = Pieces(rows);
          const int64_t grain = AreFew(rows) ? 1 : kPack;
          // The last rows see the most keys, so they go first.
          const Range share =
              Share(CeilDiv(rows, grain), pieces, pieces - 1 - piece % pieces);
          (AreFew(rows) ? AttendFewRows : AttendManyRows)(
              group_of(sequence, piece / pieces),
              {share.begin * grain, std::min(share.end * grain, rows)},
              scratch);
        });
  }

 private:
  // AttendManyRows takes as long for one row as for a pack of them.
  bool AreFew(int64_t rows) const {
    return rows <= kPack / 2 && !is_batch_invariant_;
  }

  int64_t Pieces(int64_t rows) const {
    return CeilDiv(rows, AreFew(rows) ? few_ : many_);
  }

  const Context& context_;
  AttentionExtents extents_;
  bool is_batch_invariant_;
  int64_t tasks_;
  int64_t few_, many_;  // The most rows of a piece.
  int64_t floats_;
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_ATTEND_H_
