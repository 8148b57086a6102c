// What the shared case list cannot see of the losses, embedding, argmax and
// copy.
#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "ascend/arena.h"
#include "ascend/unbacked.h"

namespace treadle {
namespace {

using Numbers = std::vector<double>;
using DoubleLimits = std::numeric_limits<double>;

void ExpectNumbers(const Numbers& actual, const Numbers& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_NEAR(actual[i], expected[i], 1e-6) << "at " << i;
  }
}

using Losses = StandInTest;

TEST_F(Losses, NeverHoldAllTheLogits) {
  constexpr int64_t kRows = 16384, kVocabulary = 151936, kWidth = 4096;
  constexpr size_t kLogitsBytes = kRows * kVocabulary * 2;
  const Tensor hidden = Unbacked(kBF16, {kRows, kWidth});
  const Tensor weight = Unbacked(kBF16, {kVocabulary, kWidth});
  const Tensor target = Unbacked(kI64, {kRows}), loss = Unbacked(kF32, {});
  const Tensor raw_hidden = Unbacked(kF32, {kRows, kWidth});
  const Tensor raw_weight = Unbacked(kF32, {kVocabulary, kWidth});
  const Tensor grad_hidden = Unbacked(kBF16, {kRows, kWidth});
  const Tensor grad_weight = Unbacked(kBF16, {kVocabulary, kWidth});
  const Tensor of_rows = Unbacked(kF32, {kRows});
  for (const size_t size : {
           WorkspaceOf(LinearCrossEntropyArgs{.hidden = &hidden,
                                              .weight = &weight,
                                              .target = &target,
                                              .loss = &loss,
                                              .raw_grad_hidden = &raw_hidden,
                                              .raw_grad_weight = &raw_weight}),
           WorkspaceOf(
               LinearCrossEntropyBackwardArgs{.grad_loss = &loss,
                                              .hidden = &hidden,
                                              .weight = &weight,
                                              .target = &target,
                                              .raw_grad_hidden = &raw_hidden,
                                              .raw_grad_weight = &raw_weight,
                                              .grad_hidden = &grad_hidden,
                                              .grad_weight = &grad_weight}),
           WorkspaceOf(LinearLogProbsBackwardArgs{.grad_log_prob = &of_rows,
                                                  .grad_entropy = &of_rows,
                                                  .hidden = &hidden,
                                                  .weight = &weight,
                                                  .target = &target,
                                                  .entropy = &of_rows,
                                                  .logsumexp = &of_rows,
                                                  .grad_hidden = &grad_hidden,
                                                  .grad_weight = &grad_weight}),
       }) {
    EXPECT_LT(size, kLogitsBytes / 2);
  }
}

TEST_F(Losses, NeverWidenTheWholeWeightForABias) {
  constexpr int64_t kRows = 128, kVocabulary = 151936, kWidth = 4096;
  const Tensor hidden = Unbacked(kBF16, {kRows, kWidth});
  const Tensor weight = Unbacked(kBF16, {kVocabulary, kWidth});
  const Tensor bias = Unbacked(kBF16, {kVocabulary});
  const Tensor target = Unbacked(kI64, {kRows}), loss = Unbacked(kF32, {});
  EXPECT_LT(WorkspaceOf(LinearCrossEntropyArgs{.hidden = &hidden,
                                               .weight = &weight,
                                               .target = &target,
                                               .loss = &loss,
                                               .bias = &bias}),
            kVocabulary * kWidth);
}

// The last logit is 257, which bf16 rounds to the 256 of all the others. The
// vocabulary takes two products.
TEST_F(Losses, RoundTheLogitsToTheDtypeOfTheHiddenStates) {
  constexpr int64_t kVocabulary = 8200;
  Arena arena;
  Numbers biases(kVocabulary), weights(kVocabulary, 256);
  biases.back() = 1;
  weights.back() = 257;
  const Tensor hidden = arena.Filled(kBF16, {2, 1}, {1});
  const Tensor narrow = arena.Filled(kBF16, {kVocabulary, 1}, {256});
  const Tensor wide = arena.Filled(kF32, {kVocabulary, 1}, weights);
  const Tensor bias = arena.Filled(kBF16, {kVocabulary}, biases);
  const Tensor target = arena.Filled(kI64, {2}, {kVocabulary - 1});
  const Tensor loss = arena.Empty(kF32, {});
  for (const bool has_bias : {true, false}) {
    arena.Run(LinearCrossEntropyArgs{.hidden = &hidden,
                                     .weight = has_bias ? &narrow : &wide,
                                     .target = &target,
                                     .loss = &loss,
                                     .bias = has_bias ? &bias : nullptr});
    EXPECT_NEAR(arena.Read(loss)[0], std::log(kVocabulary), 1e-4) << has_bias;
  }
}

// Row 0 has the logits 0, 0 and minus infinity. Row 1 is ignored, and is NaN.
struct SpoiledHead {
  explicit SpoiledHead(Arena& arena)
      : hidden(
            arena.Filled(kF32, {2, 2}, {1, 0, DoubleLimits::quiet_NaN(), 1})),
        weight(arena.Filled(kF32, {3, 2}, {0, 2, 0, 6, 0, 9})),
        bias(arena.Filled(kF32, {3}, {0, 0, -DoubleLimits::infinity()})),
        target(arena.Filled(kI64, {2}, {1, -100})),
        upstream(arena.Filled(kF32, {2}, {1, DoubleLimits::quiet_NaN()})),
        grad_hidden(arena.EmptyLike(hidden)),
        grad_weight(arena.EmptyLike(weight)),
        grad_bias(arena.EmptyLike(bias)) {}

