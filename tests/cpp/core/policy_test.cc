// Which provider a policy chooses, and what it says of the others.
#include <algorithm>
#include <cctype>
#include <map>
#include <thread>

#include "cpp/core/fakes.h"
#include "selftest/numbers.h"

namespace treadle::test {
namespace {

using PolicyTest = FakesTest;
using Names = std::vector<std::string>;

Names Available(const PolicyOptions& options) {
  const Context context{.policy = PolicyOf(options)};
  Names names;
  const auto collect = [](void* state, const treadle_provider_report* report) {
    if (report->verdict != TREADLE_VERDICT_AVAILABLE) return;
    static_cast<Names*>(state)->emplace_back(report->provider);
  };
  EXPECT_EQ(treadle_providers(treadle_operator_find("rms_norm"), &context,
                              TREADLE_DEVICE_CPU, collect, &names),
            TREADLE_OK);
  return names;
}

std::string Rejection(const PolicyOptions& options) {
  const Policy* policy = nullptr;
  const Status status(treadle_policy_get(&options, &policy));
  EXPECT_EQ(status.code(), TREADLE_INVALID_ARGUMENT);
  EXPECT_EQ(policy, nullptr);
  return status.message();
}

TEST_F(PolicyTest, DefaultOrderIsNativeVendorGeneratedReference) {
  EXPECT_EQ(Available({}),
            (Names{"own", "acme_blas", "zeta_dnn", "made", "plain"}));
}

TEST_F(PolicyTest, FirstTunedProviderRunsElseFirstSlowOne) {
  EXPECT_EQ(Served({}), "own");
  EXPECT_EQ(Served({}, kOwnIsSlow), "acme_blas");
  EXPECT_EQ(Served({}, kAllSlow), "own");
  EXPECT_EQ(Served({}, kOwnRefuses), "acme_blas");
  EXPECT_EQ(Served({}, kOnlyPlainAccepts), "plain");
}

TEST_F(PolicyTest, UsersOrderIgnoresSlowness) {
  EXPECT_EQ(Served({.prefer = "native"}, kOwnIsSlow), "own");
  EXPECT_EQ(Served({.per_op = "rms_norm=own|made"}, kOwnIsSlow), "own");
  EXPECT_EQ(Served({.prefer = "reference"}), "plain");
}

TEST_F(PolicyTest, PreferTakesAKindAProviderOrAVendor) {
  EXPECT_EQ(Served({.prefer = "vendor"}), "acme_blas");
  EXPECT_EQ(Served({.prefer = "zeta_dnn"}), "zeta_dnn");
  EXPECT_EQ(Served({.prefer = " Vendor : ZETA "}), "zeta_dnn");
  EXPECT_EQ(Available({.prefer = "generated"}),
            (Names{"made", "own", "acme_blas", "zeta_dnn", "plain"}));
  EXPECT_EQ(Served({.prefer = "vendor:gone"}), "own");
}

TEST_F(PolicyTest, OperatorsOwnListReplacesTheOrder) {
  EXPECT_EQ(Available({.prefer = "vendor", .per_op = "rms_norm=plain|native"}),
            (Names{"plain", "own"}));
  EXPECT_EQ(Served({.per_op = "linear=reference"}), "own");
  EXPECT_THAT(Served({.per_op = "rms_norm=own"}, kOwnRefuses),
              AllOf(HasSubstr("the wrong width"), HasSubstr("does not list")));
}

TEST_F(PolicyTest, DenyBeatsAllowAndBothBeatOrders) {
  EXPECT_EQ(Available({.allow_vendors = "zeta"}),
            (Names{"own", "zeta_dnn", "made", "plain"}));
  EXPECT_EQ(Available({.allow_vendors = "acme, zeta", .deny_vendors = "ZETA"}),
            (Names{"own", "acme_blas", "made", "plain"}));
  EXPECT_EQ(Served({.prefer = "acme_blas", .deny_vendors = "acme"}), "own");
  EXPECT_EQ(Served({.per_op = "rms_norm=vendor", .deny_vendors = "acme"}),
            "zeta_dnn");
}

TEST_F(PolicyTest, StrictMakesTheFirstChoicesRefusalAnError) {
  EXPECT_EQ(Served({.strict = 1}), "own");
  EXPECT_EQ(Served({.prefer = "vendor", .strict = 1}), "acme_blas");
  NormCall call(kOwnRefuses);
  EXPECT_THAT(call.Run({.policy = PolicyOf({.strict = 1})}),
              AllOf(HasSubstr("the wrong width"), HasSubstr("strict")));
  EXPECT_TRUE(call.untouched());
  EXPECT_THAT(Served({.per_op = "rms_norm=absent|own", .strict = 1}),
              HasSubstr("libgone.so is missing"));
}

TEST_F(PolicyTest, ForcedProviderOverridesThePolicyOrFailsWithItsReason) {
  EXPECT_EQ(NormCall().Run({.provider = "acme_blas",
                            .policy = PolicyOf({.deny_vendors = "acme"})}),
            "acme_blas");
  EXPECT_THAT(NormCall(kOwnRefuses).Run({.provider = "own"}),
              HasSubstr("the wrong width"));
  EXPECT_THAT(NormCall().Run({.provider = "absent"}), HasSubstr("libgone.so"));
  EXPECT_THAT(NormCall().Run({.provider = "nobody"}),
              AllOf(HasSubstr("nobody"), HasSubstr("acme_blas")));
}

TEST_F(PolicyTest, CallBeatsThreadBeatsProcess) {
  ASSERT_TRUE(SetPolicy({.prefer = "made"}).ok());
  {
    const ScopedPolicy outer({.prefer = "plain"});
    {
      const ScopedPolicy inner({.prefer = "vendor"});
      EXPECT_EQ(NormCall().Run(), "acme_blas");
      EXPECT_EQ(Served({.prefer = "zeta_dnn"}), "zeta_dnn");
      std::thread([] { EXPECT_EQ(NormCall().Run(), "made"); }).join();
    }
    const ScopedPolicy wrong({.prefer = "nobody"});
    EXPECT_FALSE(wrong.status().ok());
    EXPECT_EQ(NormCall().Run(), "plain");
  }
  EXPECT_FALSE(SetPolicy({.prefer = "nobody"}).ok());
  EXPECT_EQ(NormCall().Run(), "made");
  treadle_set_policy(nullptr);
  EXPECT_EQ(NormCall().Run(), "own");
}

TEST_F(PolicyTest, UnknownNamesAreErrorsThatListTheKnownOnes) {
  EXPECT_THAT(
      Rejection({.prefer = "fast"}),
      AllOf(HasSubstr("'fast'"), HasSubstr("generated"), HasSubstr("cublas")));
  EXPECT_THAT(Rejection({.per_op = "layer_norm=native"}),
              AllOf(HasSubstr("layer_norm"), HasSubstr("causal_softmax")));
  for (const PolicyOptions& options : {PolicyOptions{.prefer = "vendor:amd"},
                                       {.per_op = "gemm=vendor:amd"},
                                       {.allow_vendors = "amd"},
                                       {.deny_vendors = "intel,amd"}}) {
    EXPECT_THAT(Rejection(options),
                AllOf(HasSubstr("'amd'"), HasSubstr("nvidia")));
  }
  for (const char* malformed : {"gemm", "gemm=", "=native", "gemm=native=own",
                                "gemm=native|", "gemm=own;gemm=plain"}) {
    EXPECT_THAT(Rejection({.per_op = malformed}), HasSubstr("per_op"));
  }
}

TEST_F(PolicyTest, ExplainGivesEveryVerdictAndRunsNothing) {
  const NormCall call(kOwnRefuses);
  std::vector<ProviderVerdict> verdicts;
  ASSERT_TRUE(Explain({.policy = PolicyOf({.deny_vendors = "acme"})}, call.args,
                      &verdicts)
                  .ok());
  std::map<std::string, std::string> said;
  for (const ProviderVerdict& v : verdicts) {
    said[v.provider] = treadle_verdict_name(v.verdict) + (": " + v.reason);
  }
  EXPECT_THAT(said["native"], HasSubstr("not built: "));
  EXPECT_EQ(said["own"], "refused: the wrong width");
  EXPECT_EQ(said["absent"], "unavailable: libgone.so is missing");
  EXPECT_THAT(said["acme_blas"], HasSubstr("denied: deny_vendors"));
  EXPECT_THAT(said["zeta_dnn"], HasSubstr("chosen: "));
  EXPECT_THAT(said["made"], HasSubstr("available: "));
  EXPECT_TRUE(call.untouched());
}

TEST_F(PolicyTest, CountsTheCallsThatEachProviderServed) {
  using Counts = std::map<std::string, uint64_t>;
  treadle_reset_call_counts();
  for (const Width width : {kAllTuned, kAllTuned, kOwnRefuses, kAllRefuse}) {
    NormCall(width).Run();
  }
  Counts counts;
  const auto collect = [](void* state, const char* op, int32_t,
                          const char* provider, uint64_t calls) {
    (*static_cast<Counts*>(state))[std::string(op) + "/" + provider] = calls;
  };
  ASSERT_EQ(treadle_call_counts(collect, &counts), TREADLE_OK);
  EXPECT_EQ(counts, (Counts{{"rms_norm/own", 2}, {"rms_norm/acme_blas", 1}}));
}

// Random lists, however they are spelt, give the order that a plain model does.
TEST_F(PolicyTest, PerOpParserAgreesWithAModel) {
  const std::vector<std::pair<std::string, Names>> tokens = {
      {"native", {"own"}},           {"vendor", {"acme_blas", "zeta_dnn"}},
      {"generated", {"made"}},       {"reference", {"plain"}},
      {"vendor:zeta", {"zeta_dnn"}}, {"acme_blas", {"acme_blas"}},
      {"vendor:nvidia", {}},         {"absent", {}}};
  selftest::Random random(1);
  for (int round = 0; round < 300; ++round) {
    std::string rule = "rms_norm=";
    Names expected;
    for (int64_t left = random.Between(1, 4); left > 0; --left) {
      const auto [token, providers] = random.Among(tokens);
      rule.append(token).append(left > 1 ? "|" : "");
      for (const std::string& name : providers) {
        if (std::ranges::count(expected, name) == 0) expected.push_back(name);
      }
    }
    std::string respelt;
    for (const char letter : ";gemm=plain;;" + rule) {
      respelt +=
          random.OneIn(2) ? static_cast<char>(std::toupper(letter)) : letter;
      if (random.OneIn(5)) respelt += random.OneIn(2) ? ' ' : '\t';
    }
    rule += ";gemm=plain";
    ASSERT_EQ(Available({.per_op = respelt.c_str()}), expected) << respelt;
    ASSERT_EQ(PolicyOf({.per_op = respelt.c_str()}),
              PolicyOf({.per_op = rule.c_str()}));
  }
}

}  // namespace
}  // namespace treadle::test
