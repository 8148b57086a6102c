// How the CPU back end uses threads.
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <thread>

#include "backends/cpu/cgroup.h"
#include "cpp/providers/support.h"

namespace treadle::selftest {
namespace {

// Large enough to be shared among threads.
std::vector<Case> ParallelCases() {
  return {{"add_rms_norm", {150, 1024}, kBF16},
          {"rms_norm_backward", {150, 1024}, kBF16},
          {"silu_and_mul", {150, 1024}, kF32},
          {"causal_softmax", {2, 250, 260}, kF32},
          {"qk_norm_rotary_backward", {1, 100, 8, 4, 128}, kF32},
          {"linear", {1, 900, 512}, kBF16},
          {"linear_quantized_backward", {70, 130, 256}, kF32},
          {"embedding", {150, 1024}, kBF16},
          {"gemm", {70, 130, 200}, kF32},
          {"linear_cross_entropy", {130, 1100, 8}, kF32, Layout::kDense, "raw"},
          {"linear_log_probs", {330, 1100, 8}, kF32},
          {"linear_log_probs_backward", {330, 1100, 8}, kF32},
          {"multi_tensor_adam", {3, 90000}, kBF16},
          {"decode_attention", {1, 2, 2, 800, 64}, kF32},
          {"write_cache", {150, 2, 128, 128, 16}, kBF16}};
}

// A host's pool. It records the most tasks of any one loop.
void RunBackwardsInTurn(void* state, int64_t count,
                        void (*task)(void*, int64_t), void* closure) {
  auto* most = static_cast<int64_t*>(state);
  *most = std::max(*most, count);
  while (count > 0) task(closure, --count);
}

void RunInTurn(void* /*state*/, int64_t count, void (*task)(void*, int64_t),
               void* closure) {
  for (int64_t i = 0; i < count; ++i) task(closure, i);
}

void RunOnNewThreads(void* /*state*/, int64_t count,
                     void (*task)(void*, int64_t), void* closure) {
  std::vector<std::jthread> threads;
  while (count > 0) threads.emplace_back(task, closure, --count);
}

TEST(CpuThreadsTest, HostsPoolMayRunTasksInAnyOrderOnAnyThreads) {
  for (const Case& c : ParallelCases()) {
    SCOPED_TRACE(c.Name());
    const Call call = Solved(c);
    Execution execution(call, {});
    int64_t most_tasks = 0;
    Context context{.provider = "native",
                    .parallel_for = RunBackwardsInTurn,
                    .parallel_for_state = &most_tasks,
                    .thread_count = 7};
    ASSERT_EQ(execution.Run(context).message(), "");
    EXPECT_EQ(execution.FindFault(), "");
    EXPECT_GT(most_tasks, 1);

    const std::vector<std::byte> in_turn = execution.image();
    context.parallel_for = RunOnNewThreads;
    ASSERT_EQ(execution.Run(context).message(), "");
    EXPECT_TRUE(execution.image() == in_turn);

    most_tasks = 0;
    context.parallel_for = RunBackwardsInTurn;
    context.thread_count = 1;
    ASSERT_EQ(execution.Run(context).message(), "");
    EXPECT_EQ(execution.FindFault(), "");
    EXPECT_LE(most_tasks, 1);
  }
}

TEST(CpuThreadsTest, NoOperatorsBitsDependOnTheOrderOfItsTasks) {
  std::vector<std::string> never_shared;
  for (const std::string& op : AllOperators()) {
    // `reference` uses one thread, and so does a copy.
    if (AvailableProviders(op, DeviceType::kCpu).at(0) == "reference" ||
        op == "copy")
      continue;
    const auto is_shared = [](const Case& c) {
      Call call = Describe(c);
      call.Materialize();
      Execution execution(call, {});
      int64_t most_tasks = 0;
      Context context{.parallel_for = RunBackwardsInTurn,
                      .parallel_for_state = &most_tasks,
                      .thread_count = 7};
      EXPECT_EQ(execution.Run(context).message(), "") << c.Name();
      if (most_tasks <= 1) return false;
      const std::vector<std::byte> backwards = execution.image();
      for (const auto pool : {RunInTurn, RunOnNewThreads}) {
        context.parallel_for = pool;
        EXPECT_EQ(execution.Run(context).message(), "") << c.Name();
        EXPECT_TRUE(execution.image() == backwards) << c.Name();
      }
      return true;
    };
    std::vector<Case> cases = PlainCases(op, 1 << 19);
    std::ranges::copy_if(ParallelCases(), std::back_inserter(cases),
                         [&](const Case& c) { return c.op == op; });
    // The last are the largest.
    if (std::none_of(cases.rbegin(), cases.rend(), is_shared)) {
      never_shared.push_back(op);
    }
  }
  EXPECT_THAT(never_shared, ::testing::IsEmpty());
}

// With more threads the forward takes fewer rows at once, and the backward
// computes the queries' gradients apart from the keys'.
TEST(CpuThreadsTest, AttentionsBitsDoNotDependOnTheirNumber) {
  std::vector<Case> cases = {
      {"paged_attention", {2, 1, 900, 1, 4, 32, 32, 16}, kF32},
      {"paged_attention",
       {4, 90, 300, 1, 2, 8, 8, 5},
       kF32,
       Layout::kDense,
       "mixed window fp8"}};
  for (const char* op : {"attention", "attention_backward"}) {
    for (const char* options : {"left_padded sinks", "packed window"}) {
      cases.push_back(
          {op, {1, 300, 620, 1, 2, 4, 4}, kF32, Layout::kDense, options});
    }
  }
  for (const Case& c : cases) {
    SCOPED_TRACE(c.Name());
    const Call call = Solved(c);
    std::vector<std::byte> alone;
    for (const int64_t threads : {1, 2, 7}) {
      Execution execution(call, {});
      const Context context{.provider = "native",
                            .parallel_for = RunOnNewThreads,
                            .thread_count = threads};
      ASSERT_EQ(execution.Run(context).message(), "");
      EXPECT_EQ(execution.FindFault(), "");
      if (threads == 1) alone = execution.image();
      EXPECT_TRUE(execution.image() == alone) << threads;
    }
  }
}

TEST(CpuThreadsTest, StartsNoMoreThreadsThanTheProcessMayRun) {
  const auto run = [] {
    setenv("OMP_NUM_THREADS", "64", 1);
    const Call call = Solved(ParallelCases()[0]);
    const bool ran = Execution(call, {}).Run().ok();
    const int64_t threads = std::distance(
        std::filesystem::directory_iterator("/proc/self/task"), {});
    const int64_t allowed =
        std::min<int64_t>(cpu::CpuQuota(), std::thread::hardware_concurrency());
    std::_Exit(ran && threads <= allowed ? 0 : 1);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(run(), ::testing::ExitedWithCode(0), "");
}

// The quota under a made-up tree of control groups.
int64_t QuotaOf(const std::vector<std::pair<const char*, const char*>>& files) {
  const std::filesystem::path root =
      ::testing::TempDir() + "treadle_cgroup_" + std::to_string(getpid());
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  }
  const int64_t quota = cpu::CpuQuota(root / "membership", root);
  std::filesystem::remove_all(root);
  return quota;
}

TEST(CpuThreadsTest, ReadsTheTightestQuotaOfEitherCgroupVersion) {
  EXPECT_EQ(QuotaOf({{"membership", "0::/"}, {"cpu.max", "200000 100000"}}), 2);
  EXPECT_EQ(QuotaOf({{"membership", "0::/pod/job"},
                     {"pod/cpu.max", "200000 100000"},
                     {"pod/job/cpu.max", "800000 100000"}}),
            2);
  EXPECT_EQ(QuotaOf({{"membership", "5:cpuset:/other\n4:cpu,cpuacct:/job"},
                     {"cpu/job/cpu.cfs_quota_us", "200000"},
                     {"cpu/job/cpu.cfs_period_us", "100000"}}),
            2);
  EXPECT_EQ(QuotaOf({{"membership", "0::/"}, {"cpu.max", "50000 100000"}}), 1);
  for (const char* no_limit :
       {"max 100000", "-1 100000", "100000 0", "", "?"}) {
    EXPECT_EQ(QuotaOf({{"membership", "0::/"}, {"cpu.max", no_limit}}),
              cpu::kNoQuota);
  }
  EXPECT_EQ(QuotaOf({{"membership", "nonsense\n:\n::"}}), cpu::kNoQuota);
}

}  // namespace
}  // namespace treadle::selftest