  // Of row 0's log-probability, times `sign`.
  void ExpectGradients(const Arena& arena, double sign) const {
    ExpectNumbers(arena.Read(grad_hidden), {0, 2 * sign, 0, 0});
    ExpectNumbers(arena.Read(grad_weight), {-sign / 2, 0, sign / 2, 0, 0, 0});
    ExpectNumbers(arena.Read(grad_bias), {-sign / 2, sign / 2, 0});
  }

  Tensor hidden, weight, bias, target, upstream;
  Tensor grad_hidden, grad_weight, grad_bias;
};

TEST_F(Losses, CrossEntropySkipsIgnoredRowsAndRuledOutTokens) {
  Arena arena;
  const SpoiledHead head(arena);
  const Tensor loss = arena.Empty(kF32, {2});
  arena.Run(LinearCrossEntropyArgs{.hidden = &head.hidden,
                                   .weight = &head.weight,
                                   .target = &head.target,
                                   .loss = &loss,
                                   .reduction = TREADLE_REDUCTION_NONE,
                                   .bias = &head.bias});
  arena.Run(LinearCrossEntropyBackwardArgs{.grad_loss = &head.upstream,
                                           .hidden = &head.hidden,
                                           .weight = &head.weight,
                                           .target = &head.target,
                                           .grad_hidden = &head.grad_hidden,
                                           .grad_weight = &head.grad_weight,
                                           .reduction = TREADLE_REDUCTION_NONE,
                                           .bias = &head.bias,
                                           .grad_bias = &head.grad_bias});
  EXPECT_GT(StandInPendingTasks(), 0);
  ExpectNumbers(arena.Read(loss), {std::log(2), 0});
  head.ExpectGradients(arena, -1);
  const std::string launches = StandInTakeLaunches();
  EXPECT_NE(launches.find("aclnnCrossEntropyLoss "), std::string::npos);
  EXPECT_NE(launches.find("aclnnCrossEntropyLossGrad "), std::string::npos);
}

TEST_F(Losses, LogProbsSkipIgnoredRowsAndRuledOutTokens) {
  Arena arena;
  const SpoiledHead head(arena);
  const Tensor log_prob = arena.Empty(kF32, {2}), top1 = arena.Empty(kI64, {2});
  const Tensor entropy = arena.Empty(kF32, {2});
  const Tensor logsumexp = arena.Empty(kF32, {2});
  arena.Run(LinearLogProbsArgs{.hidden = &head.hidden,
                               .weight = &head.weight,
                               .bias = &head.bias,
                               .target = &head.target,
                               .log_prob = &log_prob,
                               .entropy = &entropy,
                               .top1 = &top1,
                               .logsumexp = &logsumexp});
  // The entropy is at its maximum, so its gradient adds nothing.
  arena.Run(LinearLogProbsBackwardArgs{.grad_log_prob = &head.upstream,
                                       .grad_entropy = &head.upstream,
                                       .hidden = &head.hidden,
                                       .weight = &head.weight,
                                       .bias = &head.bias,
                                       .target = &head.target,
                                       .entropy = &entropy,
                                       .logsumexp = &logsumexp,
                                       .grad_hidden = &head.grad_hidden,
                                       .grad_weight = &head.grad_weight,
                                       .grad_bias = &head.grad_bias});
  ExpectNumbers(arena.Read(log_prob), {-std::log(2), 0});
  ExpectNumbers(arena.Read(entropy), {std::log(2), 0});
  EXPECT_EQ(arena.Read(top1), (Numbers{0, -1}));
  head.ExpectGradients(arena, 1);
}

// The slabs have 256 columns, and the first has only minus infinity.
TEST_F(Losses, LogProbsTakeTheFirstOfEqualLogitsAcrossSlabs) {
  Arena arena;
  Numbers biases(1024, -DoubleLimits::infinity());
  biases[300] = biases[900] = 5;
  const Tensor hidden =
      arena.Filled(kF32, {2, 1}, {0, DoubleLimits::quiet_NaN()});
  const Tensor weight = arena.Random(kF32, {1024, 1});
  const Tensor bias = arena.Filled(kF32, {1024}, biases);
  const Tensor target = arena.Filled(kI64, {2}, {900});
  const Tensor log_prob = arena.Empty(kF32, {2}), top1 = arena.Empty(kI64, {2});
  const Tensor entropy = arena.Empty(kF32, {2});
  arena.Run(LinearLogProbsArgs{.hidden = &hidden,
                               .weight = &weight,
                               .bias = &bias,
                               .target = &target,
                               .log_prob = &log_prob,
                               .entropy = &entropy,
                               .top1 = &top1});
  EXPECT_EQ(arena.Read(top1), (Numbers{300, -1}));
  EXPECT_NEAR(arena.Read(entropy)[0], std::log(2), 1e-6);
  EXPECT_TRUE(std::isnan(arena.Read(log_prob)[1]));
}

using Serving = StandInTest;

TEST_F(Serving, ArgmaxRefusesARowWhoseIndicesExceedInt32) {
  const Tensor x = Unbacked(kBF16, {int64_t{1} << 31});
  const Tensor out = Unbacked(kI64, {});
  const Status status = Arena().Try(ArgmaxArgs{.x = &x, .out = &out});
  EXPECT_EQ(status.code(), TREADLE_UNSUPPORTED);
  EXPECT_NE(status.message().find("index of a maximum is int32"),
            std::string::npos)
      << status.message();
}

TEST_F(Serving, EmbeddingOfATableWithNoRowsIsNaN) {
  Arena arena;
  const Tensor ids = arena.Filled(kI64, {1}, {0});
  const Tensor table = arena.Random(kBF16, {1, 1}).Slice(0, 0, 0);
  const Tensor out = arena.Filled(kBF16, {1, 1}, {0});
  arena.Run(EmbeddingArgs{.ids = &ids, .table = &table, .out = &out});
  EXPECT_TRUE(std::isnan(arena.Read(out)[0]));
}

// As floats these bytes are NaNs with payloads, and as uint8 they are no mask.
TEST_F(Serving, CopyKeepsTheBitsOfEveryDtype) {
  Arena arena;
  const Tensor words = arena.Filled(kI64, {4}, {-2, -3, -4, -5});
  for (int dtype = 0; dtype <= TREADLE_FLOAT8_E4M3FN; ++dtype) {
    const auto type = static_cast<DataType>(dtype);
    const auto transposed = [&](const Tensor& memory) {
      return Tensor(memory.data, type, {4, 8 / SizeOf(type)}, DeviceOf(memory))
          .Transpose(0, 1);
    };
    const Tensor result = arena.Filled(kI64, {4}, {0});
    const Tensor x = transposed(words), out = transposed(result);
    arena.Run(CopyArgs{.x = &x, .out = &out});
    EXPECT_EQ(arena.Read(result), arena.Read(words)) << "dtype " << dtype;
  }
}

}  // namespace
}  // namespace treadle
