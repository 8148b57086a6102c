// Providers of rms_norm that only sign their output, so that a test can see
// which one ran.
#ifndef TREADLE_TESTS_CPP_CORE_FAKES_H_
#define TREADLE_TESTS_CPP_CORE_FAKES_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "treadle/treadle.hpp"

namespace treadle::test {

using ::testing::AllOf;
using ::testing::HasSubstr;

// What a call's width asks of the fakes.
enum Width : int64_t {
  kAllTuned = 1,
  kOwnIsSlow,
  kAllSlow,
  kOwnRefuses,
  kOnlyPlainAccepts,
  kAllRefuse,
  kOwnFails,
  kNeedsWorkspace,
};
inline constexpr size_t kFakeWorkspace = 1000;

struct Fake {
  const char* name;
  const char* vendor;
  treadle_provider_kind kind;
};

// In the default order. The library of "absent" is missing.
inline constexpr Fake kFakes[] = {{"own", nullptr, TREADLE_KIND_NATIVE},
                                  {"absent", "gone", TREADLE_KIND_VENDOR},
                                  {"acme_blas", "acme", TREADLE_KIND_VENDOR},
                                  {"zeta_dnn", "zeta", TREADLE_KIND_VENDOR},
                                  {"made", nullptr, TREADLE_KIND_GENERATED},
                                  {"plain", nullptr, TREADLE_KIND_REFERENCE}};

template <size_t kIndex>
void FakeAccepts(const Context* /*context*/, const void* args,
                 treadle_acceptance* answer) {
  const int64_t width = static_cast<const RmsNormArgs*>(args)->x->shape[0];
  const bool own = kIndex == 0;
  const bool plain = kFakes[kIndex].kind == TREADLE_KIND_REFERENCE;
  answer->fit = TREADLE_FIT_TUNED;
  if (width == kAllSlow || (own && width == kOwnIsSlow)) {
    answer->fit = TREADLE_FIT_SLOW;
    answer->reason = "an awkward width";
  }
  if (width == kAllRefuse || (own && width == kOwnRefuses) ||
      (!plain && width == kOnlyPlainAccepts)) {
    answer->fit = TREADLE_FIT_NO;
    answer->reason = "the wrong width";
  }
  if (width == kNeedsWorkspace) answer->workspace_size = kFakeWorkspace;
}

template <size_t kIndex>
treadle_status FakeRun(const Context* context, const void* args) {
  const treadle_tensor& out = *static_cast<const RmsNormArgs*>(args)->out;
  if (kIndex == 0 && out.shape[0] == kOwnFails) {
    return treadle_fail(TREADLE_DEVICE_ERROR, "the chip is on fire");
  }
  if (out.shape[0] == kNeedsWorkspace) {
    if (reinterpret_cast<uintptr_t>(context->workspace) % 256 != 0) {
      return treadle_fail(TREADLE_INTERNAL_ERROR, "an unaligned workspace");
    }
    std::fill_n(static_cast<char*>(context->workspace), kFakeWorkspace, 1);
  }
  *static_cast<float*>(out.data) = kIndex;
  return TREADLE_OK;
}

template <size_t kIndex>
inline constexpr treadle_provider kFakeProvider = {
    .op = "rms_norm",
    .name = kFakes[kIndex].name,
    .vendor = kFakes[kIndex].vendor,
    .kind = kFakes[kIndex].kind,
    .args_size = sizeof(RmsNormArgs),
    .unavailable =
        [] { return kIndex == 1 ? "libgone.so is missing" : nullptr; },
    .accepts = FakeAccepts<kIndex>,
    .run = FakeRun<kIndex>};

// Out of order, which the kinds must put right.
inline constexpr const treadle_provider* kFakeProviders[] = {
    &kFakeProvider<5>, &kFakeProvider<1>, &kFakeProvider<4>,
    &kFakeProvider<2>, &kFakeProvider<0>, &kFakeProvider<3>};
inline constexpr treadle_plugin kFakePlugin = {
    .provider_count = std::size(kFakeProviders), .providers = kFakeProviders};

struct NormCall {
  explicit NormCall(int64_t width = kAllTuned)
      : x(x_data.data(), DataType::kFloat32, {width}),
        out(out_data.data(), DataType::kFloat32, {width}) {}
  NormCall(const NormCall&) = delete;

  // The name of the provider that ran, or the error.
  std::string Run(const Context& context = {}) {
    const Status status = RmsNorm(context, args);
    return status.ok() ? kFakes[static_cast<int>(out_data[0])].name
                       : status.message();
  }
  bool untouched() const { return out_data[0] == -1; }

  std::array<float, 8> x_data = {};
  std::array<float, 8> out_data = {-1};
  Tensor x, out;
  RmsNormArgs args{.x = &x, .out = &out};
};

inline const Policy* PolicyOf(const PolicyOptions& options) {
  const Policy* policy = nullptr;
  EXPECT_EQ(treadle_policy_get(&options, &policy), TREADLE_OK)
      << treadle_last_error();
  return policy;
}

inline std::string Served(const PolicyOptions& options,
                          int64_t width = kAllTuned) {
  return NormCall(width).Run({.policy = PolicyOf(options)});
}

class FakesTest : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(treadle_add_plugin(&kFakePlugin), TREADLE_OK)
        << treadle_last_error();
  }
  void TearDown() override { treadle_set_policy(nullptr); }
};

}  // namespace treadle::test

#endif  // TREADLE_TESTS_CPP_CORE_FAKES_H_
