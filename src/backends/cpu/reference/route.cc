#include "backends/cpu/reference/reference.h"
#include "backends/cpu/routing.h"

namespace treadle::cpu::reference {
namespace {

struct PlainTeam : OneThread {
  static void Read(const Vector& row, int count, float* to) {
    CopyRow(row, {to}, count);
  }
  static void Write(float* from, int count, const Vector& row) {
    CopyRow({from}, row, count);
  }
  static int BestOf(const float* keys, int count) {
    Ranked best;
    for (int i = 0; i < count; ++i) best.Offer({keys[i], i});
    return best.id;
  }
};

struct Routing : Provider {
  static Answer Accepts(const Context& /*context*/, const RouteProblem& p) {
    return Plain(CeilDiv(RoutingFloats(p), 2));
  }
  static treadle_status Run(const Context& context, const RouteProblem& p) {
    RouteTokens<PlainTeam>(p, {0, p.tokens},
                           static_cast<float*>(context.workspace));
    return TREADLE_OK;
  }
};
const Registration<Routing, RouteOps> kRouting;

}  // namespace
}  // namespace treadle::cpu::reference
