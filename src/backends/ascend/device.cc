// The functions of treadle/device.h.
#include <cstddef>
#include <cstdint>
#include <cstdio>

#include "backends/ascend/chip.h"
#include "backends/ascend/runtime.h"
#include "backends/common/provider.h"

namespace treadle {
namespace ascend {
namespace {

treadle_status Count(int32_t* count) {
  if (const char* reason = RuntimeUnavailable()) {
    return treadle_fail(TREADLE_UNSUPPORTED, "%s", reason);
  }
  *count = DeviceCount();
  return TREADLE_OK;
}

treadle_status Describe(int32_t index, char* text, size_t capacity) {
  const DeviceGuard guard(index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  std::snprintf(text, capacity, "%s, %d vector cores (target %s)",
                Acl().aclrtGetSocName(), VectorCoreCount(index), kTarget);
  return TREADLE_OK;
}

treadle_status Allocate(int32_t index, size_t bytes, void** data) {
  const DeviceGuard guard(index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  *data = nullptr;
  if (bytes == 0) return TREADLE_OK;
  return CheckAcl(Acl().aclrtMalloc(data, bytes, kAclHugePagesFirst),
                  "aclrtMalloc");
}

treadle_status Synchronize(int32_t index) {
  const DeviceGuard guard(index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  return CheckAcl(Acl().aclrtSynchronizeDevice(), "aclrtSynchronizeDevice");
}

// Unlike CUDA's, CANN's free and copy do not wait for queued work.
treadle_status Release(int32_t index, void* data) {
  const DeviceGuard guard(index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  if (data == nullptr) return TREADLE_OK;
  const treadle_status earlier_work = Synchronize(index);
  TREADLE_RETURN_IF_ERROR(CheckAcl(Acl().aclrtFree(data), "aclrtFree"));
  return earlier_work;
}

template <int kDirection>
treadle_status Copy(int32_t index, void* to, const void* from, size_t bytes) {
  const DeviceGuard guard(index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  TREADLE_RETURN_IF_ERROR(Synchronize(index));
  if (bytes == 0) return TREADLE_OK;
  return CheckAcl(Acl().aclrtMemcpy(to, bytes, from, bytes, kDirection),
                  "aclrtMemcpy");
}

treadle_status CreateStream(int32_t index, void** stream) {
  const DeviceGuard guard(index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  return CheckAcl(Acl().aclrtCreateStream(stream), "aclrtCreateStream");
}

treadle_status DestroyStream(int32_t index, void* stream) {
  const DeviceGuard guard(index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  return CheckAcl(Acl().aclrtDestroyStream(stream), "aclrtDestroyStream");
}

treadle_status SynchronizeStream(int32_t index, void* stream) {
  const DeviceGuard guard(index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  return CheckAcl(Acl().aclrtSynchronizeStream(stream),
                  "aclrtSynchronizeStream");
}

}  // namespace
}  // namespace ascend

const treadle_device_api& DeviceApi() {
  static constexpr treadle_device_api kApi{
      .count = &ascend::Count,
      .describe = &ascend::Describe,
      .allocate = &ascend::Allocate,
      .release = &ascend::Release,
      .upload = &ascend::Copy<ascend::kAclHostToDevice>,
      .download = &ascend::Copy<ascend::kAclDeviceToHost>,
      .synchronize = &ascend::Synchronize,
      .create_stream = &ascend::CreateStream,
      .destroy_stream = &ascend::DestroyStream,
      .synchronize_stream = &ascend::SynchronizeStream};
  return kApi;
}

}  // namespace treadle
