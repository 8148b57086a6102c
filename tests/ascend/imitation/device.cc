// A device for PyTorch whose memory and stream are the stand-in's. PyTorch's
// own operators run on the CPU, on copies, after the stream's earlier work.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstddef>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "ascend/stand_in/stand_in.h"

extern "C" {
int aclrtSetDevice(int32_t device);
int aclrtCreateStream(void** stream);
int aclrtDestroyStream(void* stream);
int aclrtSynchronizeStream(void* stream);
int aclrtMalloc(void** data, size_t bytes, int policy);
int aclrtFree(void* data);
int aclrtMemcpy(void* to, size_t capacity, const void* from, size_t bytes,
                int direction);
}

namespace treadle::torch_npu {
namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
constexpr int kToDevice = 1, kToHost = 2;

void Check(int status) { TORCH_CHECK(status == 0, StandInTakeFaults()); }

// Like a caching allocator, it keeps memory for the work that is queued.
class Stream {
 public:
  Stream() {
    Check(aclrtSetDevice(0));
    Check(aclrtCreateStream(&handle_));
  }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  void* handle() const { return handle_; }

  void* Allocate(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    void* data = nullptr;
    Check(aclrtSetDevice(0));
    Check(aclrtMalloc(&data, bytes, 0));
    allocated_.insert(data);
    return data;
  }

  void Release(void* data) {
    const std::scoped_lock lock(mutex_);
    released_.push_back(data);
  }

  void Synchronize() {
    const std::scoped_lock lock(mutex_);
    Check(aclrtSetDevice(0));
    Check(aclrtSynchronizeStream(handle_));
    for (void* data : std::exchange(released_, {})) {
      allocated_.erase(data);
      Check(aclrtFree(data));
    }
  }

  // Python may never free its last tensors, which are not Treadle's leaks.
  void Close() {
    Synchronize();
    for (void* data : allocated_) Check(aclrtFree(data));
    Check(aclrtDestroyStream(handle_));
  }

 private:
  std::mutex mutex_;
  void* handle_ = nullptr;
  std::set<void*> allocated_;
  std::vector<void*> released_;
};

Stream& TheStream() {
  static auto* const stream = new Stream;
  return *stream;
}

void Transfer(void* to, const void* from, size_t bytes, int direction) {
  TheStream().Synchronize();
  if (bytes > 0) Check(aclrtMemcpy(to, bytes, from, bytes, direction));
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device(kType, 0);
    if (bytes == 0) return {nullptr, device};
    void* data = TheStream().Allocate(bytes);
    return {data, data, [](void* own) { TheStream().Release(own); }, device};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::vector<char> host(bytes);
    Transfer(host.data(), from, bytes, kToHost);
    Transfer(to, host.data(), bytes, kToDevice);
  }
};

Allocator* TheAllocator() {
  static auto* const allocator = new Allocator;
  return allocator;
}

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return {kType, 0}; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override {
    return getDevice();
  }
  c10::Stream getStream(c10::Device /*device*/) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, getDevice());
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream;
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override {
    return true;
  }
};

// The reads of the device that a real one would have made the host wait for.
std::atomic<int> waits = 0;
thread_local bool is_in_operator = false;

size_t SpanBytes(const at::Tensor& x) {
  return at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize());
}

// With the same strides, and with what lies between its elements.
at::Tensor OnHost(const at::Tensor& x) {
  if (x.is_cpu()) return x;
  const at::Tensor host =
      at::detail::empty_strided_cpu(x.sizes(), x.strides(), x.scalar_type());
  Transfer(host.data_ptr(), x.data_ptr(), SpanBytes(x), kToHost);
  return host;
}

at::Tensor Copy(const at::Tensor& from, const at::Tensor& to,
                bool /*non_blocking*/) {
  if (to.is_cpu() && !is_in_operator) ++waits;
  const at::Tensor host = OnHost(to).copy_(OnHost(from));
  if (!to.is_cpu()) {
    Transfer(to.data_ptr(), host.data_ptr(), SpanBytes(to), kToDevice);
  }
  return to;
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): as torch declares it.
const at::Tensor& Resize(const at::Tensor& x, c10::IntArrayRef shape,
                         std::optional<c10::MemoryFormat> /*format*/) {
  if (x.sizes() == shape) return x;
  x.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  const size_t bytes = (x.storage_offset() + x.numel()) * x.itemsize();
  const c10::Storage& storage = x.storage();
  if (bytes > storage.nbytes()) {
    c10::DataPtr larger = TheAllocator()->allocate(bytes);
    TheAllocator()->copy_data(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  return x;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor ResizeAndCopy(const at::Tensor& from, const at::Tensor& to) {
  return Copy(from, to.resize_(from.sizes()), false);
}

at::Tensor Empty(c10::IntArrayRef shape, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> /*device*/,
                 std::optional<bool> /*is_pinned*/,
                 std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(shape, TheAllocator(), kKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor EmptyStrided(c10::IntArrayRef shape, c10::IntArrayRef strides,
                        std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout> /*layout*/,
                        std::optional<at::Device> /*device*/,
                        std::optional<bool> /*is_pinned*/) {
  return at::detail::empty_strided_generic(shape, strides, TheAllocator(),
                                           kKeys, c10::dtype_or_default(dtype));
}

at::Scalar Item(const at::Tensor& x) { return x.cpu().item(); }

// So that a module's `to` keeps its parameters, and with them its tied weights.
bool CanShareData(const at::Tensor& /*x*/, const at::Tensor& /*from*/) {
  return true;
}

void RunOnCpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  struct Scope {
    bool was_in_operator = std::exchange(is_in_operator, true);
    ~Scope() { is_in_operator = was_in_operator; }
  } const scope;
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kType, TheAllocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", &Empty);
  library.impl("empty_strided", &EmptyStrided);
  library.impl("resize_", &Resize);
  library.impl("_copy_from", &Copy);
  library.impl("_copy_from_and_resize", &ResizeAndCopy);
  library.impl("_local_scalar_dense", &Item);
  library.impl("_has_compatible_shallow_copy_type", &CanShareData);
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
  library.impl("view", &at::native::view);
  library.impl("_reshape_alias", &at::native::_reshape_alias);
  library.impl("unfold", &at::native::unfold);
  library.impl("set_.source_Tensor", &at::native::set_tensor_);
  library.impl("set_.source_Storage_storage_offset",
               &at::native::set_storage_cpu_);
  // These would not reach the fallback.
  for (const char* name : {"convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&RunOnCpu>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&RunOnCpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

__attribute__((destructor)) void CloseAtExit() { TheStream().Close(); }

}  // namespace

STAND_IN_API void* NpuStream() { return TheStream().handle(); }

STAND_IN_API int NpuTakeWaits() { return waits.exchange(0); }

}  // namespace treadle::torch_npu
