// What the shared case list cannot see of routing, experts and quantised
// weights: which of CANN's operators serve a call, and why one is refused.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ascend/arena.h"
#include "ascend/unbacked.h"
#include "backends/ascend/chip.h"

namespace treadle {
namespace {

using selftest::kI32;
using selftest::kI8;

int LaunchesOf(const std::string& launches, const std::string& name) {
  int count = 0;
  for (size_t at = 0; (at = launches.find(name + ' ', at)) != std::string::npos;
       ++at) {
    ++count;
  }
  return count;
}

struct ExpertsCall {
  struct Sizes {
    int64_t top_k = 2, experts = 3, width = 32, inner = 32;
  };

  ExpertsCall(Arena& arena, const Sizes& n, const std::vector<double>& chosen)
      : x(arena.Filled(kBF16, {2, n.width}, {1})),
        weights(arena.Filled(kF32, {2, n.top_k}, {0.5})),
        ids(arena.Filled(kI64, {2, n.top_k}, chosen)),
        gate_up(arena.Filled(kBF16, {n.experts, 2 * n.inner, n.width}, {1})),
        down(arena.Filled(kBF16, {n.experts, n.width, n.inner}, {0x1p-10})),
        out(arena.EmptyLike(x)),
        projected(arena.Empty(kBF16, {2 * n.top_k, 2 * n.inner})),
        grad_x(arena.EmptyLike(x)),
        grad_gate_up(arena.EmptyLike(gate_up)),
        grad_down(arena.EmptyLike(down)) {}

  ExpertsArgs forward() const {
    return {.x = &x,
            .weights = &weights,
            .ids = &ids,
            .gate_up = &gate_up,
            .down = &down,
            .out = &out,
            .projected = &projected};
  }
  ExpertsBackwardArgs backward() const {
    return {.grad_out = &out,
            .x = &x,
            .weights = &weights,
            .ids = &ids,
            .gate_up = &gate_up,
            .down = &down,
            .projected = &projected,
            .grad_x = &grad_x,
            .grad_gate_up = &grad_gate_up,
            .grad_down = &grad_down};
  }

