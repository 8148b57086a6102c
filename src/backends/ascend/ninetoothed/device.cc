// Packs a generated kernel's arguments as its entry takes them.
#include "backends/common/generated/device.h"

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "backends/ascend/ninetoothed/loader.h"
#include "backends/ascend/runtime.h"

namespace treadle::generated {
namespace {

class ArgumentBlock {
 public:
  // Each value is aligned to its own size.
  template <typename T>
  void Append(T value) {
    size_ = RoundUp(size_, sizeof(T));
    std::memcpy(bytes_ + size_, &value, sizeof(T));
    size_ += sizeof(T);
  }

  std::span<std::byte> bytes() {
    return {bytes_, static_cast<size_t>(RoundUp(size_, sizeof(Value)))};
  }

 private:
  static constexpr size_t kAddedByLowering = 6;

  alignas(Value) std::byte
      bytes_[(kMaxParameters + kAddedByLowering) * sizeof(Value)] = {};
  int64_t size_ = 0;
};

// The device must be current.
treadle_status FindKernel(const Variant& variant, int32_t device_index,
                          const ascend::LoadedKernel** found) {
  struct Cache {
    std::mutex mutex;
    std::map<std::pair<const Variant*, int32_t>, ascend::LoadedKernel> kernels;
  };
  static auto* const cache = new Cache;
  const std::lock_guard lock(cache->mutex);
  ascend::LoadedKernel& kernel = cache->kernels[{&variant, device_index}];
  *found = &kernel;
  return kernel.is_registered() ? TREADLE_OK
                                : kernel.Register(variant.image, variant.entry);
}

}  // namespace

const char* DeviceUnavailable() { return ascend::LoaderUnavailable(); }

// The back end is built for one generation, and refuses the others itself.
bool RunsOn(int /*architecture*/, int32_t /*device_index*/) { return true; }

int64_t MaxPrograms() { return 65535; }

treadle_status Launch(const Context& context, int32_t device_index,
                      const Variant& variant, std::span<Value> values,
                      int64_t programs) {
  const ascend::DeviceGuard guard(device_index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  const ascend::LoadedKernel* kernel = nullptr;
  TREADLE_RETURN_IF_ERROR(FindKernel(variant, device_index, &kernel));

  ArgumentBlock block;
  block.Append(kernel->control_address());
  block.Append(uint64_t{0});  // No lock,
  block.Append(uint64_t{0});  // and no workspace.
  for (size_t i = 0; i < values.size(); ++i) {
    switch (variant.parameters[i].role) {
      case Role::kReal:
        block.Append(values[i].real);
        break;
      case Role::kPointer:
        block.Append(reinterpret_cast<uintptr_t>(values[i].pointer));
        break;
      default:
        block.Append(values[i].integer);
    }
  }
  for (const int32_t extent : {static_cast<int32_t>(programs), 1, 1})
    block.Append(extent);
  return kernel->Launch(programs, block.bytes(), context.stream);
}

}  // namespace treadle::generated
