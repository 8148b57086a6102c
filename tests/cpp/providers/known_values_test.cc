// Inputs on which other libraries have gone wrong, with the right values
// written out: these do not rest on the oracle.
#include <cmath>

#include "cpp/providers/support.h"

namespace treadle::selftest {
namespace {

// A call of one of the forward norms, and what it must write.
struct NormExample {
  Shape shape;
  DataType dtype;
  Numbers x;
  Numbers y;
  double weight = 1;
  DataType weight_dtype = dtype;
  bool round_before_weight = false;
};

class KnownValuesTest : public TargetTest {
 protected:
  void ExpectOfEveryNorm(const NormExample& e) {
    const Shape width = {e.shape.back()};
    const auto start = [&](Given& given, const char* x, const char* weight,
                           const char* out, const Shape& shape) -> Given& {
      return given.In(x, e.dtype, shape, e.x)
          .In(weight, e.weight_dtype, width, Numbers{e.weight})
          .Out(out, e.dtype, shape)
          .Set("round_before_weight", e.round_before_weight ? 1 : 0);
    };
    Given plain("rms_norm");
    ExpectValues(start(plain, "x", "weight", "out", e.shape), {{"out", e.y}});

    Given add("add_rms_norm");
    start(add, "x", "weight", "out", e.shape)
        .In("residual", e.dtype, e.shape, Numbers{0.0})
        .Out("residual_out", e.dtype, e.shape);
    ExpectValues(add, {{"out", e.y}, {"residual_out", e.x}});

    // With a cosine of 1 and a sine of 0, only the norm is left.
    Given heads("qk_norm_rotary");
    const Shape as_heads = Join({1, 1}, e.shape);
    const Shape table = {1, e.shape[0], 2};
    start(heads, "query", "q_weight", "query_out", as_heads);
    start(heads, "key", "k_weight", "key_out", as_heads)
        .In("cos", e.dtype, table, Numbers{1.0})
        .In("sin", e.dtype, table, Numbers{0.0});
    ExpectValues(heads, {{"query_out", e.y}, {"key_out", e.y}});
  }

