// What the shared case list cannot see of the vendor's providers: streams,
// devices, failures, and which of CANN's operators serve a call.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "ascend/arena.h"
#include "backends/ascend/chip.h"

namespace treadle {
namespace {

using Values = std::vector<double>;

constexpr Context kAclnn{.provider = "aclnn"};
constexpr bool kIs910 = std::string_view(ascend::kTarget) == "Ascend910";

std::vector<const char*> RotaryProviders() {
  if (kIs910) return {"aclnn", "aclnn_cache", "atb"};
  return {"aclnn", "aclnn_cache"};
}

void ExpectFailure(const Status& status, treadle_status code,
                   const char* text) {
  EXPECT_EQ(status.code(), code);
  EXPECT_NE(status.message().find(text), std::string::npos) << status.message();
}

// A quarter turn, in place, of ones whose key is a slice of a wider tensor.
struct Rotation {
  explicit Rotation(Arena& arena, const Values& at = {0, 1},
                    DataType dtype = kBF16)
      : positions(arena.Filled(kI64, {std::ssize(at)}, at)),
        query(arena.Filled(dtype, {std::ssize(at), 2, 32}, {1})),
        key(arena.Filled(dtype, {std::ssize(at), 3, 32}, {1}).Slice(1, 1, 1)) {
    Values row(32, 0);
    std::fill(row.begin() + 16, row.end(), 1);
    table = arena.Filled(dtype, {2, 32}, row);
  }

  RotaryEmbeddingArgs args() const {
    return {.positions = &positions,
            .query = &query,
            .key = &key,
            .cos_sin_cache = &table,
            .query_out = &query,
            .key_out = &key,
            .head_size = 32};
  }

