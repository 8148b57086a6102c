// Shows that the self-test covers the API, and that it fails when it should.
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <set>

#include "cpp/providers/support.h"

namespace treadle::selftest {
namespace {

// Those that none of the quick cases gives, as "operator.member".
std::set<std::string> UnusedMembers(const std::vector<Case>& cases) {
  std::set<std::string> unused;
  for (const std::string& op : AllOperators()) {
    for (size_t i = 0; const treadle_field* field = treadle_operator_field(
                           treadle_operator_find(op.c_str()), i);
         ++i) {
      unused.insert(op + "." + field->name);
    }
  }
  for (const Case& c : cases) {
    if (!c.quick) continue;
    const Call call = Describe(c);
    for (size_t i = 0; const treadle_field* field = treadle_operator_field(
                           treadle_operator_find(c.op.c_str()), i);
         ++i) {
      if (call.Find(field->name) != nullptr || call.Flag(field->name) ||
          call.OriginalOf(field->name) != nullptr) {
        unused.erase(c.op + "." + field->name);
      }
    }
  }
  return unused;
}

TEST(SelftestTest, CasesUseEveryMemberOfEveryOperator) {
  EXPECT_THAT(UnusedMembers(AllCases()), ::testing::IsEmpty());
}

TEST(SelftestTest, RandomCasesUseEveryMemberOfEveryOperator) {
  EXPECT_THAT(UnusedMembers(RandomCases(100 * std::ssize(AllOperators()), 0)),
              ::testing::IsEmpty());
}

TEST(SelftestTest, OracleExpectsEveryElementOfEveryOutput) {
  for (const std::string& op : AllOperators()) {
    for (const Case& c : CasesOfEveryTensor(op)) {
      const Call call = Solved(c);
      for (const auto& array : call.arrays()) {
        EXPECT_EQ(array->expected.size(),
                  IsWritten(call, *array) ? array->count() : 0)
            << c.Name() << ": " << array->field;
      }
    }
  }
}

TEST(SelftestTest, BoundsAreFarNarrowerThanSixteenBits) {
  for (const std::string& op : AllOperators()) {
    const Call call = Solved(SmallCase(op, kF32));
    // These chain three sums, and the terms of each mostly cancel.
    const bool chains = op == "attention_backward" || op == "experts" ||
                        op.starts_with("experts_quantized");
    const double most = chains ? 0x1p-13 : 0x1p-14;
    for (const auto& array : call.arrays()) {
      double size = 0;
      double error = 0;
      for (const Approx& expected : array->expected) {
        if (std::isnan(expected.value)) continue;
        size += std::abs(expected.value);
        error += expected.error;
      }
      EXPECT_LE(error, size * most) << op << ": " << array->field;
    }
  }
}

TEST(SelftestTest, SixteenBitValuesRoundTripAndTiesGoToEven) {
  const auto value = [](uint16_t bits, DataType dtype) {
    return Load(reinterpret_cast<const std::byte*>(&bits), dtype);
  };
  EXPECT_EQ(value(0x3c00, kF16), 1);
  EXPECT_EQ(value(0x8001, kF16), -0x1p-24);
  EXPECT_EQ(Round(65520, kF16), kInfinity);
  for (const DataType dtype : {kF16, kBF16}) {
    for (uint16_t bits = 0; std::isfinite(value(bits + 1, dtype)); ++bits) {
      const double low = value(bits, dtype);
      const double high = value(bits + 1, dtype);
      uint16_t stored = 0;
      Store(-(low + high) / 2, dtype, reinterpret_cast<std::byte*>(&stored));
      ASSERT_EQ(stored, 0x8000 + bits + bits % 2);
      ASSERT_EQ(Round(low + (high - low) * 0.49, dtype), low);
    }
  }
}

enum class Flaw {
  kAbsent,
  kNone,
  kTruncates,
  kSumsInSixteenBits,
  kForgetsEps,
  kSkipsAnElement,
  kOverrunsARow,
  kChangesItsInput,
  kVariesByRun,
  kReadsItsWorkspace,
  kOverrunsItsWorkspace,
  kRefuses,
  kRefusesForAnError,
  kServesOnlyEmptyCalls,
};
Flaw flaw = Flaw::kAbsent;

// rms_norm of dense bf16 rows with no weight, in f32.
treadle_status RunFlawedNorm(const Context* context, const void* args) {
  const auto& a = *static_cast<const RmsNormArgs*>(args);
  const int64_t width = a.x->shape[1];
  auto* const x = static_cast<std::byte*>(a.x->data);
  auto* const out = static_cast<std::byte*>(a.out->data);
  float sum = flaw == Flaw::kReadsItsWorkspace
                  ? *static_cast<float*>(context->workspace) * 0
                  : 0;
  for (int64_t i = 0; i < width; ++i) {
    sum += static_cast<float>(std::pow(Load(x + 2 * i, kBF16), 2));
    if (flaw == Flaw::kSumsInSixteenBits)
      sum = static_cast<float>(Round(sum, kF16));
  }
  const auto eps = static_cast<float>(flaw == Flaw::kForgetsEps ? 0 : a.eps);
  const float r = 1 / std::sqrt(sum / static_cast<float>(width) + eps);
  for (int64_t i = flaw == Flaw::kSkipsAnElement ? 1 : 0; i < width; ++i) {
    const float y = static_cast<float>(Load(x + 2 * i, kBF16)) * r;
    const uint32_t kept = flaw == Flaw::kTruncates ? 0xffff0000 : 0xffffffff;
    Store(std::bit_cast<float>(std::bit_cast<uint32_t>(y) & kept), kBF16,
          out + 2 * i);
  }
  // One ulp of rstd is within the bound, so only a second run shows it.
  static int runs = 0;
  *static_cast<float*>(a.rstd_out->data) =
      flaw == Flaw::kVariesByRun && ++runs % 2 == 0 ? std::nextafter(r, 0.0F)
                                                    : r;
  if (flaw == Flaw::kOverrunsARow) Store(0, kBF16, out + 2 * width);
  if (flaw == Flaw::kChangesItsInput) Store(0, kBF16, x);
  if (flaw == Flaw::kOverrunsItsWorkspace)
    static_cast<char*>(context->workspace)[4] = 0;
  return TREADLE_OK;
}

void AcceptFlawedNorm(const Context* /*context*/, const void* args,
                      treadle_acceptance* answer) {
  const bool is_empty = static_cast<const RmsNormArgs*>(args)->x->shape[0] == 0;
  if (flaw == Flaw::kRefusesForAnError) {
    answer->reason = "error: its library failed";
  } else if (flaw != Flaw::kAbsent && flaw != Flaw::kRefuses &&
             (flaw != Flaw::kServesOnlyEmptyCalls || is_empty)) {
    *answer = {.fit = TREADLE_FIT_SLOW, .workspace_size = 4};
  }
}

// What the runner prints of a provider with a flaw.
std::string VerdictOn(Flaw chosen, void (Runner::*require)() =
                                       &Runner::RequireEachProviderToServe) {
  static const treadle_provider provider{.op = "rms_norm",
                                         .name = "flawed",
                                         .kind = TREADLE_KIND_REFERENCE,
                                         .args_size = sizeof(RmsNormArgs),
                                         .accepts = AcceptFlawedNorm,
                                         .run = RunFlawedNorm};
  static const treadle_provider* const providers[] = {&provider};
  static const treadle_plugin plugin{.provider_count = 1,
                                     .providers = providers};
  EXPECT_EQ(treadle_add_plugin(&plugin), TREADLE_OK);
  char text[1024] = "";
  std::FILE* log = fmemopen(text, sizeof(text) - 1, "w");
  Runner runner({.device = {}, .providers = {"flawed"}, .log = log});
  flaw = chosen;
  runner.Run({"rms_norm",
              {1, 512},
              kBF16,
              Layout::kDense,
              chosen == Flaw::kForgetsEps ? "no_weight rstd small"
                                          : "no_weight rstd"});
  if (chosen == Flaw::kServesOnlyEmptyCalls) {
    runner.Run({"rms_norm", {0, 512}, kBF16});
    EXPECT_EQ(runner.Total().served, 1);
  }
  (runner.*require)();
  flaw = Flaw::kAbsent;
  std::fclose(log);
  EXPECT_EQ(runner.Total().failed, chosen == Flaw::kNone ? 0 : 1);
  return text;
}

TEST(SelftestTest, CatchesEachKindOfFlaw) {
  EXPECT_EQ(VerdictOn(Flaw::kNone), "");
  for (const Flaw wrong :
       {Flaw::kTruncates, Flaw::kSumsInSixteenBits, Flaw::kForgetsEps}) {
    EXPECT_THAT(VerdictOn(wrong), HasSubstr("not the bf16 rounding"));
  }
  EXPECT_THAT(VerdictOn(Flaw::kSkipsAnElement), HasSubstr("out[0,0] is nan"));
  EXPECT_THAT(VerdictOn(Flaw::kReadsItsWorkspace),
              HasSubstr("512 of 512 wrong"));
#ifndef __SANITIZE_ADDRESS__  // It would stop the program at the write.
  EXPECT_THAT(VerdictOn(Flaw::kOverrunsARow),
              HasSubstr("byte 1024 of the buffer of out"));
#endif
  EXPECT_THAT(VerdictOn(Flaw::kChangesItsInput),
              HasSubstr("of the buffer of x"));
  EXPECT_THAT(VerdictOn(Flaw::kVariesByRun),
              HasSubstr("a second run gave other bits"));
  EXPECT_THAT(VerdictOn(Flaw::kOverrunsItsWorkspace),
              HasSubstr("outside its workspace"));
  EXPECT_THAT(VerdictOn(Flaw::kRefuses), HasSubstr("refused every one"));
  EXPECT_THAT(VerdictOn(Flaw::kRefusesForAnError),
              HasSubstr("rstd: error: its library failed"));
}

// What the self-test finds when a call is made with one argument wrong.
std::string FaultOf(const Case& c, std::string_view field,
                    double (*spoil)(double)) {
  const Call right = Solved(c);
  Call wrong = Describe(c);
  if (Array* array = wrong.Find(field)) {
    array->fill = [&](int64_t i) { return spoil(right[field].values[i]); };
  } else {
    wrong.Set(field, spoil(right.Scalar(field)));
  }
  // Its other inputs, and what it must write, are those of the right call.
  for (const auto& array : wrong.arrays()) {
    const Array& model = right[array->field];
    array->expected = model.expected;
    if (!array->prepare && array->field != "lse") continue;
    array->prepare = nullptr;
    if (array->fill) array->fill = [&](int64_t i) { return model.values[i]; };
  }
  wrong.Materialize();
  Execution execution(wrong, {});
  EXPECT_EQ(execution.Run().message(), "");
  return execution.FindFault();
}

// The bound allows for weights in bf16, which must hide none of these.
TEST(SelftestTest, CatchesFlawsOfAttention) {
  const char* options = "window softcap sinks fewest_outputs";
  const Shape shape = {1, 8, 400, 1, 2, 64, 64};
  const Case cases[] = {
      {"attention", shape, kBF16, Layout::kDense, options},
      {"attention_backward", shape, kBF16, Layout::kDense, options},
      {"paged_attention", Join(shape, {16}), kBF16, Layout::kDense, options}};
  for (const Case& c : cases) {
    SCOPED_TRACE(c.Name());
    EXPECT_EQ(FaultOf(c, "window", [](double keys) { return keys; }), "");
    EXPECT_THAT(FaultOf(c, "window", [](double keys) { return keys - 1; }),
                HasSubstr("not the bf16 rounding"));
    EXPECT_THAT(FaultOf(c, "softcap", [](double cap) { return cap * 1.1; }),
                HasSubstr("not the bf16 rounding"));
    if (c.op == "attention_backward") continue;
    EXPECT_THAT(FaultOf(c, "sinks", [](double x) { return x + std::log(2); }),
                HasSubstr("not the bf16 rounding"));
  }
}

Case ChunkedDeltaRule(const char* op, const char* options) {
  return {op, {2, 70, 1, 1, 128, 128}, kBF16, Layout::kDense, options};
}

// The bound allows for chunked products in bf16, which must hide none of these.
TEST(SelftestTest, CatchesFlawsOfTheDeltaRule) {
  for (const char* op : {"gated_delta_rule", "gated_delta_rule_backward"}) {
    SCOPED_TRACE(op);
    // With no state among the outputs, a flaw must show in the tokens' rows.
    const Case c = ChunkedDeltaRule(op, "packed normalize_qk fewest_outputs");
    const auto is_caught = HasSubstr("not the bf16 rounding");
    EXPECT_EQ(FaultOf(c, "beta", [](double x) { return x; }), "");
    EXPECT_THAT(FaultOf(c, "beta", [](double x) { return x * 1.05; }),
                is_caught);
    EXPECT_THAT(FaultOf(c, "log_decay", [](double) { return 0.0; }), is_caught);
    EXPECT_THAT(FaultOf(c, "log_decay", [](double x) { return x * 1.05; }),
                is_caught);
    // The first sequence's state goes on through the second.
    EXPECT_THAT(
        FaultOf(c, "starts", [](double x) { return x == 70 ? 105 : x; }),
        is_caught);
  }
}

TEST(SelftestTest, CatchesFivePercentInAnyResultOfTheDeltaRule) {
  for (const char* op : {"gated_delta_rule", "gated_delta_rule_backward"}) {
    const Call call = Solved(ChunkedDeltaRule(op, "normalize_qk state"));
    Execution execution(call, {});
    ASSERT_EQ(execution.Run().message(), "");
    ASSERT_EQ(execution.FindFault(), "");
    for (const auto& array : call.arrays()) {
      if (!IsWritten(call, *array)) continue;
      const std::vector<Approx> right = array->expected;
      for (Approx& each : array->expected) each.value *= 1.05;
      EXPECT_THAT(execution.FindFault(), HasSubstr(array->field + "["));
      array->expected = right;
    }
  }
}

TEST(SelftestTest, AnEmptyCaseDoesNotShowThatAnythingWorks) {
  EXPECT_THAT(VerdictOn(Flaw::kServesOnlyEmptyCalls),
              HasSubstr("refused every one that has elements"));
  const auto each_operator = &Runner::RequireEachOperatorToBeServed;
  EXPECT_THAT(VerdictOn(Flaw::kServesOnlyEmptyCalls, each_operator),
              HasSubstr("rms_norm: no provider served a case"));
  EXPECT_EQ(VerdictOn(Flaw::kNone, each_operator), "");
}

TEST(SelftestTest, ADeviceThatServesNothingFails) {
  const auto some_case = &Runner::RequireSomeCaseToBeServed;
  EXPECT_THAT(VerdictOn(Flaw::kRefuses, some_case),
              HasSubstr("the device served none"));
  EXPECT_EQ(VerdictOn(Flaw::kNone, some_case), "");
}

}  // namespace
}  // namespace treadle::selftest