  // Sums 4096 terms: 2, then 2047 ones and 2048 minus ones.
  void ExpectLongSumsOfOne(int64_t m, int64_t n) {
    constexpr int64_t kTerms = 4096;
    const auto terms = [](int64_t stride) {
      return [stride](int64_t i) {
        const int64_t term = i / stride % kTerms;
        return term == 0 ? 2.0 : term < kTerms / 2 ? 1.0 : -1.0;
      };
    };
    for (const DataType dtype : {kBF16, kF16}) {
      Given linear("linear");
      linear.In("x", dtype, {m, kTerms}, Numbers{1.0})
          .In("weight", dtype, {n, kTerms}, terms(1))
          .Out("out", dtype, {m, n});
      ExpectValues(linear, {{"out", {1}}});

      Given gemm("gemm");
      gemm.In("a", dtype, {m, kTerms}, Numbers{1.0})
          .In("b", dtype, {kTerms, n}, terms(n))
          .Out("out", dtype, {m, n})
          .Set("alpha", 1);
      ExpectValues(gemm, {{"out", {1}}});

      Given backward("linear_backward");
      backward.In("grad_out", dtype, {kTerms, n}, terms(n))
          .In("x", dtype, {kTerms, m}, Numbers{1.0})
          .In("weight", dtype, {n, m}, Numbers{1.0})
          .Out("grad_weight", dtype, {n, m})
          .Out("grad_bias", dtype, {n});
      ExpectValues(backward, {{"grad_weight", {1}}, {"grad_bias", {1}}});
    }
  }
};

TEST_P(KnownValuesTest, SquaresDoNotOverflow) {
  ExpectOfEveryNorm({{1, 8}, kF16, {300}, {1}});
  ExpectOfEveryNorm({{2, 1024}, kF16, {65504, -65504}, {1, -1}});
}

TEST_P(KnownValuesTest, WeightMayHaveAnotherDtype) {
  ExpectOfEveryNorm({{2, 64}, kBF16, {1}, {2}, 2, kF32});
  ExpectOfEveryNorm({{2, 64}, kF16, {1}, {2}, 2, kBF16});
}

TEST_P(KnownValuesTest, RoundsBeforeTheWeightOnlyWhenAsked) {
  for (const int64_t width : {2, 128}) {
    ExpectOfEveryNorm({{1, width}, kBF16, {3, 4}, {2.546875, 3.390625}, 3});
    ExpectOfEveryNorm(
        {{1, width}, kBF16, {3, 4}, {2.546875, 3.40625}, 3, kBF16, true});
  }
}

TEST_P(KnownValuesTest, ManyRowsAndWideRows) {
  ExpectOfEveryNorm({{65536, 8}, kBF16, {1}, {1}});
  ExpectOfEveryNorm({{1, 131072}, kBF16, {1}, {1}});
}

TEST_P(KnownValuesTest, EveryMultipleOfAWarpsWidth) {
  for (int64_t width = 128; width <= 8192; width += 128) {
    Given given("add_rms_norm");
    given.In("x", kF16, {1, width}, Numbers{1.0})
        .In("residual", kF16, {1, width}, Numbers{1.0})
        .In("weight", kF16, {width}, Numbers{1.0})
        .Out("out", kF16, {1, width})
        .Out("residual_out", kF16, {1, width});
    ExpectValues(given, {{"out", {1}}, {"residual_out", {2}}});
  }
}

TEST_P(KnownValuesTest, SumRoundsToNearestEven) {
  // 256 + 1 and 258 + 1 lie halfway between two bf16 values.
  Given given("add_rms_norm");
  given.In("x", kBF16, {1, 64}, Numbers{1.0})
      .In("residual", kBF16, {1, 64}, Numbers{256, 258})
      .In("weight", kBF16, {64}, Numbers{0.0})
      .Out("out", kBF16, {1, 64})
      .Out("residual_out", kBF16, {1, 64});
  ExpectValues(given, {{"out", {0}}, {"residual_out", {256, 260}}});
}

TEST_P(KnownValuesTest, EmptyBatchGivesZeroWeightGradients) {
  Given norm("rms_norm_backward");
  norm.In("grad_out", kBF16, {0, 256}, Numbers{1.0})
      .In("x", kBF16, {0, 256}, Numbers{1.0})
      .In("weight", kBF16, {256}, Numbers{1.0})
      .In("rstd", kF32, {0, 1}, Numbers{1.0})
      .Out("grad_x", kBF16, {0, 256})
      .Out("grad_weight", kBF16, {256});
  ExpectValues(norm, {{"grad_weight", {0}}});

  Given linear("linear_backward");
  linear.In("grad_out", kBF16, {0, 8}, Numbers{1.0})
      .In("x", kBF16, {0, 256}, Numbers{1.0})
      .In("weight", kBF16, {8, 256}, Numbers{1.0})
      .Out("grad_weight", kBF16, {8, 256})
      .Out("grad_bias", kBF16, {8});
  ExpectValues(linear, {{"grad_weight", {0}}, {"grad_bias", {0}}});
}

TEST_P(KnownValuesTest, BackwardLeavesTheUpstreamGradient) {
  // The norm of equal values does not change with them, so only the residual's
  // gradient is left. FindFault would report a changed input.
  Given given("add_rms_norm_backward");
  given.In("grad_out", kBF16, {4, 64}, Numbers{1.0})
      .In("grad_sum", kBF16, {4, 64}, Numbers{1.0})
      .In("sum", kBF16, {4, 64}, Numbers{1.0})
      .In("weight", kBF16, {64}, Numbers{1.0})
      .In("rstd", kF32, {4, 1}, Numbers{1.0})
      .Out("grad_x", kBF16, {4, 64})
      .Out("grad_weight", kBF16, {64});
  ExpectValues(given,
               {{"grad_out", {1}}, {"grad_x", {1}}, {"grad_weight", {4}}});
}

TEST_P(KnownValuesTest, RotationHonoursItsStyleAndDirection) {
  const auto expect = [&](const char* flag, const Numbers& rotated) {
    Given given("rotary_embedding");
    given.In("positions", kI64, {1}, Numbers{0.0})
        .In("query", kF32, {1, 4}, {1, 2, 3, 4})
        .In("cos_sin_cache", kF32, {1, 4}, {0, 0, 1, 1})
        .Out("query_out", kF32, {1, 4})
        .Set("head_size", 4)
        .Set(flag, 1);
    ExpectValues(given, {{"query_out", rotated}});
  };
  expect("interleaved", {-2, 1, -4, 3});
  expect("inverse", {3, 4, -1, -2});
  expect("", {-3, -4, 1, 2});
}

TEST_P(KnownValuesTest, PartialRotationTreatsAllHeadsAlike) {
  // The fault needs a full GPU; no other device has anything like it.
  const int64_t tokens = device().type == DeviceType::kCuda ? 4096 : 64;
  Numbers head(128);
  Numbers rotated(128);
  for (int i = 0; i < 128; ++i) {
    head[i] = i;
    rotated[i] = i < 32 ? -(i + 32) : i < 64 ? i - 32 : i;
  }
  Given given("rotary_embedding");
  given.In("positions", kI64, {tokens}, Numbers{0.0})
      .In("query", kBF16, {tokens, 16, 128}, head)
      .In("cos_sin_cache", kBF16, {1, 64},
          [](int64_t i) { return i < 32 ? 0 : 1; })
      .Set("head_size", 128);
  given.call().Add("query_out", given.call()["query"]);
  ExpectValues(given, {{"query_out", rotated}});
}

TEST_P(KnownValuesTest, PositionOutsideTheTable) {
  Given given("rotary_embedding");
  given.In("positions", kI64, {3}, {-1, 8, 7})
      .In("query", kF32, {3, 4}, {1, 2, 3, 4})
      .In("cos_sin_cache", kF32, {8, 2}, Numbers{0, 1})
      .Out("query_out", kF32, {3, 4})
      .Set("head_size", 4);
  if (!OnCpu()) {
    return ExpectValues(
        given,
        {{"query_out", {kNaN, kNaN, 3, 4, kNaN, kNaN, 3, 4, -2, 1, 3, 4}}});
  }
  given.call().Materialize();
  Execution execution(given.call(), device());
  EXPECT_THAT(execution.Run(context()).message(),
              HasSubstr("positions holds -1"));
  EXPECT_EQ(execution.FindFault(), "");
  execution.tensor("positions") = execution.tensor("positions").Slice(0, 2, 1);
  for (const char* field : {"query", "query_out"}) {
    execution.tensor(field) = execution.tensor(field).Slice(0, 2, 1);
  }
  Served(execution.Run(context()));
}

TEST_P(KnownValuesTest, PartialSumsStayInF32) {
  ExpectLongSumsOfOne(1, 1);
  ExpectLongSumsOfOne(1, 16);
  ExpectLongSumsOfOne(8, 8);
  ExpectLongSumsOfOne(24, 16);
}

TEST_P(KnownValuesTest, MasterWeightsKeepASmallDecay) {
  Given given("multi_tensor_adam");
  given.In("grads", kBF16, {8}, Numbers{0.0})
      .In("params", kBF16, {8}, Numbers{1.0})
      .In("exp_avgs", kF32, {8}, Numbers{0.0})
      .In("exp_avg_sqs", kF32, {8}, Numbers{0.0})
      .In("masters", kF32, {8}, Numbers{1.0})
      .In("steps", kF32, {}, Numbers{0.0})
      .Set("count", 1)
      .Set("lr", 0.1)
      .Set("weight_decay", 0.01);
  Call& call = given.call();
  call.Materialize();
  Execution execution(call, device());
  // Each step starts from the memory that the one before left.
  const auto resume = [&] {
    Served(execution.memory().Upload(0, execution.image().data(),
                                     execution.image().size()));
  };
  if (!Served(execution.Run(context()))) return;
  for (int step = 1; step < 1000; ++step) {
    ASSERT_TRUE(Served(execution.Run(context(), resume)));
  }
  EXPECT_THAT(execution.Read(call["steps"]), Each(1000));
  EXPECT_THAT(execution.Read(call["masters"]),
              Each(::testing::DoubleNear(0.3677, 5e-5)));
  EXPECT_THAT(execution.Read(call["params"]), Each(0.3671875));
}

TEST_P(KnownValuesTest, Float8SaturatesAndRoundsToNearestEven) {
  // silu(32) is 32 in f32, and the scale undoes it.
  Given given("silu_and_mul_fp8");
  given
      .In("x", kF32, {1, 12},
          {32, 32, 32, 32, 32, 32, 17, 19, 500, -1e9, 0x1p-10, 0x3p-10})
      .In("scale", kF32, {1}, Numbers{32.0})
      .Out("out", kFp8, {1, 6});
  ExpectValues(given, {{"out", {16, 20, 448, -448, 0, 0x1p-8}}});
}

TEST_P(KnownValuesTest, Float8RoundsAtAndBesideEveryTie) {
  const auto value_of = [](int code) {
    return code < 8 ? std::ldexp(code, -9)
                    : std::ldexp(8 + code % 8, code / 8 - 10);
  };
  Numbers tokens;
  Numbers stored;
  for (int code = 0; code < 126; ++code) {
    const double low = value_of(code);
    const double high = value_of(code + 1);
    const auto tie = static_cast<float>((low + high) / 2);
    for (const double sign : {1, -1}) {
      tokens.insert(tokens.end(),
                    {sign * std::nextafter(tie, 0.0F), sign * tie,
                     sign * std::nextafter(tie, 448.0F), sign * high});
      stored.insert(stored.end(), {sign * low, sign * value_of(code + code % 2),
                                   sign * high, sign * high});
    }
  }
  Given given("write_cache");
  given.In("slots", kI64, {1}, Numbers{0.0});
  for (const std::string side : {"key", "value"}) {
    given.In(side, kF32, {1, 8, 128}, tokens)
        .Out(side + "_cache", kFp8, {1, 1, 8, 128});
  }
  ExpectValues(given, {{"key_cache", stored}, {"value_cache", stored}});
}

TEST_P(KnownValuesTest, HugeWeightsOfRotatedHeadsStayFinite) {
  const Shape heads = {1, 2, 1, 128};
  Given given("qk_norm_rotary");
  given.In("cos", kBF16, {1, 1, 128}, Numbers{1.0})
      .In("sin", kBF16, {1, 1, 128}, Numbers{0.0})
      .In("q_weight", kBF16, {128}, Numbers{1.0})
      .In("k_weight", kBF16, {128}, Numbers{0x1p120});
  for (const std::string side : {"query", "key"})
    given.In(side, kBF16, heads, {1, -1}).Out(side + "_out", kBF16, heads);
  ExpectValues(given,
               {{"query_out", {1, -1}}, {"key_out", {0x1p120, -0x1p120}}});
}

INSTANTIATE_TEST_SUITE_P(, KnownValuesTest, ::testing::ValuesIn(kProviders),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace treadle::selftest
