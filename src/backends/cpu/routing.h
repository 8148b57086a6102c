// What the CPU's providers of route and its gradient share.
#ifndef TREADLE_BACKENDS_CPU_ROUTING_H_
#define TREADLE_BACKENDS_CPU_ROUTING_H_

#include <cstdint>

#include "backends/common/routing.h"
#include "backends/cpu/scalar.h"
#include "backends/cpu/threads.h"

namespace treadle::cpu {

// A team but for its functions over whole rows.
struct OneThread {
  static constexpr int kSize = 1;

  static int rank() { return 0; }
  static void Sync() {}
  static float Sum(float own) { return own; }
  static float Max(float own) { return own; }
  static int64_t LoadId(const Vector& row, int j) { return GetIndex(row, j); }
  static void StoreId(const Vector& row, int j, int id) {
    SetIndex(From(row, j), id);
  }
};

template <typename Team>
void RouteTokens(const RouteProblem& p, Range tokens, float* scratch) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token)
    TokenRouter<Team>(p, token, scratch).Run();
}

}  // namespace treadle::cpu

#endif  // TREADLE_BACKENDS_CPU_ROUTING_H_