  Tensor positions, query, key, table;
};

using Vendor = StandInTest;

TEST_F(Vendor, ComesFirstByDefault) {
  Arena arena;
  const Tensor x = arena.Random(kBF16, {2, 64}), out = arena.EmptyLike(x);
  const Tensor weight = arena.Random(kBF16, {64});
  arena.Run(RmsNormArgs{.x = &x, .weight = &weight, .out = &out});
  EXPECT_STREQ(StandInTakeLaunches(), "aclnnRmsNorm ");
}

TEST_F(Vendor, GemmaNormUsesItsTargetsOperatorAndAddsOneInF32) {
  Arena arena;
  // In bf16, 1 + 2^-8 would be 1, and the second result 1.3359375.
  const Tensor x = arena.Filled(kBF16, {1, 2}, {1, 3});
  const Tensor weight = arena.Filled(kBF16, {2}, {0, 0x1p-8 - 0x1p-16});
  const Tensor out = arena.EmptyLike(x), rstd = arena.Empty(kF32, {1, 1});
  arena.Run(
      GemmaRmsNormArgs{
          .x = &x, .weight = &weight, .out = &out, .rstd_out = &rstd, .eps = 0},
      kAclnn);
  EXPECT_STREQ(StandInTakeLaunches(),
               kIs910 ? "aclnnGemmaRmsNorm "
                      : "aclnnInplaceCopy aclnnAdds aclnnRmsNorm ");
  EXPECT_EQ(arena.Read(out), (Values{0.447265625, 1.34375}));
  EXPECT_NEAR(arena.Read(rstd)[0], 1 / std::sqrt(5), 1e-7);
}

TEST_F(Vendor, PlainCallsAreOneLaunch) {
  Arena arena;
  const Tensor x = arena.Random(kF16, {2, 3, 64}),
               weight = arena.Random(kF16, {32, 64});
  const Tensor bias = arena.Random(kF16, {32}),
               out = arena.Empty(kF16, {2, 3, 32});
  arena.Run(LinearArgs{.x = &x, .weight = &weight, .out = &out}, kAclnn);
  arena.Run(LinearArgs{.x = &x, .weight = &weight, .bias = &bias, .out = &out},
            kAclnn);
  arena.Run(SiluAndMulArgs{.x = &x, .out = &out}, kAclnn);
  EXPECT_STREQ(StandInTakeLaunches(), "aclnnMatmul aclnnAddmm aclnnSwiGlu ");
}

TEST_F(Vendor, RunsOnTheCallersStreamAndNeverWaits) {
  for (const char* provider : RotaryProviders()) {
    SCOPED_TRACE(provider);
    Arena arena;
    const Rotation rotation(arena);
    void* stream = nullptr;
    ASSERT_EQ(treadle_stream_create(TREADLE_DEVICE_ASCEND, 0, &stream),
              TREADLE_OK);
    arena.Run(rotation.args(), {.stream = stream, .provider = provider});
    const size_t one_call = StandInPendingTasks();
    arena.Run(rotation.args(), {.stream = stream, .provider = provider});
    EXPECT_GT(one_call, 0);
    EXPECT_EQ(StandInPendingTasks(), 2 * one_call);
    EXPECT_EQ(treadle_graph_begin(TREADLE_DEVICE_ASCEND, 0, stream),
              TREADLE_UNSUPPORTED);
    EXPECT_EQ(treadle_stream_destroy(TREADLE_DEVICE_ASCEND, 0, stream),
              TREADLE_OK);
    EXPECT_EQ(StandInPendingTasks(), 0);
    EXPECT_EQ(arena.Read(rotation.query), Values(128, -1));
  }
}

TEST_F(Vendor, UsesTheTensorsDeviceAndRestoresTheCurrentOne) {
  ASSERT_EQ(aclrtSetDevice(0), 0);
  for (const char* provider : RotaryProviders()) {
    Arena arena({DeviceType::kAscend, 1});
    const Rotation rotation(arena);
    arena.Run(rotation.args(), {.provider = provider});
    int32_t current = -1;
    aclrtGetDevice(&current);
    EXPECT_EQ(current, 0) << provider;
    EXPECT_EQ(arena.Read(rotation.query)[0], -1) << provider;
  }
}

TEST_F(Vendor, ServesNewThreadsAtOnce) {
  std::vector<std::jthread> threads;
  for (const char* provider : RotaryProviders()) {
    for (const int32_t device : {0, 1}) {
      threads.emplace_back([=] {
        Arena arena({DeviceType::kAscend, device});
        const Rotation rotation(arena);
        for (int turn = 0; turn < 10; ++turn)
          arena.Run(rotation.args(), {.provider = provider});
        EXPECT_EQ(arena.Read(rotation.query), Values(128, -1)) << provider;
      });
    }
  }
}

TEST_F(Vendor, APositionOutsideTheTableGivesNanAndIsNeverRead) {
  for (const char* provider : RotaryProviders()) {
    Arena arena;
    const Rotation rotation(arena, {-1, 1, 2, 0x1p32});
    arena.Run(rotation.args(), {.provider = provider});
    const Values query = arena.Read(rotation.query);
    for (size_t i = 0; i < query.size(); ++i) {
      ASSERT_EQ(std::isnan(query[i]), i / 64 != 1)
          << provider << ", element " << i;
    }
  }
}

// The fixture finds any descriptor or executor that a failure leaves behind.
TEST_F(Vendor, ReportsAFailureOfAnyStepAndLeaksNothing) {
  for (const char* provider : RotaryProviders()) {
    Arena arena;
    const Rotation rotation(arena);
    const Context context{.workspace = arena.Allocate(1 << 16),
                          .workspace_size = 1 << 16,
                          .provider = provider};
    int refusals = 0, errors = 0;
    for (int step = 1;; ++step) {
      StandInFailCall(step);
      const Status status = RotaryEmbedding(context, rotation.args());
      if (StandInFailCall(0) > 0) break;
      ASSERT_FALSE(status.ok()) << provider << ", step " << step;
      if (status.code() == TREADLE_UNSUPPORTED) {
        ++refusals;
        EXPECT_EQ(StandInPendingTasks(), 0);
      } else {
        ++errors;
        ExpectFailure(status, TREADLE_DEVICE_ERROR,
                      "a failure that the test asked for");
      }
    }
    EXPECT_GT(refusals, 0) << provider;
    EXPECT_GT(errors, refusals) << provider;
  }
}

TEST_F(Vendor, ACallPlansEachStepOnceToMeasureAndOnceToLaunch) {
  Arena arena;
  const Tensor x = arena.Random(kF16, {2, 64}),
               out = arena.Empty(kF16, {2, 32});
  const Context context{.workspace = arena.Allocate(1 << 16),
                        .workspace_size = 1 << 16};
  StandInTakePlans();
  ASSERT_TRUE(SiluAndMul(context, {.x = &x, .out = &out}).ok());
  EXPECT_STREQ(StandInTakeLaunches(), "aclnnSwiGlu ");
  EXPECT_EQ(StandInTakePlans(), 2);
}

// Each tensor ends with its allocation, so the stand-in finds a storage that is
// declared too long.
TEST_F(Vendor, ASliceOfKnownMemoryIsDeclaredWithWholeRows) {
  Arena arena;
  const Tensor positions = arena.Filled(kI64, {3}, {0});
  const Tensor table = arena.Filled(kF32, {1, 4}, {0, 0, 1, 1});
  const Tensor query = arena.Filled(kF32, {3, 2, 8}, {1, 2, 3, 4, 5, 6, 7, 8});
  const Tensor out = arena.EmptyLike(query);
  StandInTakeGeneralCopies();
  arena.Run(RotaryEmbeddingArgs{.positions = &positions,
                                .query = &query,
                                .cos_sin_cache = &table,
                                .query_out = &out,
                                .head_size = 8},
            kAclnn);
  Values head = arena.Read(out);
  head.erase(head.begin(), head.end() - 8);
  EXPECT_EQ(head, (Values{-3, -4, 1, 2, 5, 6, 7, 8}));
  EXPECT_EQ(StandInTakeGeneralCopies(), 0);
}

TEST_F(Vendor, TheCallersOwnSliceIsDeclaredNoLongerThanItIs) {
  Arena arena;
  const Tensor x = arena.Filled(kF32, {2, 24}, {2}).Slice(1, 16, 8);
  const Tensor out = arena.Empty(kF32, {2, 8});
  StandInTakeGeneralCopies();
  arena.Run(RmsNormArgs{.x = &x, .out = &out, .eps = 0}, kAclnn);
  EXPECT_EQ(arena.Read(out), Values(16, 1));
  EXPECT_EQ(StandInTakeGeneralCopies(), 1);
}

TEST_F(Vendor, AShortWorkspaceLaunchesNothing) {
  Arena arena;
  const Rotation rotation(arena);
  Context context = kAclnn;
  ASSERT_TRUE(
      WorkspaceSize(context, rotation.args(), &context.workspace_size).ok());
  context.workspace = arena.Allocate(--context.workspace_size);
  EXPECT_EQ(RotaryEmbedding(context, rotation.args()).code(),
            TREADLE_WORKSPACE_TOO_SMALL);
  EXPECT_EQ(StandInPendingTasks(), 0);
}

TEST_F(Vendor, AdamsWorkspaceDoesNotGrowWithTheTensorCount) {
  Arena arena;
  std::vector<Tensor> tensors;
  std::vector<const treadle_tensor*> lists[4];
  tensors.reserve(40);
  for (int i = 0; i < 40; ++i) {
    lists[i % 4].push_back(
        &tensors.emplace_back(arena.Empty(i % 4 < 2 ? kBF16 : kF32, {100})));
  }
  MultiTensorAdamArgs args{.count = 1,
                           .grads = lists[0].data(),
                           .params = lists[1].data(),
                           .exp_avgs = lists[2].data(),
                           .exp_avg_sqs = lists[3].data()};
  size_t one = 0, ten = 0;
  ASSERT_TRUE(WorkspaceSize(kAclnn, args, &one).ok());
  args.count = 10;
  ASSERT_TRUE(WorkspaceSize(kAclnn, args, &ten).ok());
  EXPECT_EQ(one, ten);

  const Tensor skip = arena.Filled(kF32, {1}, {0});
  args.skip = &skip;
  ExpectFailure(arena.Try(args, kAclnn), TREADLE_UNSUPPORTED,
                "cannot read lr or skip");
}

TEST_F(Vendor, RefusalsSayWhy) {
  Arena arena;
  const Tensor one = arena.Filled(kF32, {1, 1}, {1}),
               out = arena.EmptyLike(one);
  const Tensor endless =
      Tensor(one.data, kF32, {1, int64_t{1} << 56}, DeviceOf(one))
          .WithStrides({0, 0});
  ExpectFailure(
      arena.Try(LinearArgs{.x = &endless, .weight = &endless, .out = &out},
                kAclnn),
      TREADLE_UNSUPPORTED, "would be too large");

  const Rotation rotation(arena, {0, 1}, kF32);
  RotaryEmbeddingArgs args = rotation.args();
  args.inverse = 1;
  ExpectFailure(arena.Try(args, {.provider = "aclnn_cache"}),
                TREADLE_UNSUPPORTED, "no inverse");
  ExpectFailure(arena.Try(args, {.provider = "atb"}), TREADLE_UNSUPPORTED,
                kIs910 ? "both be float16" : "out of the stream's order");
  EXPECT_STREQ(StandInTakeLaunches(), "");
}

TEST_F(Vendor, DeviceFunctionsReportTheirErrors) {
  void* data = nullptr;
  EXPECT_EQ(
      treadle_device_allocate(TREADLE_DEVICE_ASCEND, 0, size_t{1} << 40, &data),
      TREADLE_OUT_OF_MEMORY);
  EXPECT_EQ(treadle_device_allocate(TREADLE_DEVICE_ASCEND, 2, 1, &data),
            TREADLE_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace treadle