  Tensor x, weights, ids, gate_up, down, out, projected;
  Tensor grad_x, grad_gate_up, grad_down;
};

using AscendExperts = StandInTest;

TEST_F(AscendExperts, AStepIsSixGroupedProductsAndNeverWaits) {
  Arena arena;
  const ExpertsCall call(arena, {}, {2, 0, 2, -1});
  arena.Run(call.forward());
  arena.Run(call.backward());
  const std::string launches = StandInTakeLaunches();
  EXPECT_EQ(LaunchesOf(launches, "aclnnGroupedMatmulV4"), 6) << launches;
  EXPECT_EQ(StandInPendingTasks(), std::ranges::count(launches, ' '));
  // Gate and up are 32, so each expert gives 32.
  const std::vector<double> out = arena.Read(call.out);
  EXPECT_EQ(out.front(), 32);
  EXPECT_EQ(out.back(), 16);
}

TEST_F(AscendExperts, ASlotWithNoExpertAddsNothingEvenWithAWeightOfNan) {
  Arena arena;
  ExpertsCall call(arena, {}, {1, 3, -1, 99});
  const double nan = std::numeric_limits<double>::quiet_NaN();
  call.weights = arena.Filled(kF32, {2, 2}, {1, nan, nan, nan});
  arena.Run(call.forward());
  const std::vector<double> out = arena.Read(call.out);
  EXPECT_EQ(out.front(), 32);
  EXPECT_EQ(out.back(), 0);
}

TEST_F(AscendExperts, TheBackwardRefusesJustWhatTheForwardDoes) {
  using Sizes = ExpertsCall::Sizes;
  const std::pair<Sizes, const char*> cases[] = {
      {{1, 1024, 1, 1}, nullptr},  {{1, 1025, 1, 1}, "at most 1024 experts"},
      {{1, 1, 65535, 1}, nullptr}, {{1, 1, 65536, 1}, "widths from 1 to 65535"},
      {{1, 1, 1, 32767}, nullptr}, {{1, 1, 1, 32768}, "widths from 1 to 65535"},
      {{512, 1, 1, 1}, nullptr},   {{513, 1, 1, 1}, "at most 512 choices"}};
  for (const auto& [sizes, reason] : cases) {
    Arena arena;
    const ExpertsCall call(arena, sizes, {0});
    size_t size = 0;
    for (const Status& status : {WorkspaceSize({}, call.forward(), &size),
                                 WorkspaceSize({}, call.backward(), &size)}) {
      EXPECT_EQ(status.code(),
                reason != nullptr ? TREADLE_UNSUPPORTED : TREADLE_OK);
      EXPECT_NE(status.message().find(reason != nullptr ? reason : ""),
                std::string::npos)
          << status.message();
    }
  }
}

// Qwen3-30B-A3B's sizes.
TEST_F(AscendExperts, TheWorkspaceIsAFewCopiesOfTheSortedRows) {
  constexpr int64_t kTokens = 16384, kTopK = 8, kExperts = 128;
  constexpr int64_t kWidth = 2048, kInner = 768, kSlots = kTokens * kTopK;
  Arena arena;
  ExpertsCall call(arena, {}, {0});
  for (Tensor* rows : {&call.x, &call.out, &call.grad_x}) {
    *rows = Unbacked(kBF16, {kTokens, kWidth});
  }
  for (Tensor* stack : {&call.gate_up, &call.grad_gate_up}) {
    *stack = Unbacked(kBF16, {kExperts, 2 * kInner, kWidth});
  }
  for (Tensor* stack : {&call.down, &call.grad_down}) {
    *stack = Unbacked(kBF16, {kExperts, kWidth, kInner});
  }
  call.weights = Unbacked(kF32, {kTokens, kTopK});
  call.ids = Unbacked(kI32, {kTokens, kTopK});
  call.projected = Unbacked(kBF16, {kSlots, 2 * kInner});
  const Tensor grad_weights = Unbacked(kF32, {kTokens, kTopK});
  ExpertsBackwardArgs backward = call.backward();
  backward.grad_weights = &grad_weights;
  const auto values_per_slot = [](size_t bytes) { return bytes / 2 / kSlots; };
  EXPECT_LT(values_per_slot(WorkspaceOf(call.forward())),
            2 * kWidth + 4 * kInner);
  EXPECT_LT(values_per_slot(WorkspaceOf(backward)), 2 * kWidth + 20 * kInner);
}

TEST_F(AscendExperts, ReportAFailureOfAnyStepAndLeakNothing) {
  Arena arena;
  const ExpertsCall call(arena, {}, {0, 1});
  const Context context{.workspace = arena.Allocate(1 << 16),
                        .workspace_size = 1 << 16};
  int refusals = 0, errors = 0;
  for (int step = 1;; ++step) {
    const size_t pending = StandInPendingTasks();
    StandInFailCall(step);
    const Status status = Experts(context, call.forward());
    if (StandInFailCall(0) > 0) break;
    if (status.ok()) {
      // Another provider has taken over the activation.
      EXPECT_EQ(aclrtSynchronizeStream(nullptr), 0);
      EXPECT_EQ(arena.Read(call.out).front(), 32);
    } else if (status.code() == TREADLE_UNSUPPORTED) {
      ++refusals;
      EXPECT_EQ(StandInPendingTasks(), pending) << "step " << step;
    } else {
      ++errors;
      EXPECT_EQ(status.code(), TREADLE_DEVICE_ERROR) << status.message();
    }
  }
  EXPECT_GT(refusals, 0);
  EXPECT_GT(errors, refusals);
}

// Their softmax is 0 in f32, so a choice by scores could not tell them apart.
TEST_F(AscendExperts, RouteRanksByLogitsAndTakesTheLowerIdAmongEquals) {
  Arena arena;
  const Tensor logits =
      arena.Filled(kF32, {1, 6}, {-300, -0.0, 500, 0.0, -200, -200});
  const Tensor weights = arena.Empty(kF32, {1, 5});
  const Tensor ids = arena.Empty(kI32, {1, 5});
  arena.Run(RouteArgs{
      .logits = &logits, .weights = &weights, .ids = &ids, .top_k = 5});
  EXPECT_EQ(arena.Read(ids), (std::vector<double>{2, 1, 3, 4, 5}));
}

// Each row of x picks the weight's second column.
struct QuantizedCall {
  QuantizedCall(Arena& arena, DataType dtype, const Tensor& codes,
                int64_t group_size, int64_t rows = 1)
      : weight(codes), group(group_size) {
    const int64_t n = codes.shape[0];
    const int64_t k = codes.shape[1] * (TypeOf(codes) == kI32 ? 8 : 1);
    const int64_t groups = group == 0 ? 1 : (k + group - 1) / group;
    std::vector<double> picker(k);
    picker[1] = 1;
    x = arena.Filled(dtype, {rows, k}, picker);
    scale = arena.Filled(dtype, {n, groups}, {0.5});
    zero_point = arena.Filled(kI8, {n, groups}, {2});
    out = arena.Empty(dtype, {rows, n});
  }

  LinearQuantizedArgs args() const {
    return {.x = &x,
            .weight = &weight,
            .scale = &scale,
            .zero_point = &zero_point,
            .out = &out,
            .group = group};
  }

