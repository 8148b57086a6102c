// Commits each fault on purpose, to show that the stand-in catches it.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <thread>

#include "ascend/arena.h"

using Handle = const void*;

extern "C" {
int aclrtMalloc(void** data, size_t bytes, int policy);
int aclrtFree(void* data);
int aclrtMemcpy(void* to, size_t capacity, const void* from, size_t bytes,
                int direction);
Handle aclCreateTensor(const int64_t* shape, uint64_t rank, int type,
                       const int64_t* strides, int64_t offset, int format,
                       const int64_t* storage_shape, uint64_t storage_rank,
                       void* storage);
int aclDestroyTensor(Handle tensor);
int aclSetAclOpExecutorRepeatable(Handle executor);
int aclDestroyAclOpExecutor(Handle executor);
int aclnnMulGetWorkspaceSize(Handle a, Handle b, Handle out, uint64_t* size,
                             Handle* executor);
int aclnnMul(void* workspace, uint64_t size, Handle executor, void* stream);
int aclnnDiv(void* workspace, uint64_t size, Handle executor, void* stream);
}

namespace treadle {
namespace {

constexpr size_t kBytes = 8192;

void* Allocate() {
  void* data = nullptr;
  EXPECT_EQ(aclrtMalloc(&data, kBytes, 0), 0);
  return data;
}

// Of two floats.
Handle Describe(void* data, int64_t stride = 1, int64_t storage = 2) {
  const int64_t count = 2;
  return aclCreateTensor(&count, 1, 0, &stride, 0, 2, &storage, 1, data);
}

void ExpectFault(const char* text) {
  const std::string faults = StandInTakeFaults();
  EXPECT_NE(faults.find(text), std::string::npos)
      << "the faults are: " << faults;
}

// Squares two numbers.
class StandInFaults : public StandInTest {
 protected:
  void SetUp() override {
    aclrtSetDevice(0);
    input_ = Allocate();
    output_ = Allocate();
    workspace_ = Allocate();
    const float values[] = {3, 4};
    aclrtMemcpy(input_, kBytes, values, sizeof(values), 1);
    x_ = Describe(input_);
    y_ = Describe(output_);
  }

  void TearDown() override {
    aclrtSetDevice(0);
    aclDestroyTensor(x_);
    aclDestroyTensor(y_);
    for (void* data : {input_, output_, workspace_}) aclrtFree(data);
    StandInTest::TearDown();
  }

  int Plan() {
    return aclnnMulGetWorkspaceSize(x_, x_, y_, &size_, &executor_);
  }
  int Launch() { return aclnnMul(workspace_, size_, executor_, nullptr); }
  int PlanAndLaunch() { return Plan() != 0 ? -1 : Launch(); }
  static int Wait() { return aclrtSynchronizeStream(nullptr); }
  float FirstResult() const {
    float value = 0;
    aclrtMemcpy(&value, sizeof(value), output_, sizeof(value), 2);
    return value;
  }
  static void Replace(Handle* tensor, Handle other) {
    aclDestroyTensor(*tensor);
    *tensor = other;
  }

