// The gated activations that aclnn serves by steps, at sizes beyond the shared
// case list's.
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ascend/arena.h"
#include "ascend/unbacked.h"

namespace treadle {
namespace {

using GatedSteps = StandInTest;

// GPT-OSS's experts, for 16384 tokens.
TEST_F(GatedSteps, TakeLessWorkspaceThanTheirInput) {
  constexpr int64_t kSlots = 65536, kInner = 2880;
  const Tensor x = Unbacked(kBF16, {1, kSlots, 2 * kInner});
  const Tensor grad_x = Unbacked(kBF16, {1, kSlots, 2 * kInner});
  const Tensor grad_out = Unbacked(kBF16, {1, kSlots, kInner});
  for (const size_t size : {
           WorkspaceOf(SiluAndMulBackwardArgs{.grad_out = &grad_out,
                                              .x = &x,
                                              .grad_x = &grad_x,
                                              .limit = 7,
                                              .alpha_minus_one = 0.702,
                                              .up_offset = 1}),
           WorkspaceOf(GeluAndMulBackwardArgs{
               .grad_out = &grad_out, .x = &x, .grad_x = &grad_x}),
       }) {
    EXPECT_LT(size, ElementCount(x) * 2);
  }
}

// At a gate of 16, GELU is the gate and its slope is 1.
TEST_F(GatedSteps, GoThroughAllPartsInPlace) {
  constexpr int64_t kWidth = (1 << 22) + 4;
  Arena arena;
  const Tensor x = arena.Filled(kF32, {1, 2, kWidth}, {1, 2, 3});
  const Tensor gate = arena.Filled(kF32, {1, 2, kWidth}, {16});
  const Tensor grad = arena.Filled(kF32, {1, 2, kWidth}, {3, 5, 7});
  arena.Run(GegluBackwardArgs{.grad_out = &grad,
                              .x = &x,
                              .gate = &gate,
                              .grad_x = &x,
                              .grad_gate = &gate,
                              .out = &grad});
  const auto count_others = [&](const Tensor& tensor,
                                const std::vector<double>& cycle) {
    const std::vector<double> values = arena.Read(tensor);
    int64_t others = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      if (values[i] != cycle[i % 3]) ++others;
    }
    return others;
  };
  EXPECT_EQ(count_others(grad, {16, 32, 48}), 0);
  EXPECT_EQ(count_others(x, {48, 80, 112}), 0);
  EXPECT_EQ(count_others(gate, {3, 10, 21}), 0);
}

}  // namespace
}  // namespace treadle
