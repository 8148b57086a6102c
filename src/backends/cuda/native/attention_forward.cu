// The provider of attention.
#include "backends/cuda/native/attention_forward.cuh"
#include "backends/cuda/native/attention_general.cuh"
#include "backends/cuda/native/attention_steps.h"

namespace treadle::cuda {
namespace {

// For keys and values that lie one stride apart.
class StridedLoader {
 public:
  using Problem = AttentionProblem;

  TREADLE_DEVICE StridedLoader(const Problem& /*p*/, unsigned sequence,
                               unsigned head, Span keys)
      : sequence_(sequence), head_(head), first_(keys.begin), end_(keys.end) {}

  TREADLE_DEVICE void Advance(int tokens) { first_ += tokens; }

  template <typename Tile>
  TREADLE_DEVICE void Start(Tile& tile, const Heads& heads, int width) const {
    tile.Copy(HeadAt(heads, sequence_, first_, head_), heads.token_stride,
              end_ - first_, width);
  }

  template <DataType, typename Tile>
  static TREADLE_DEVICE void Finish(Tile& /*tile*/, const Heads& /*heads*/) {
    WaitForCopies();
  }

  static TREADLE_DEVICE bool saw_bad_page() { return false; }

 private:
  unsigned sequence_, head_;
  int first_, end_;
};

struct AttentionForward : NativeProvider {
  static const char* WhySlow(const AttentionProblem& p) {
    return ReasonAgainstTiles(
        p, Profile(p.key_width).AddHeads({&p.query, &p.key, &p.value, &p.out}));
  }

  static Answer Accepts(const Context& /*context*/, const AttentionProblem& p) {
    const char* reason = WhySlow(p);
    return reason != nullptr ? Slow(reason) : Tuned();
  }

  static treadle_status Run(const Context& context, AttentionProblem p) {
    p.scoring.is_batch_invariant = IsBatchInvariant(context);
    TREADLE_RETURN_IF_ERROR(FillOutsideSequences(context, p));
    return WhySlow(p) != nullptr
               ? LaunchGeneralForward(context, p)
               : LaunchTiledForward<StridedLoader>(context, p);
  }
};
const Registration<AttentionForward, AttentionOps> kAttention;

}  // namespace
}  // namespace treadle::cuda
