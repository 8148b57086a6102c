// A call placed in a device's memory, as one allocation.
#ifndef TREADLE_SELFTEST_EXECUTION_H_
#define TREADLE_SELFTEST_EXECUTION_H_

#include <cstddef>
#include <functional>
#include <list>
#include <string>
#include <string_view>
#include <vector>

#include "selftest/call.h"

namespace treadle::selftest {

class DeviceMemory {
 public:
  DeviceMemory(Device device, size_t bytes);
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  // Null if the allocation failed, and then the copies fail too.
  std::byte* data() const { return data_; }
  Status Upload(size_t offset, const void* host, size_t bytes) const;
  Status Download(size_t offset, void* host, size_t bytes) const;

 private:
  int32_t type_;
  int32_t index_;
  std::byte* data_ = nullptr;
  Status allocation_;
};

class Execution {
 public:
  // The call is materialised, and outlives this.
  Execution(const Call& call, Device device);

  const treadle_operator* op() const { return op_; }
  const DeviceMemory& memory() const { return memory_; }
  // The operator's struct and its tensors, which tests may spoil.
  std::vector<uint64_t>& args() { return args_; }
  std::vector<Tensor>& tensors() { return tensors_; }
  Tensor& tensor(std::string_view field);

  // Restores the memory, runs with a guarded workspace full of NaN, and reads
  // the memory back. A write outside the workspace is an internal error.
  // `just_before` may queue work on the device with nothing between it and the
  // call.
  Status Run(Context context = {},
             const std::function<void()>& just_before = nullptr);
  // The two copies alone, for a test that makes the call itself.
  Status Restore();
  Status ReadBack();

  // The memory as it was last read back.
  const std::vector<std::byte>& image() const { return image_; }
  std::vector<std::byte>& image() { return image_; }
  std::vector<double> Read(const View& view) const;
  // Describes the first wrong element or changed byte; empty if there is none.
  std::string FindFault() const;

 private:
  struct HostCopy {
    std::vector<int32_t> values;
    Tensor tensor;
  };

  const Tensor* HostCopyFor(std::string_view host_field);
  void BindField(const treadle_field& field);
  Status Launch(const Context& context,
                const std::function<void()>& just_before);
  Status RunWithWorkspace(Context context, size_t size,
                          const std::function<void()>& just_before);
  std::string FindWrongElement(const Array& array) const;
  std::string FindStrayWrite() const;

  const Call& call_;
  Device device_;
  const treadle_operator* op_;
  DeviceMemory memory_;
  std::vector<Tensor> tensors_;  // One for each of the call's arrays.
  std::vector<std::vector<const treadle_tensor*>> lists_;
  std::list<HostCopy> host_copies_;
  std::vector<uint64_t> args_;
  std::vector<std::byte> image_;
};

}  // namespace treadle::selftest

#endif  // TREADLE_SELFTEST_EXECUTION_H_
