// What a call must not take from earlier calls, other threads or the process.
#include <dlfcn.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <deque>
#include <new>
#include <thread>

#include "cpp/providers/support.h"

namespace {

thread_local int64_t allocations = 0;
std::atomic<int64_t> live_allocations = 0;

}  // namespace

// AddressSanitizer has its own, which check more.
#ifndef __SANITIZE_ADDRESS__
void* operator new(size_t size) {
  ++allocations;
  ++live_allocations;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept {
  if (memory != nullptr) --live_allocations;
  std::free(memory);
}
void operator delete(void* memory, size_t /*size*/) noexcept {
  operator delete(memory);
}
#endif

namespace treadle::selftest {
namespace {

bool SeesAllocations() {
  const int64_t before = allocations;
  ::operator delete(::operator new(1));
  return allocations > before;
}

int64_t BytesInUse() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

// The least that `measure` grows in any of some rounds. A leak shows in each,
// but a cache that fills, or a driver that loads a kernel, only in some.
int64_t LeastGrowth(const std::function<void()>& round,
                    const std::function<int64_t()>& measure) {
  int64_t least = INT64_MAX;
  for (int i = 0; i < 5; ++i) {
    const int64_t before = measure();
    round();
    least = std::min(least, measure() - before);
  }
  return least;
}

TEST_P(ProviderTest, NewContentsAtOldAddressesGiveNewResults) {
  for (const Case& c : AcceptedCases()) {
    const Call call = Solved(c);
    // The same layout, with each float tensor's values in reverse order.
    std::vector<std::byte> earlier = call.image();
    for (const auto& array : call.arrays()) {
      if (IsInteger(array->dtype) || array->values.empty()) continue;
      ForEachElement(*array, [&](int64_t i, int64_t offset) {
        Store(array->values.rbegin()[i], array->dtype,
              &earlier[call.BufferStart(*array) + offset]);
      });
    }
    Execution execution(call, device());
    const auto use_earlier = [&] {
      EXPECT_TRUE(
          execution.memory().Upload(0, earlier.data(), earlier.size()).ok());
    };
    if (Served(execution.Run(context(), use_earlier)) &&
        Served(execution.Run(context()))) {
      EXPECT_EQ(execution.FindFault(), "") << c.Name();
    }
  }
}

// A GPU kernel may start before the one ahead of it has ended, and must wait
// before it reads anything. Here that one writes all of its inputs.
TEST_P(ProviderTest, SeesWhatTheKernelJustBeforeWrote) {
  if (device().type == DeviceType::kAscend) {
    GTEST_SKIP() << "it has no stream_probe to copy with";
  }
  const int64_t delay_bytes = OnCpu() ? 16 : 1 << 27;
  const DeviceMemory delay(device(), 2 * delay_bytes);
  const auto copy = [&](std::byte* from, std::byte* to, int64_t bytes) {
    const Tensor source(from, DataType::kUint8, {bytes}, device());
    const Tensor destination(to, DataType::kUint8, {bytes}, device());
    EXPECT_EQ(
        StreamProbe({}, {.source0 = &source, .destination0 = &destination})
            .message(),
        "");
  };
  for (const Case& c : AcceptedCasesAndThoseOfEveryTensor()) {
    const Call call = Solved(c);
    const int64_t bytes = std::ssize(call.image());
    const std::vector<std::byte> zeros(bytes);
    const DeviceMemory staged(device(), bytes);
    ASSERT_TRUE(staged.Upload(0, call.image().data(), bytes).ok());
    Execution execution(call, device());
    // A first call may load its kernels, which waits for the device.
    if (!Served(execution.Run(context()))) continue;
    Served(execution.Run(context(), [&] {
      EXPECT_TRUE(execution.memory().Upload(0, zeros.data(), bytes).ok());
      copy(delay.data(), delay.data() + delay_bytes, delay_bytes);
      copy(staged.data(), execution.memory().data(), bytes);
    }));
    EXPECT_EQ(execution.FindFault(), "") << c.Name();
  }
}

TEST_P(ProviderTest, ManyThreadsGiveOneThreadsBits) {
  std::deque<Call> calls;
  std::vector<std::vector<std::byte>> alone;
  for (const Case& c : AcceptedCases()) {
    Execution execution(calls.emplace_back(Solved(c)), device());
    alone.push_back(Served(execution.Run(context()))
                        ? execution.image()
                        : std::vector<std::byte>());
  }
  std::vector<std::jthread> threads(6);
  for (size_t thread = 0; thread < threads.size(); ++thread) {
    threads[thread] = std::jthread([&, thread, where = device(),
                                    how = context()] {
      for (size_t turn = 0; turn < 3 * calls.size(); ++turn) {
        const size_t i = (turn + thread / 2) % calls.size();
        if (alone[i].empty()) continue;
        Execution execution(calls[i], where);
        EXPECT_TRUE(execution.Run(how).ok() && execution.image() == alone[i])
            << calls[i].op();
      }
    });
  }
}

TEST_P(ProviderTest, RunsOnTheTensorsDeviceAndLeavesTheCurrentOne) {
  int32_t count = 0;
  treadle_device_count(static_cast<int32_t>(device().type), &count);
  if (device().type != DeviceType::kCuda || count < 2) {
    GTEST_SKIP() << "needs two GPUs";
  }
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  ASSERT_NE(driver, nullptr);
  auto* current_device =
      reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuCtxGetDevice"));
  for (const std::string& op : Implemented()) {
    ExpectRight(SmallCase(op));
    ExpectRight(SmallCase(op), {device().type, 1});
    int current = -1;
    EXPECT_TRUE(current_device(&current) == 0 && current == 0) << op;
  }
}

TEST_P(DeviceTest, CheckAndDispatchAllocateNothing) {
  if (!SeesAllocations()) GTEST_SKIP() << "the sanitizer owns operator new";
  for (const std::string& op : AllOperators()) {
    // Lists are sorted by address to find overlaps.
    if (op == "multi_tensor_adam" || op == "linear_sum" || op == "linear_list")
      continue;
    const Call call = Solved(SmallCase(op));
    Execution execution(call, device());
    if (!Served(execution.Run())) continue;
    size_t size = 0;
    const int64_t before = allocations;
    // This checks and chooses as the call does.
    treadle_workspace_size(execution.op(), nullptr, execution.args().data(),
                           &size);
    if (size == 0)
      treadle_call(execution.op(), nullptr, execution.args().data());
    const int64_t made = allocations - before;
    EXPECT_EQ(made, 0) << op;
  }
}

TEST_P(DeviceTest, MillionCallsOfChangingShapesLeaveMemoryFlat) {
  if (!SeesAllocations()) GTEST_SKIP() << "the sanitizer owns the heap";
  constexpr int64_t kPart = 1 << 16;
  constexpr size_t kWorkspace = 1 << 26;
  const DeviceMemory memory(device(), 3 * kPart + kWorkspace);
  const std::vector<std::byte> zeros(3 * kPart);
  ASSERT_TRUE(Served(memory.Upload(0, zeros.data(), zeros.size())));
  const Context context{.workspace = memory.data() + 3 * kPart,
                        .workspace_size = kWorkspace};
  const auto matrix = [&, where = device()](int part, int64_t rows,
                                            int64_t columns) {
    return Tensor(memory.data() + part * kPart, kBF16, {rows, columns}, where);
  };
  Random random(0);
  std::vector<int64_t> tenths;
  tenths.reserve(10);
  for (int i = 0; i < 1'000'000; ++i) {
    if (i % 100'000 == 0) tenths.push_back(BytesInUse());
    // Most products have a new shape, so a cache without a bound keeps growing.
    const int64_t rows = random.Between(1, 4);
    const int64_t width = random.Between(4, 256);
    const Tensor x = matrix(0, rows, width);
    treadle_status status = TREADLE_OK;
    if (i % 32 == 0) {
      const int64_t m = random.Between(1, 16);
      const int64_t n = random.Between(1, 32);
      const Tensor a = matrix(0, m, width);
      const Tensor weight = matrix(1, n, width);
      const Tensor out = matrix(2, m, n);
      status =
          Linear(context, {.x = &a, .weight = &weight, .out = &out}).code();
    } else if (i % 4 == 0) {
      status = Swiglu(context, {.x = &x, .gate = &x, .out = &x}).code();
    } else {
      const RmsNormArgs args{.x = &x, .out = &x};
      status = treadle_rms_norm(&context, &args);
    }
    if (status != TREADLE_OK) FAIL() << treadle_last_error();
  }
  // By half time a vendor has loaded its kernels and filled its own cache.
  EXPECT_LT(BytesInUse(), tenths[5] + (1 << 20))
      << ::testing::PrintToString(tenths);
}

TEST_P(ProviderTest, LongRunOfEachOperatorKeepsItsMemoryAndItsBits) {
  if (!SeesAllocations()) GTEST_SKIP() << "the sanitizer owns the heap";
  if (device().type == DeviceType::kAscend) {
    GTEST_SKIP() << "its simulator is too slow";
  }
  constexpr int64_t kCallsPerRound = 40;
  for (const Case& c : AcceptedCasesAndThoseOfEveryTensor()) {
    SCOPED_TRACE(c.Name());
    Call call = Describe(c);
    call.Materialize();
    Execution execution(call, device());
    if (!Served(execution.Run(context()))) continue;
    const std::vector<std::byte> first = execution.image();

    // Each call finds in the workspace what the one before it left.
    Context how = context();
    const void* const args = execution.args().data();
    ASSERT_EQ(
        treadle_workspace_size(execution.op(), &how, args, &how.workspace_size),
        TREADLE_OK);
    const DeviceMemory workspace(device(), how.workspace_size + 1);
    how.workspace = workspace.data() + 1;  // As odd as that of the first run.
    const auto round = [&] {
      for (int64_t i = 1; i < kCallsPerRound; ++i) {
        ASSERT_EQ(Status(treadle_call(execution.op(), &how, args)).message(),
                  "");
      }
      // Some operators update their inputs.
      ASSERT_TRUE(execution.Restore().ok());
      ASSERT_EQ(treadle_call(execution.op(), &how, args), TREADLE_OK);
      ASSERT_TRUE(execution.ReadBack().ok());
      EXPECT_TRUE(call.has_races || execution.image() == first);
    };
    // malloc's smallest block takes twice as much.
    EXPECT_LT(LeastGrowth(round, BytesInUse), 16 * kCallsPerRound);
  }
}

TEST(StateTest, NoOperatorKeepsAnythingForANewShape) {
  if (!SeesAllocations()) GTEST_SKIP() << "the sanitizer owns operator new";
  // A vendor's provider keeps its plans, up to a bound.
  const treadle_policy_options options{.deny_vendors = "intel"};
  Context context;
  ASSERT_EQ(treadle_policy_get(&options, &context.policy), TREADLE_OK);
  const std::vector<Case> cases =
      RandomCases(30 * std::ssize(AllOperators()), 1);
  for (const std::string& op : AllOperators()) {
    auto next = cases.begin();
    const auto round = [&] {
      for (int i = 0; i < 6; ++i) {
        next = std::ranges::find(next, cases.end(), op, &Case::op);
        ASSERT_NE(next, cases.end());
        Call call = Describe(*next++);
        call.Materialize();
        EXPECT_EQ(Execution(call, {}).Run(context).code(),
                  call.out_of_range ? TREADLE_INVALID_ARGUMENT : TREADLE_OK);
      }
    };
    EXPECT_LE(LeastGrowth(round, [] { return live_allocations.load(); }), 0)
        << op;
  }
}

TEST_P(DeviceTest, AGraphRunsItsCallsOnlyWhenItIsLaunched) {
  const auto type = static_cast<int32_t>(device().type);
  void* stream = nullptr;
  ASSERT_TRUE(Served(Status(treadle_stream_create(type, 0, &stream))));
  EXPECT_EQ(stream == nullptr, OnCpu());
  const DeviceMemory memory(device(), 8);
  std::array<int32_t, 2> values = {7, 0};
  ASSERT_TRUE(memory.Upload(0, values.data(), 8).ok());
  const Tensor x(memory.data(), kI32, {1}, device()),
      out(memory.data() + 4, kI32, {1}, device());
  const auto written = [&] {
    EXPECT_EQ(treadle_stream_synchronize(type, 0, stream), TREADLE_OK);
    EXPECT_TRUE(memory.Download(0, values.data(), 8).ok());
    return values[1];
  };

  EXPECT_EQ(treadle_graph_begin(type, 0, stream),
            OnCpu() ? TREADLE_UNSUPPORTED : TREADLE_OK);
  EXPECT_TRUE(Copy({.stream = stream}, {.x = &x, .out = &out}).ok());
  if (!OnCpu()) {
    void* graph = nullptr;
    ASSERT_EQ(treadle_graph_end(type, 0, stream, &graph), TREADLE_OK);
    EXPECT_EQ(written(), 0);
    EXPECT_EQ(treadle_graph_launch(type, 0, nullptr, stream),
              TREADLE_INVALID_ARGUMENT);
    EXPECT_EQ(treadle_graph_launch(type, 0, graph, stream), TREADLE_OK);
    EXPECT_EQ(treadle_graph_destroy(type, 0, graph), TREADLE_OK);
  }
  EXPECT_EQ(written(), 7);
  EXPECT_EQ(treadle_stream_destroy(type, 0, stream), TREADLE_OK);
}

}  // namespace
}  // namespace treadle::selftest
