// The stand-in must enforce the limits of the operators that serve the losses,
// GELU, embedding and argmax. Each test first plans a call that is allowed.
#include <gtest/gtest.h>

#include <cstdint>
#include <string>

#include "ascend/planning.h"

namespace treadle::stand_in {
namespace {

testing::AssertionResult FaultSays(const std::string& fault, const char* text) {
  if (fault.find(text) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the fault is: " << fault;
}

// Of a bf16 matrix of 2 rows and 5 classes.
struct LossOperands {
  std::string Forward() const {
    return FaultOfPlanning("CrossEntropyLoss", matrix, targets, nullptr, "none",
                           ignore_index, smoothing, z_loss, false, losses,
                           matrix, losses, losses);
  }
  std::string Backward() const {
    return FaultOfPlanning("CrossEntropyLossGrad", losses, matrix, targets,
                           nullptr, nullptr, nullptr, "none", ignore_index,
                           smoothing, z_loss, matrix);
  }

  DenseOperand matrix{kBF16, {2, 5}}, targets{kI64, {2}}, losses{kBF16, {2}};
  int64_t ignore_index = -100;
  double smoothing = 0, z_loss = 0;
};

using LossLimits = StandInTest;

TEST_F(LossLimits, OfTheCrossEntropyAndItsGradient) {
  for (const auto plan : {&LossOperands::Forward, &LossOperands::Backward}) {
    const auto fault = [&](const LossOperands& call) { return (call.*plan)(); };
    EXPECT_EQ(fault({}), "");
    EXPECT_TRUE(
        FaultSays(fault({.matrix{kBF16, {2, 5, 1}}}), "a float matrix"));
    EXPECT_TRUE(FaultSays(fault({.targets{kI32, {2}}}), "an int64 target"));
    EXPECT_TRUE(FaultSays(fault({.losses{kF32, {2}}}), "the matrix's dtype"));
    EXPECT_TRUE(FaultSays(fault({.z_loss = 0.5}), "no z-loss"));
  }
  EXPECT_TRUE(
      FaultSays(LossOperands{.smoothing = 0.5}.Backward(), "smoothing"));
  EXPECT_TRUE(FaultSays(LossOperands{.ignore_index = 5}.Backward(),
                        "an ignored index below the classes"));
}

TEST_F(LossLimits, OfGelu) {
  const DenseOperand x{kF16, {8}}, wide{kF32, {8}};
  EXPECT_EQ(FaultOfPlanning("GeluV2", x, int64_t{1}, x), "");
  EXPECT_TRUE(FaultSays(FaultOfPlanning("GeluV2", x, int64_t{2}, x), "0 or 1"));
  EXPECT_TRUE(
      FaultSays(FaultOfPlanning("GeluV2", x, int64_t{1}, wide), "one dtype"));
  EXPECT_EQ(FaultOfPlanning("GeluBackwardV2", x, x, "none", x), "");
  EXPECT_TRUE(FaultSays(FaultOfPlanning("GeluBackwardV2", x, x, "erf", x),
                        "none or tanh"));
}

TEST_F(LossLimits, OfTheIndexOfAMaximum) {
  const auto fault = [](Type type, int64_t width, int64_t axis) {
    return FaultOfPlanning("MaxDim", DenseOperand{type, {2, width}}, axis, true,
                           DenseOperand{type, {2, 1}},
                           DenseOperand{kI64, {2, 1}});
  };
  EXPECT_EQ(fault(kBool, 9, 1), "");
  EXPECT_TRUE(FaultSays(fault(kI32, 9, 1), "floats, int64 or a mask"));
  EXPECT_TRUE(FaultSays(fault(kF32, 9, 2), "an axis of its input"));
  EXPECT_TRUE(FaultSays(fault(kF32, int64_t{1} << 31, 1), "fit int32"));
}

TEST_F(LossLimits, OfIndices) {
  const auto select = [](const DenseOperand& indices) {
    return FaultOfPlanning("IndexSelect", DenseOperand{kF32, {9, 3}},
                           int64_t{0}, indices, DenseOperand{kF32, {4, 3}});
  };
  EXPECT_EQ(select({kI32, {4}}), "");
  EXPECT_TRUE(FaultSays(select({kI32, {2, 2}}), "a vector of indices"));
  const auto count = [](int64_t end) {
    return FaultOfPlanning("Arange", ScalarOperand{2}, ScalarOperand{end},
                           ScalarOperand{2}, DenseOperand{kI64, {4}});
  };
  EXPECT_EQ(count(9), "");
  EXPECT_TRUE(FaultSays(count(8), "an element for each step"));
}

}  // namespace
}  // namespace treadle::stand_in
