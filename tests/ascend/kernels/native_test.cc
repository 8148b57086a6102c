// What the shared case list cannot see of the native kernels.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "ascend/arena.h"

namespace treadle::native_test {
namespace {

constexpr Context kNative{.provider = "native"};

using Native = StandInTest;

TEST_F(Native, ARowsBitsDoNotDependOnTheBatch) {
  for (const int64_t width : {100, 1000, 2048, 2500}) {
    Arena arena;
    const Tensor x = arena.Random(kF32, {41, width}, 3);
    const Tensor all = arena.EmptyLike(x), alone = arena.EmptyLike(x);
    arena.Run(RmsNormArgs{.x = &x, .out = &all}, kNative);
    for (int64_t row = 0; row < 41; ++row) {
      const Tensor in = x.Slice(0, row, 1), out = alone.Slice(0, row, 1);
      arena.Run(RmsNormArgs{.x = &in, .out = &out}, kNative);
    }
    EXPECT_EQ(arena.Read(all), arena.Read(alone)) << width;
  }
}

TEST_F(Native, ASoftmaxsBitsDoNotDependOnTheTileHeight) {
  for (const int64_t width : {70, 1000, 2052}) {
    Arena arena;
    const Tensor x = arena.Random(kF32, {6, 9, width}, 3);
    const Tensor all = arena.EmptyLike(x), alone = arena.EmptyLike(x);
    arena.Run(CausalSoftmaxArgs{.x = &x, .out = &all}, kNative);
    for (int64_t head = 0; head < 6; ++head) {
      const Tensor in = x.Slice(0, head, 1), out = alone.Slice(0, head, 1);
      arena.Run(CausalSoftmaxArgs{.x = &in, .out = &out}, kNative);
    }
    EXPECT_EQ(arena.Read(all), arena.Read(alone)) << width;
  }
}

TEST_F(Native, SoftmaxSurvivesAWholeChunkOfMinusInfinity) {
  Arena arena;
  std::vector<double> scores(2050, -INFINITY), expected(2050, 0);
  scores[2048] = scores[2049] = -1000;
  expected[2048] = expected[2049] = 0.5;
  const Tensor x = arena.Filled(kF32, {1, 2050}, scores);
  arena.Run(CausalSoftmaxArgs{.x = &x, .out = &x}, kNative);
  EXPECT_EQ(arena.Read(x), expected);
}

TEST_F(Native, AnOverflowBecomesInfinityAndDoesNotSaturate) {
  Arena arena;
  const Tensor x = arena.Filled(kF16, {2}, {300, -300});
  const Tensor gate = arena.Filled(kF16, {2}, {300});
  arena.Run(SwigluArgs{.x = &x, .gate = &gate, .out = &x}, kNative);
  EXPECT_EQ(arena.Read(x), (std::vector<double>{INFINITY, -INFINITY}));
}

// The gate is so large that SiLU leaves it as it is, and a power of two.
TEST_F(Native, NarrowingOverflowsHalfAStepAboveTheLargestNumber) {
  constexpr double kGate = 64;
  for (const DataType dtype : {kF16, kBF16}) {
    const selftest::Format format = selftest::FormatOf(dtype);
    const double largest = format.largest;
    const double half_step =
        std::ldexp(1, std::ilogb(largest) - format.fraction_bits - 1);
    const double below = (largest + 0.99 * half_step) / kGate;
    const double tie = (largest + half_step) / kGate;
    Arena arena;
    const Tensor x =
        arena.Filled(kF32, {5}, {below, -below, tie, -tie, INFINITY});
    const Tensor gate = arena.Filled(kF32, {5}, {kGate});
    const Tensor out = arena.Empty(dtype, {5});
    arena.Run(SwigluArgs{.x = &x, .gate = &gate, .out = &out}, kNative);
    EXPECT_EQ(arena.Read(out), (std::vector<double>{largest, -largest, INFINITY,
                                                    -INFINITY, INFINITY}))
        << format.name;
  }
}

TEST_F(Native, ExactGeluKeepsItsRelativeAccuracyInTheTail) {
  Arena arena;
  // Multiples of 1/64, whose squares are exact.
  std::vector<double> gates;
  for (int i = -12 * 64; i <= 12 * 64; ++i) gates.push_back(i / 64.0);
  const Tensor gate = arena.Filled(kF32, {std::ssize(gates)}, gates);
  const Tensor x = arena.Filled(kF32, {std::ssize(gates)}, {1});
  arena.Run(GegluArgs{.x = &x, .gate = &gate, .out = &x, .exact = 1}, kNative);
  const std::vector<double> results = arena.Read(x);
  for (size_t i = 0; i < gates.size(); ++i) {
    const double gelu = gates[i] * std::erfc(-gates[i] / std::sqrt(2.0)) / 2;
    ASSERT_NEAR(results[i], gelu, 6e-7 * std::abs(gelu)) << gates[i];
  }
}

TEST_F(Native, AGradientPassesAtTheLimitAndIsZeroOneBitBeyondIt) {
  const double above = std::nextafter(7.0F, 8.0F);
  Arena arena;
  const Tensor gate =
      arena.Filled(kF32, {5}, {7, above, -above, NAN, INFINITY});
  const Tensor x = arena.Filled(kF32, {5}, {-7, -above, above, 7, NAN});
  const Tensor grad_x = arena.EmptyLike(x), grad_gate = arena.EmptyLike(x);
  const auto passed = [&](const Tensor& gradient) {
    std::vector<bool> nonzero;
    for (const double value : arena.Read(gradient)) {
      nonzero.push_back(value != 0);
    }
    return nonzero;
  };
  for (const double upstream : {1.0F, INFINITY, NAN}) {
    const Tensor grad_out = arena.Filled(kF32, {5}, {upstream});
    arena.Run(SwigluBackwardArgs{.grad_out = &grad_out,
                                 .x = &x,
                                 .gate = &gate,
                                 .grad_x = &grad_x,
                                 .grad_gate = &grad_gate,
                                 .limit = 7},
              kNative);
    EXPECT_EQ(passed(grad_gate), (std::vector{true, false, true, true, false}));
    EXPECT_EQ(passed(grad_x), (std::vector{true, false, false, true, true}));
  }
}

// Every second column, from `first` on.
Tensor Alternate(Tensor tensor, int64_t first, int64_t width) {
  tensor = tensor.Slice(1, first, width);
  tensor.strides[1] = 2;
  return tensor;
}

// The widths give several rows to a tile, one row, and several chunks.
TEST_F(Native, AlternatingColumnsGiveTheBitsOfAdjacentOnes) {
  constexpr int64_t kRows = 7;
  for (const int64_t width : {33, 1024, 1025, 4100}) {
    for (const int64_t first : {0, 1}) {
      Arena arena;
      const Tensor h = arena.Random(kBF16, {kRows, 2 * width + 2}, 3);
      const Tensor grad_h = arena.Filled(kF32, {kRows, 2 * width + 2}, {5});
      const Tensor grad_out = arena.Random(kF16, {kRows, width});
      const auto pick = [&](const Tensor& both, int64_t parity) {
        const std::vector<double> all = arena.Read(both);
        std::vector<double> some(kRows * width);
        for (int64_t i = 0; i < kRows * width; ++i) {
          some[i] = all[2 * (i + i / width) + parity];
        }
        return some;
      };
      const auto run = [&](const Tensor& gate, const Tensor& x,
                           const Tensor& grad_gate, const Tensor& grad_x) {
        arena.Run(SwigluBackwardArgs{.grad_out = &grad_out,
                                     .x = &x,
                                     .gate = &gate,
                                     .grad_x = &grad_x,
                                     .grad_gate = &grad_gate,
                                     .limit = 2},
                  kNative);
      };
      // The gradients alternate in the other order.
      run(Alternate(h, first, width), Alternate(h, 1 - first, width),
          Alternate(grad_h, 1 - first, width), Alternate(grad_h, first, width));
      const Tensor gate = arena.Filled(kF32, {kRows, width}, pick(h, first));
      const Tensor x = arena.Filled(kF32, {kRows, width}, pick(h, 1 - first));
      run(gate, x, gate, x);
      EXPECT_EQ(pick(grad_h, 1 - first), arena.Read(gate)) << width;
      EXPECT_EQ(pick(grad_h, first), arena.Read(x)) << width;
      EXPECT_EQ(arena.Read(grad_h)[2 * width], 5);
    }
  }
}

TEST_F(Native, AResultReplacesOneOfTwoAlternatingInputsAndNothingElse) {
  Arena arena;
  // SiLU leaves these gates as they are. The last pair of a row is a gap.
  const Tensor h = arena.Filled(kF32, {2, 6}, {64, 2, 128, 3, 5, 5});
  const Tensor gate = Alternate(h, 0, 2), x = Alternate(h, 1, 2);
  arena.Run(SwigluArgs{.x = &x, .gate = &gate, .out = &x}, kNative);
  EXPECT_EQ(arena.Read(h),
            arena.Read(arena.Filled(kF32, {2, 6}, {64, 128, 128, 384, 5, 5})));
}

// Three rows of this table come closest to filling a tile.
TEST_F(Native, SectionsOfTheWidestHeadPickEachPairsOwnRow) {
  constexpr int64_t kPairs = 1024;
  Arena arena;
  std::vector<double> angles(3 * 2 * kPairs);
  std::iota(angles.begin(), angles.end(), 0);
  const Tensor table = arena.Filled(kF32, {3, 2 * kPairs}, angles);
  const Tensor positions = arena.Filled(kI64, {3, 1}, {2, 0, 1});
  // Each pair (1, 0) becomes its cosine and sine.
  const Tensor query = arena.Filled(kF32, {1, 2 * kPairs}, {1, 0});
  arena.Run(RotaryEmbeddingArgs{.positions = &positions,
                                .query = &query,
                                .cos_sin_cache = &table,
                                .query_out = &query,
                                .head_size = 2 * kPairs,
                                .interleaved = 1,
                                .time_section = 100,
                                .height_section = 400,
                                .width_section = 524},
            kNative);
  std::vector<double> expected;
  for (int64_t pair = 0; pair < kPairs; ++pair) {
    const int64_t row = pair < 100 ? 2 : pair < 500 ? 0 : 1;
    expected.push_back(angles[row * 2 * kPairs + pair]);
    expected.push_back(angles[row * 2 * kPairs + kPairs + pair]);
  }
  EXPECT_EQ(arena.Read(query), expected);
}

TEST_F(Native, AdamSpansLaunchesAndCorrectsEachParametersOwnBias) {
  constexpr int64_t kCount = 300;
  Arena arena;
  std::vector<double> taken(kCount);
  std::iota(taken.begin(), taken.end(), 0);
  const Tensor wholes[] = {
      arena.Filled(kF32, {kCount}, {2}), arena.Filled(kF32, {kCount}, {0}),
      arena.Filled(kF32, {kCount}, {0}), arena.Filled(kF32, {kCount}, {0}),
      arena.Filled(kF32, {kCount}, taken)};
  std::vector<Tensor> slices;
  for (const Tensor& whole : wholes) {
    for (int64_t i = 0; i < kCount; ++i) slices.push_back(whole.Slice(0, i, 1));
  }
  std::vector<const treadle_tensor*> lists;
  lists.reserve(slices.size());
  for (const Tensor& slice : slices) lists.push_back(&slice);
  arena.Run(MultiTensorAdamArgs{.count = kCount,
                                .grads = lists.data(),
                                .params = &lists[kCount],
                                .exp_avgs = &lists[2 * kCount],
                                .exp_avg_sqs = &lists[3 * kCount],
                                .steps = &lists[4 * kCount],
                                .lr = 1,
                                .eps = 0},
            kNative);
  const std::vector<double> params = arena.Read(wholes[1]);
  const std::vector<double> steps = arena.Read(wholes[4]);
  for (int64_t i = 0; i < kCount; ++i) {
    const double step = taken[i] + 1;
    const double update = 0.1 / (1 - std::pow(0.9, step)) /
                          std::sqrt(0.001 / (1 - std::pow(0.999, step)));
    ASSERT_EQ(steps[i], step);
    // 1 - pow(0.999F, step) alone would be off by 1e-5.
    ASSERT_NEAR(params[i], -update, 5e-7 * update) << i;
  }
}

TEST_F(Native, RunsLateOnTheCallersStream) {
  Arena arena;
  const Tensor x = arena.Filled(kF32, {1, 4}, {1});
  Context context = kNative;
  ASSERT_EQ(aclrtSetDevice(0), 0);
  ASSERT_EQ(aclrtCreateStream(&context.stream), 0);
  arena.Run(CausalSoftmaxArgs{.x = &x, .out = &x}, context);
  EXPECT_EQ(aclrtSynchronizeStream(nullptr), 0);
  EXPECT_EQ(StandInPendingTasks(), 1);
  EXPECT_EQ(aclrtSynchronizeStream(context.stream), 0);
  EXPECT_EQ(StandInPendingTasks(), 0);
  EXPECT_EQ(arena.Read(x), std::vector<double>(4, 0.25));
  EXPECT_EQ(aclrtDestroyStream(context.stream), 0);
}

TEST_F(Native, ReportsALaunchThatTheRuntimeRejects) {
  Arena arena;
  const Tensor x = arena.Filled(kF32, {1, 4}, {1});
  int no_stream = 0;
  const Status status = arena.Try(CausalSoftmaxArgs{.x = &x, .out = &x},
                                  {.stream = &no_stream, .provider = "native"});
  EXPECT_EQ(status.code(), TREADLE_DEVICE_ERROR);
  EXPECT_NE(status.message().find("launch of a kernel"), std::string::npos);
  EXPECT_STRNE(StandInTakeFaults(), "");
  // The stand-in also fails the next wait.
  treadle_device_synchronize(TREADLE_DEVICE_ASCEND, 0);
}

TEST_F(Native, AFaultOfTheCheckerFailsTheNextWait) {
  Arena arena;
  Tensor x = arena.Filled(kF32, {1, 64}, {1});
  x.shape[1] = 1 << 20;
  arena.Run(RmsNormArgs{.x = &x, .out = &x}, kNative);
  EXPECT_NE(treadle_device_synchronize(TREADLE_DEVICE_ASCEND, 0), TREADLE_OK);
  EXPECT_NE(std::string(StandInTakeFaults())
                .find("TreadleNorm: outside global memory in TLOAD"),
            std::string::npos);
}

TEST_F(Native, RefusesColumnsWithGapsAndSaysWhy) {
  Arena arena;
  Tensor x = arena.Filled(kF32, {2, 8}, {1});
  x.shape[1] = 4;
  x.strides[1] = 2;
  const Status status = arena.Try(RmsNormArgs{.x = &x, .out = &x}, kNative);
  EXPECT_EQ(status.code(), TREADLE_UNSUPPORTED);
  EXPECT_NE(status.message().find("axis of stride 1"), std::string::npos);
  EXPECT_EQ(StandInPendingTasks(), 0);
}

}  // namespace
}  // namespace treadle::native_test