  void *input_ = nullptr, *output_ = nullptr, *workspace_ = nullptr;
  Handle x_ = nullptr, y_ = nullptr, executor_ = nullptr;
  uint64_t size_ = 0;
};

TEST_F(StandInFaults, ResultsComeOnlyWithAWait) {
  ASSERT_EQ(PlanAndLaunch(), 0);
  EXPECT_TRUE(std::isnan(FirstResult()));
  EXPECT_EQ(Wait(), 0);
  EXPECT_EQ(FirstResult(), 9);
}

TEST_F(StandInFaults, Leaks) {
  ASSERT_EQ(Plan(), 0);
  for (const char* leak :
       {"leak: 1 of executor", "leak: 2 of tensor", "leak: 3 of allocation"}) {
    StandInCheckLeaks();
    ExpectFault(leak);
  }
  ASSERT_EQ(Launch(), 0);
  StandInCheckLeaks();
  ExpectFault("work that never ran");
  EXPECT_EQ(Wait(), 0);
}

TEST_F(StandInFaults, ALeakFailsTheProcess) {
  EXPECT_EXIT(std::exit(0), testing::ExitedWithCode(1), "leak: 2 of tensor");
}

TEST_F(StandInFaults, DoubleFrees) {
  void* data = Allocate();
  Handle tensor = Describe(data);
  EXPECT_EQ(aclDestroyTensor(tensor), 0);
  EXPECT_NE(aclDestroyTensor(tensor), 0);
  ExpectFault("double free");
  EXPECT_EQ(aclrtFree(data), 0);
  EXPECT_NE(aclrtFree(data), 0);
  ExpectFault("double free");
}

TEST_F(StandInFaults, ExecutorRunTwiceOrDestroyedAfterItsRun) {
  ASSERT_EQ(PlanAndLaunch(), 0);
  EXPECT_NE(Launch(), 0);
  ExpectFault("run twice");
  EXPECT_NE(aclDestroyAclOpExecutor(executor_), 0);
  ExpectFault("double free");
  EXPECT_EQ(Wait(), 0);
}

TEST_F(StandInFaults, ExecutorDestroyedEarly) {
  ASSERT_EQ(Plan(), 0);
  aclDestroyAclOpExecutor(executor_);
  ExpectFault("destroyed early");

  ASSERT_EQ(Plan(), 0);
  aclSetAclOpExecutorRepeatable(executor_);
  ASSERT_EQ(Launch(), 0);
  aclDestroyAclOpExecutor(executor_);
  ExpectFault("destroyed early");
  EXPECT_EQ(Wait(), 0);
}

TEST_F(StandInFaults, ExecutorOfAnotherOperator) {
  ASSERT_EQ(Plan(), 0);
  EXPECT_NE(aclnnDiv(workspace_, size_, executor_, nullptr), 0);
  ExpectFault("another operator's");
}

TEST_F(StandInFaults, DescriptorDestroyedBeforeTheLaunch) {
  ASSERT_EQ(Plan(), 0);
  Replace(&x_, Describe(input_));
  EXPECT_NE(Launch(), 0);
  ExpectFault("destroyed before the launch");
}

TEST_F(StandInFaults, MemoryFreedBeforeTheStreamGetsThere) {
  for (void** data : {&workspace_, &input_}) {
    ASSERT_EQ(PlanAndLaunch(), 0);
    aclrtFree(*data);
    *data = Allocate();
    EXPECT_NE(Wait(), 0);
    ExpectFault("stale address");
  }
}

TEST_F(StandInFaults, RepeatedExecutorKeepsItsOldAddress) {
  ASSERT_EQ(Plan(), 0);
  aclSetAclOpExecutorRepeatable(executor_);
  ASSERT_EQ(Launch(), 0);
  EXPECT_EQ(Wait(), 0);
  aclrtFree(input_);
  input_ = Allocate();
  ASSERT_EQ(Launch(), 0);
  EXPECT_NE(Wait(), 0);
  ExpectFault("stale address");
  EXPECT_EQ(aclDestroyAclOpExecutor(executor_), 0);
}

TEST_F(StandInFaults, ShortWorkspace) {
  ASSERT_EQ(Plan(), 0);
  EXPECT_NE(aclnnMul(workspace_, size_ - 1, executor_, nullptr), 0);
  ExpectFault("short workspace");

  ASSERT_EQ(Plan(), 0);
  void* near_the_end = static_cast<char*>(workspace_) + kBytes - 32;
  ASSERT_EQ(aclnnMul(near_the_end, size_, executor_, nullptr), 0);
  EXPECT_NE(Wait(), 0);
  ExpectFault("a workspace is not inside");
}

TEST_F(StandInFaults, WorkspaceOverATensor) {
  ASSERT_EQ(Plan(), 0);
  ASSERT_EQ(aclnnMul(input_, size_, executor_, nullptr), 0);
  EXPECT_NE(Wait(), 0);
  ExpectFault("lies in the workspace");
}

TEST_F(StandInFaults, LayoutsThatAnOperatorDoesNotTake) {
  Replace(&y_, Describe(input_));
  EXPECT_NE(Plan(), 0);
  ExpectFault("overlap nothing");
  Replace(&y_, Describe(output_, 2, 3));
  EXPECT_NE(Plan(), 0);
  ExpectFault("dense and aligned");
  Replace(&y_, Describe(output_, 2, 2));
  ExpectFault("inside an aligned storage");
}

TEST_F(StandInFaults, WrongOrNoDevice) {
  std::thread([&] { EXPECT_NE(Plan(), 0); }).join();
  ExpectFault("no current device");
  aclrtSetDevice(1);
  ASSERT_EQ(PlanAndLaunch(), 0);
  EXPECT_NE(Wait(), 0);
  ExpectFault("not on the current device");
}

TEST_F(StandInFaults, TheHostCannotReadDeviceMemory) {
  EXPECT_DEATH(
      *static_cast<volatile char*>(output_) = *static_cast<char*>(input_), "");
}

}  // namespace
}  // namespace treadle
