// route and its gradient. `native` shares the tokens among the threads.
#include <cstdint>

#include "backends/common/routing.h"
#include "backends/cpu/reference/reference.h"
#include "backends/cpu/threads.h"

namespace treadle::cpu {
namespace {

struct OneThread {
  static constexpr int kSize = 1;

  static int rank() { return 0; }
  static void Sync() {}
  static float Sum(float own) { return own; }
  static float Max(float own) { return own; }
  static Ranked Best(Ranked own) { return own; }
  static float Load(const Vector& row, int i) { return Get(row, i); }
  static void Store(const Vector& row, int i, float x) { Set(row, i, x); }
  static int64_t LoadId(const Vector& row, int j) { return GetIndex(row, j); }
  static void StoreId(const Vector& row, int j, int id) {
    SetIndex(From(row, j), id);
  }
};

template <typename Identity>
struct Routing : Identity {
  static constexpr bool kIsPlain = Identity::kKind == TREADLE_KIND_REFERENCE;

  static const char* Unavailable() { return IsaError(); }

  static int64_t Tasks(const Context& context, const RouteProblem& p) {
    return kIsPlain ? 1
                    : TaskCount(context, p.tokens, 32 * p.tokens * p.experts);
  }
  // Each task has whole cache lines.
  static int64_t Floats(const RouteProblem& p) {
    return RoundUp(RoutingFloats(p), 32);
  }

  static Answer Accepts(const Context& context, const RouteProblem& p) {
    Answer answer = kIsPlain ? reference::Plain() : Tuned();
    answer.workspace_size = Tasks(context, p) * Floats(p) * sizeof(float);
    return answer;
  }

  static treadle_status Run(const Context& context, const RouteProblem& p) {
    ParallelFor(
        context, p.tokens, Tasks(context, p), [&](int64_t task, Range tokens) {
          float* const scratch =
              static_cast<float*>(context.workspace) + task * Floats(p);
          for (int64_t token = tokens.begin; token < tokens.end; ++token) {
            TokenRouter<OneThread> router(p, token, scratch);
            p.grad_logits ? router.Differentiate() : router.Route();
          }
        });
    return TREADLE_OK;
  }
};

using RouteOps = OpList<RouteArgs, RouteBackwardArgs>;
const Registration<Routing<NativeProvider>, RouteOps> kNativeRouting;
const Registration<Routing<ReferenceProvider>, RouteOps> kReferenceRouting;

}  // namespace
}  // namespace treadle::cpu
