// The forward of route.
#include <cmath>
#include <cstdint>

#include "backends/cpu/native/tasks.h"
#include "backends/cpu/routing.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

[[gnu::flatten, gnu::noinline]] int FirstOfLargest(float* keys, int count) {
  constexpr Format kF32 = Format::kFloat32;
  const Rows<kF32> row(Vector{keys});
  Pack tops = -INFINITY;
  ForPacks(count, [&](auto at) {
    const Pack key = Padded<kF32>(at, row.Load(at), NAN);
    tops = Max(IfNan(key, -INFINITY, key), tops);
  });
  // Places are negated, so that the maximum is the first.
  const float top = MaxOf(tops);
  Pack firsts = -INFINITY;
  ForPacks(count, [&](auto at) {
    const Pack key = Padded<kF32>(at, row.Load(at), NAN);
    const Pack place = -Columns<kF32>() - static_cast<float>(at.index);
    firsts =
        Max(IfNan(key, -INFINITY, IfLess(key, top, -INFINITY, place)), firsts);
  });
  return -static_cast<int>(MaxOf(firsts));
}

struct VectorTeam : OneThread {
  static void Read(const Vector& row, int count, float* to) {
    CopyRow(row, {to}, count);
  }
  static void Write(float* from, int count, const Vector& row) {
    CopyRow({from}, row, count);
  }
  static int BestOf(float* keys, int count) {
    return FirstOfLargest(keys, count);
  }
};

struct Routing : Provider {
  static int64_t Tasks(const Context& context, const RouteProblem& p) {
    return TaskCount(context, p.tokens, 16 * p.tokens * p.experts);
  }
  static Answer Accepts(const Context& context, const RouteProblem& p) {
    return Tuned(Scratch::WorkspaceSize(Tasks(context, p), RoutingFloats(p)));
  }
  static treadle_status Run(const Context& context, const RouteProblem& p) {
    ParallelFor(context, p.tokens, Tasks(context, p),
                [&](int64_t task, Range tokens) {
                  const Scratch scratch(context, task, RoutingFloats(p));
                  RouteTokens<VectorTeam>(p, tokens, scratch.data());
                });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Routing, OpList<RouteArgs>> kRouting;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