  Tensor x, weight, scale, zero_point, out;
  int64_t group;
};

using AscendCodes = StandInTest;

TEST_F(AscendCodes, Int8IsOneLaunch) {
  Arena arena;
  const QuantizedCall call(arena, kF16, arena.Filled(kI8, {32, 96}, {1, -7}),
                           32);
  LinearQuantizedArgs args = call.args();
  args.zero_point = nullptr;
  arena.Run(args);
  EXPECT_STREQ(StandInTakeLaunches(), "aclnnWeightQuantBatchMatmulV2 ");
  EXPECT_EQ(arena.Read(call.out), std::vector<double>(32, -3.5));
}

TEST_F(AscendCodes, Int4LosesItsOffsetAndTheZeroPointIsSubtracted) {
  constexpr int64_t kRows = 65;
  for (const int64_t group : {0, 32}) {
    Arena arena;
    // The second nibble is 3, so its code is -5.
    const QuantizedCall call(
        arena, kBF16, arena.Filled(kI32, {64, 8}, {0x7654ba3f}), group, kRows);
    arena.Run(call.args());
    EXPECT_EQ(
        LaunchesOf(StandInTakeLaunches(), "aclnnWeightQuantBatchMatmulV2"), 1);
    EXPECT_EQ(arena.Read(call.out), std::vector<double>(kRows * 64, -3.5));
  }
}

// The outlier meets a weight of 0.
TEST_F(AscendCodes, Int4KeepsTheSmallValuesOfARowWithAnOutlier) {
  for (const int64_t rows : {1, 32, 65}) {
    Arena arena;
    QuantizedCall call(arena, kBF16, arena.Filled(kI32, {64, 8}, {0x7654ba3a}),
                       0, rows);
    std::vector<double> row(64);
    row[0] = 4096;
    row[1] = 1;
    call.x = arena.Filled(kBF16, {rows, 64}, row);
    arena.Run(call.args());
    EXPECT_EQ(arena.Read(call.out).back(), -3.5) << rows << " rows";
  }
}

TEST_F(AscendCodes, WhatCannCannotTakeIsDequantisedAndSaidToBeSlow) {
  Arena arena;
  const auto expect_slow = [&](const QuantizedCall& call, const char* reason) {
    std::vector<ProviderVerdict> verdicts;
    ASSERT_TRUE(Explain({}, call.args(), &verdicts).ok());
    EXPECT_NE(verdicts.at(0).reason.find(reason), std::string::npos)
        << verdicts[0].reason;
    arena.Run(call.args());
    EXPECT_EQ(LaunchesOf(StandInTakeLaunches(), "aclnnMatmul"), 1);
    EXPECT_EQ(arena.Read(call.out).back(), -3.5);
  };
  const Tensor codes = arena.Filled(kI8, {2, 64}, {-5});
  expect_slow({arena, kF32, codes, 0}, "one 16-bit dtype");
  expect_slow({arena, kF16, codes, 16}, "groups that 32 divides");
  expect_slow({arena, kF16, arena.Filled(kI8, {65536, 2}, {-5}), 0},
              "widths from 1 to 65535");
  if (std::string_view(ascend::kTarget) == "Ascend950") {
    expect_slow({arena, kF16, arena.Filled(kI32, {32, 8}, {0x30}), 0},
                "widths that 64 divides");
    expect_slow({arena, kF16, codes, 32}, "widths that 32 divides");
  } else {
    expect_slow({arena, kF16, arena.Filled(kI32, {32, 8}, {0x30}), 0, 64},
                "would quantise up to 64 rows");
  }
}

TEST_F(AscendCodes, Float8IsRefused) {
  Arena arena;
  const QuantizedCall call(arena, kBF16, arena.Empty(selftest::kFp8, {2, 32}),
                           0);
  LinearQuantizedArgs args = call.args();
  args.zero_point = nullptr;
  const Status status = arena.Try(args);
  EXPECT_EQ(status.code(), TREADLE_UNSUPPORTED);
  EXPECT_NE(status.message().find("only int8 and int4"), std::string::npos)
      << status.message();
}

TEST_F(AscendCodes, DequantisingTakesAWorkspaceThatDoesNotGrowWithTheRows) {
  const auto workspace_for = [](int64_t rows) {
    const Tensor weight = Unbacked(kI32, {rows, 512});
    const Tensor scale = Unbacked(kBF16, {rows, 1});
    const Tensor out = Unbacked(kBF16, {rows, 4096});
    return WorkspaceOf(
        DequantizeArgs{.weight = &weight, .scale = &scale, .out = &out});
  };
  EXPECT_EQ(workspace_for(4096), workspace_for(65536));
}

}  // namespace
}  // namespace treadle
