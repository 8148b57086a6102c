// Owns a test's tensors and workspaces on one device, and runs operators there.
#ifndef TREADLE_TESTS_ASCEND_ARENA_H_
#define TREADLE_TESTS_ASCEND_ARENA_H_

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "ascend/stand_in/stand_in.h"
#include "core/tensor.h"
#include "selftest/numbers.h"

namespace treadle {

using selftest::kBF16;
using selftest::kF16;
using selftest::kF32;
using selftest::kI64;

// The stand-in's functions that a framework would call.
extern "C" {
int aclrtSetDevice(int32_t device);
int aclrtGetDevice(int32_t* device);
int aclrtCreateStream(void** stream);
int aclrtSynchronizeStream(void* stream);
int aclrtDestroyStream(void* stream);
}

class Arena {
 public:
  using Shape = std::initializer_list<int64_t>;

  explicit Arena(Device device = {DeviceType::kAscend, 0}) : device_(device) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() {
    for (void* block : blocks_) {
      EXPECT_EQ(treadle_device_free(type(), device_.index, block), TREADLE_OK)
          << treadle_last_error();
    }
  }

  void* Allocate(size_t bytes) {
    void* block = nullptr;
    EXPECT_EQ(treadle_device_allocate(type(), device_.index, bytes, &block),
              TREADLE_OK)
        << treadle_last_error();
    return blocks_.emplace_back(block);
  }

  Tensor Empty(DataType dtype, Shape shape) {
    Tensor tensor(nullptr, dtype, shape, device_);
    tensor.data = Allocate(BytesOf(tensor));
    return tensor;
  }

  Tensor EmptyLike(Tensor dense) {
    dense.data = Allocate(BytesOf(dense));
    return dense;
  }

  // Repeats `values` as often as they fit.
  Tensor Filled(DataType dtype, Shape shape,
                const std::vector<double>& values) {
    const Tensor tensor = Empty(dtype, shape);
    std::vector<std::byte> bytes(BytesOf(tensor));
    for (int64_t i = 0; i < ElementCount(tensor); ++i) {
      selftest::Store(values[i % values.size()], dtype,
                      &bytes[i * SizeOf(dtype)]);
    }
    EXPECT_EQ(treadle_device_upload(type(), device_.index, tensor.data,
                                    bytes.data(), bytes.size()),
              TREADLE_OK);
    return tensor;
  }

  // Even within `radius` of `middle`, and the same in every arena.
  Tensor Random(DataType dtype, Shape shape, double radius = 1,
                double middle = 0) {
    std::vector<double> values(ElementCount(Tensor(nullptr, dtype, shape)));
    for (double& value : values) {
      value = middle +
              radius * static_cast<double>(random_.Between(-9999, 9999)) / 9999;
    }
    return Filled(dtype, shape, values);
  }

  std::vector<double> Read(const Tensor& dense) const {
    std::vector<std::byte> bytes(BytesOf(dense));
    EXPECT_EQ(treadle_device_download(type(), device_.index, bytes.data(),
                                      dense.data, bytes.size()),
              TREADLE_OK)
        << treadle_last_error();
    std::vector<double> values;
    for (size_t at = 0; at < bytes.size(); at += SizeOf(TypeOf(dense))) {
      values.push_back(selftest::Load(&bytes[at], TypeOf(dense)));
    }
    return values;
  }

  // Does not wait for the device.
  template <typename Args>
  Status Try(const Args& args, Context context = {}) {
    Status status = WorkspaceSize(context, args, &context.workspace_size);
    if (!status.ok()) return status;
    if (context.workspace_size > 0)
      context.workspace = Allocate(context.workspace_size);
    return treadle::Run(context, args);
  }

  template <typename Args>
  void Run(const Args& args, const Context& context = {}) {
    const Status status = Try(args, context);
    EXPECT_TRUE(status.ok()) << status.message();
  }

 private:
  static size_t BytesOf(const Tensor& dense) {
    return ElementCount(dense) * SizeOf(TypeOf(dense));
  }
  int32_t type() const { return static_cast<int32_t>(device_.type); }

  Device device_;
  std::vector<void*> blocks_;
  selftest::Random random_{1};
};

// Fails a test that leaves a fault or a leak in the stand-in.
class StandInTest : public testing::Test {
 protected:
  void SetUp() override { StandInTakeLaunches(); }
  void TearDown() override {
    StandInCheckLeaks();
    EXPECT_STREQ(StandInTakeFaults(), "");
  }
};

}  // namespace treadle

#endif  // TREADLE_TESTS_ASCEND_ARENA_H_
