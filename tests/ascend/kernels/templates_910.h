// A vector core on the templates that the 910 really compiles. PTO's cost model
// lets a host compiler instantiate them, with their static and run-time checks.
#ifndef TREADLE_TESTS_ASCEND_KERNELS_TEMPLATES_910_H_
#define TREADLE_TESTS_ASCEND_KERNELS_TEMPLATES_910_H_

#include <cstdio>

#include "ascend/kernels/intrinsics_910.h"

namespace cce {
using std::printf;  // NOLINT: PTO's assertions call it.
}  // namespace cce

namespace pto {
using float16_t = _Float16;
using float32_t = float;
}  // namespace pto

// PTO must find the intrinsics above before its own, which only count cycles.
#include <pto/pto-inst.hpp>
// The cost model leaves these out.
#include <pto/npu/a2a3/TColExpandMul.hpp>
#include <pto/npu/a2a3/TExpandS.hpp>
#include <pto/npu/a2a3/TRowExpandMul.hpp>
#include <pto/npu/a2a3/TRowExpandSub.hpp>

namespace treadle::machine {

static_assert(!std::is_same_v<bfloat16_t, half>);

// The cost model records only the intrinsics that nobody has carried out.
inline void CheckAllWereCarriedOut() {
  auto& instructions = pto::mocker::GetMutableTrace().executed_pto;
  for (const auto& instruction : instructions) {
    for (const auto& call : instruction.cce_calls) {
      checker::Fail("no model of the intrinsic " + call.name);
    }
  }
  instructions.clear();
}

inline void Reset() {
  pto::mocker::ResetTrace();
  mask = {.counts = true, .bits = 1};
}

template <typename Tile>
void Assign(Tile& tile, int64_t offset) {
  CheckAllWereCarriedOut();
  pto::TASSIGN_IMPL(tile, reinterpret_cast<uintptr_t>(VectorBuffer()) + offset);
}

template <typename Tile, typename Global>
void Load(Tile& tile, Global& global) {
  pto::TLOAD(tile, global);
}

}  // namespace treadle::machine

#define set_mask_norm ::pto::set_mask_norm
#define set_vector_mask ::pto::set_vector_mask

#endif  // TREADLE_TESTS_ASCEND_KERNELS_TEMPLATES_910_H_
