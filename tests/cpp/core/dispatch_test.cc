// What happens between the checks and a provider, on one thread and on many.
#include <atomic>
#include <deque>
#include <functional>
#include <latch>
#include <set>
#include <thread>

#include "cpp/core/fakes.h"

namespace treadle::test {
namespace {

using DispatchTest = FakesTest;

TEST_F(DispatchTest, NothingFallsBackOnceAProviderHasRun) {
  NormCall call(kOwnFails);
  const Status status = RmsNorm({}, call.args);
  EXPECT_EQ(status.code(), TREADLE_DEVICE_ERROR);
  EXPECT_THAT(status.message(), AllOf(HasSubstr("rms_norm"), HasSubstr("own"),
                                      HasSubstr("the chip is on fire")));
  EXPECT_TRUE(call.untouched());
}

TEST_F(DispatchTest, ValidCallThatNobodyServesIsUnsupported) {
  const NormCall call(kAllRefuse);
  EXPECT_EQ(RmsNorm({}, call.args).code(), TREADLE_UNSUPPORTED);
}

TEST_F(DispatchTest, WorkspaceMayHaveAnyAlignmentAndIsNeverOverrun) {
  NormCall call(kNeedsWorkspace);
  size_t size = 0;
  ASSERT_TRUE(WorkspaceSize({}, call.args, &size).ok());
  for (size_t skip = 0; skip < 256; ++skip) {
    std::vector<char> memory(size + 512);
    ASSERT_EQ(call.Run({.workspace = &memory[skip], .workspace_size = size}),
              "own");
    ASSERT_EQ(std::count(&memory[skip], &memory[skip + size], 1),
              kFakeWorkspace);
  }
}

TEST_F(DispatchTest, ShortWorkspaceIsAnErrorAndNoFallback) {
  NormCall call(kNeedsWorkspace);
  std::vector<char> memory(kFakeWorkspace - 1);
  for (const Context& context :
       {Context{},
        {.workspace_size = 1 << 20},
        {.workspace = memory.data(), .workspace_size = memory.size()}}) {
    EXPECT_EQ(RmsNorm(context, call.args).code(), TREADLE_WORKSPACE_TOO_SMALL);
  }
  EXPECT_TRUE(call.untouched());
}

TEST_F(DispatchTest, EmptyCallNeverReachesRun) {
  NormCall call(0);
  EXPECT_TRUE(RmsNorm({}, call.args).ok());
  EXPECT_TRUE(call.untouched());
}

void OnThreads(int count, const std::function<void(int)>& body) {
  std::latch start(count);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) {
    threads.emplace_back([&, i] {
      start.arrive_and_wait();
      body(i);
    });
  }
}

TEST_F(DispatchTest, PolicyMayChangeWhileOtherThreadsCall) {
  constexpr int kCallers = 4;
  const char* const choices[] = {"own", "made", "plain"};
  std::atomic<int> callers_left = kCallers;
  OnThreads(kCallers + 1, [&](int thread) {
    for (size_t i = 0; thread == kCallers && callers_left > 0; ++i) {
      EXPECT_TRUE(SetPolicy({.prefer = choices[i % 3]}).ok());
      treadle_reset_call_counts();
    }
    if (thread == kCallers) return;
    std::set<std::string> seen;
    for (int i = 0; i < 3000; ++i) {
      seen.insert(NormCall().Run());
      if (i % 100 != 0) continue;
      const ScopedPolicy own({.prefer = "zeta_dnn"});
      EXPECT_EQ(NormCall().Run(), "zeta_dnn");
      std::this_thread::yield();
    }
    EXPECT_THAT(seen, ::testing::IsSubsetOf(choices));
    --callers_left;
  });
}

TEST_F(DispatchTest, PluginsMayBeAddedWhileOtherThreadsCall) {
  struct Late {
    std::string name;
    treadle_provider provider = kFakeProvider<0>;
    const treadle_provider* pointer = &provider;
    treadle_plugin plugin{.provider_count = 1, .providers = &pointer};
  };
  static auto* const added = new std::deque<Late>;
  std::atomic<bool> adding = true;
  OnThreads(4, [&](int thread) {
    while (thread > 0 && adding) ASSERT_EQ(NormCall().Run(), "own");
    if (thread > 0) return;
    for (int i = 0; i < 10; ++i) {
      Late& late = added->emplace_back();
      late.name = "late" + std::to_string(added->size());
      late.provider.name = late.name.c_str();
      late.provider.device_type = TREADLE_DEVICE_ASCEND;
      EXPECT_EQ(treadle_add_plugin(&late.plugin), TREADLE_OK);
      EXPECT_EQ(NormCall().Run(), "own");
    }
    adding = false;
  });
}

TEST_F(DispatchTest, EachThreadHasItsOwnLastError) {
  OnThreads(4, [](int thread) {
    const std::string name = "nobody" + std::to_string(thread);
    for (int i = 0; i < 200; ++i) {
      ASSERT_THAT(NormCall().Run({.provider = name.c_str()}), HasSubstr(name));
    }
  });
}

}  // namespace
}  // namespace treadle::test
