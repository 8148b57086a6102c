// What every CUDA provider needs of the runtime.
#ifndef TREADLE_BACKENDS_CUDA_RUNTIME_H_
#define TREADLE_BACKENDS_CUDA_RUNTIME_H_

#include <cuda_runtime_api.h>

#include <string>

#include "core/tensor.h"

namespace treadle::cuda {

struct DeviceInfo {
  // How many blocks with this much shared memory a multiprocessor can hold.
  int BlocksThatFit(int bytes) const {
    constexpr int kReserved = 1024;  // For each block, beyond `shared_bytes`.
    return (shared_bytes + kReserved) / (bytes + kReserved);
  }

  int major = 0;
  int minor = 0;
  int sm_count = 0;
  int shared_bytes = 0;  // The most that one block can have.
  std::string problem;   // Empty if the kernels can load on it.
};

// For the index of a device that exists.
const DeviceInfo& InfoOf(int index);

// Turns an error into a status and a message.
treadle_status Check(cudaError_t error, const char* what);

inline cudaStream_t StreamOf(const Context& context) {
  return static_cast<cudaStream_t>(context.stream);
}

// Makes a device current, and restores the caller's afterwards.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

  treadle_status status() const { return status_; }

 private:
  int previous_ = -1;  // Negative if there is nothing to restore.
  treadle_status status_ = TREADLE_OK;
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_RUNTIME_H_
