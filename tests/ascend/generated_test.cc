// The launcher of generated kernels, in a build with the stand-in's hivmc.
#include <gtest/gtest.h>

#include <vector>

#include "ascend/arena.h"

namespace treadle {
namespace {

class Generated : public StandInTest {
 protected:
  void SetUp() override {
#ifndef TREADLE_HAS_GENERATED_KERNELS
    GTEST_SKIP()
        << "needs WITH_NINETOOTHED, and the stand-in's TREADLE_HIVMC_DIR";
#endif
  }

  static constexpr Context kForced{.provider = "ninetoothed"};
};

// A view of `rank` axes that do not merge.
Tensor Window(Tensor dense, int rank) {
  for (int axis = 0; axis < 3; ++axis)
    dense = dense.Slice(axis, 0, axis < 4 - rank ? 1 : 2);
  return dense;
}

TEST_F(Generated, EveryVariantWasLoweredAndRunsOnEachDevice) {
  for (const int32_t index : {0, 1}) {
    for (const DataType dtype : {kF32, kF16, kBF16}) {
      for (const int rank : {2, 3, 4}) {
        for (const int64_t width : {200, 1100}) {
          Arena arena({DeviceType::kAscend, index});
          const Tensor whole = arena.Filled(dtype, {3, 3, 3, width}, {-32});
          const Tensor x = Window(whole, rank);
          const Tensor weight = arena.Filled(dtype, {width}, {-64});
          arena.Run(
              RmsNormArgs{.x = &x, .weight = &weight, .out = &x, .eps = 3072},
              kForced);
          arena.Run(SwigluArgs{.x = &x, .gate = &x, .out = &x}, kForced);
          std::vector<double> expected(ElementCount(whole), -32);
          for (int64_t i = 0; i < ElementCount(x); ++i)
            expected[OffsetOf(x, i)] = 1024;
          EXPECT_EQ(arena.Read(whole), expected)
              << NameOf(dtype) << " " << rank << " " << width;
        }
      }
    }
  }
}

TEST_F(Generated, ManyRowsTakeSeveralLaunches) {
  Arena arena;
  const Tensor x = arena.Filled(kF16, {65537, 1}, {300});
  arena.Run(RmsNormArgs{.x = &x, .out = &x}, kForced);
  EXPECT_EQ(StandInPendingTasks(), 2U);
  EXPECT_EQ(arena.Read(x), std::vector<double>(65537, 1));
}

TEST_F(Generated, RefusesWhatWasNotGenerated) {
  Arena arena;
  const Tensor x = arena.Filled(kF16, {2, 4}, {1});
  const Tensor wide = arena.Filled(kF32, {4}, {1});
  const Tensor strided =
      arena.Filled(kF16, {8}, {1}).Slice(0, 0, 4).WithStrides({2});
  const auto message = [&](const Tensor& weight) {
    return arena
        .Try(RmsNormArgs{.x = &x, .weight = &weight, .out = &x}, kForced)
        .message();
  };
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "for these dtypes", message(wide));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "last stride of 1",
                      message(strided));
}

}  // namespace
}  // namespace treadle
