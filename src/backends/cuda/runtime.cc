#include "backends/cuda/runtime.h"

#include <cstdio>
#include <string>
#include <vector>

#include "backends/common/provider.h"
#include "backends/cuda/kernel_code.h"
#include "backends/cuda/overlap_mode.h"

namespace treadle::cuda {
namespace {

const std::vector<DeviceInfo>& Devices() {
  static const auto* const devices = [] {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess) count = 0;
    auto* infos = new std::vector<DeviceInfo>(count);
    for (int index = 0; index < count; ++index) {
      DeviceInfo& info = (*infos)[index];
      cudaDeviceGetAttribute(&info.major, cudaDevAttrComputeCapabilityMajor,
                             index);
      cudaDeviceGetAttribute(&info.minor, cudaDevAttrComputeCapabilityMinor,
                             index);
      cudaDeviceGetAttribute(&info.sm_count, cudaDevAttrMultiProcessorCount,
                             index);
      cudaDeviceGetAttribute(&info.shared_bytes,
                             cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
      info.problem = WhyKernelsCannotLoad(index, 10 * info.major + info.minor);
    }
    return infos;
  }();
  return *devices;
}

treadle_status Count(int32_t* count) {
  if (const std::string& error = OverlapOfEnvironment().error; !error.empty())
    return treadle_fail(TREADLE_INVALID_ARGUMENT, "%s", error.c_str());
  const cudaError_t error = cudaGetDeviceCount(count);
  if (error != cudaSuccess) {
    return treadle_fail(TREADLE_UNSUPPORTED,
                        "no usable NVIDIA driver and GPU: %s",
                        cudaGetErrorString(error));
  }
  for (const DeviceInfo& info : Devices()) {
    if (info.problem.empty()) return TREADLE_OK;
  }
  if (Devices().empty())
    return treadle_fail(TREADLE_UNSUPPORTED, "no NVIDIA GPU");
  return treadle_fail(TREADLE_UNSUPPORTED, "no GPU is usable; cuda:0: %s",
                      InfoOf(0).problem.c_str());
}

treadle_status Describe(int32_t index, char* text, size_t capacity) {
  cudaDeviceProp properties{};
  TREADLE_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, index),
                                "cudaGetDeviceProperties"));
  const std::string& problem = InfoOf(index).problem;
  std::snprintf(text, capacity, "%s, sm_%d%d, %d multiprocessors, %zu MiB%s%s",
                properties.name, properties.major, properties.minor,
                properties.multiProcessorCount, properties.totalGlobalMem >> 20,
                problem.empty() ? "" : "; unusable: ", problem.c_str());
  return TREADLE_OK;
}

template <typename Body>
treadle_status OnDevice(int32_t index, const char* what, Body body) {
  const DeviceGuard guard(index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  return Check(body(), what);
}

treadle_status Allocate(int32_t index, size_t bytes, void** data) {
  return OnDevice(index, "cudaMalloc", [&] { return cudaMalloc(data, bytes); });
}

treadle_status Release(int32_t index, void* data) {
  return OnDevice(index, "cudaFree", [&] { return cudaFree(data); });
}

treadle_status Synchronize(int32_t index) {
  return OnDevice(index, "cudaDeviceSynchronize", cudaDeviceSynchronize);
}

// cudaMemcpy alone neither waits for non-blocking streams nor, from pageable
// memory, for its own end.
treadle_status Copy(int32_t index, void* to, const void* from, size_t bytes) {
  TREADLE_RETURN_IF_ERROR(Synchronize(index));
  TREADLE_RETURN_IF_ERROR(OnDevice(index, "cudaMemcpy", [&] {
    return cudaMemcpy(to, from, bytes, cudaMemcpyDefault);
  }));
  return Synchronize(index);
}

treadle_status CreateStream(int32_t index, void** stream) {
  return OnDevice(index, "cudaStreamCreate", [&] {
    return cudaStreamCreateWithFlags(reinterpret_cast<cudaStream_t*>(stream),
                                     cudaStreamNonBlocking);
  });
}

treadle_status DestroyStream(int32_t index, void* stream) {
  return OnDevice(index, "cudaStreamDestroy", [&] {
    return cudaStreamDestroy(static_cast<cudaStream_t>(stream));
  });
}

treadle_status SynchronizeStream(int32_t index, void* stream) {
  return OnDevice(index, "cudaStreamSynchronize", [&] {
    return cudaStreamSynchronize(static_cast<cudaStream_t>(stream));
  });
}

treadle_status BeginGraph(int32_t index, void* stream) {
  return OnDevice(index, "cudaStreamBeginCapture", [&] {
    return cudaStreamBeginCapture(static_cast<cudaStream_t>(stream),
                                  cudaStreamCaptureModeThreadLocal);
  });
}

treadle_status EndGraph(int32_t index, void* stream, void** graph) {
  cudaGraph_t recorded = nullptr;
  TREADLE_RETURN_IF_ERROR(OnDevice(index, "cudaStreamEndCapture", [&] {
    return cudaStreamEndCapture(static_cast<cudaStream_t>(stream), &recorded);
  }));
  const treadle_status status = OnDevice(index, "cudaGraphInstantiate", [&] {
    return cudaGraphInstantiate(reinterpret_cast<cudaGraphExec_t*>(graph),
                                recorded, 0);
  });
  cudaGraphDestroy(recorded);
  return status;
}

treadle_status LaunchGraph(int32_t index, void* graph, void* stream) {
  return OnDevice(index, "cudaGraphLaunch", [&] {
    return cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph),
                           static_cast<cudaStream_t>(stream));
  });
}

treadle_status DestroyGraph(int32_t index, void* graph) {
  return OnDevice(index, "cudaGraphExecDestroy", [&] {
    return cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph));
  });
}

}  // namespace

const DeviceInfo& InfoOf(int index) { return Devices()[index]; }

treadle_status Check(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return TREADLE_OK;
  cudaGetLastError();  // So that a later call does not report it again.
  return treadle_fail(error == cudaErrorMemoryAllocation ? TREADLE_OUT_OF_MEMORY
                                                         : TREADLE_DEVICE_ERROR,
                      "%s: %s", what, cudaGetErrorString(error));
}

DeviceGuard::DeviceGuard(int index) {
  // A thread's first call also has to bind the context, which cuBLAS expects.
  thread_local bool bound = false;
  int current = 0;
  status_ = Check(cudaGetDevice(&current), "cudaGetDevice");
  if (status_ != TREADLE_OK || (current == index && bound)) return;
  status_ = Check(cudaSetDevice(index), "cudaSetDevice");
  bound = true;
  if (current != index) previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

}  // namespace treadle::cuda

const treadle_device_api& treadle::DeviceApi() {
  static const treadle_device_api kApi{
      .count = cuda::Count,
      .describe = cuda::Describe,
      .allocate = cuda::Allocate,
      .release = cuda::Release,
      .upload = cuda::Copy,
      .download = cuda::Copy,
      .synchronize = cuda::Synchronize,
      .create_stream = cuda::CreateStream,
      .destroy_stream = cuda::DestroyStream,
      .synchronize_stream = cuda::SynchronizeStream,
      .begin_graph = cuda::BeginGraph,
      .end_graph = cuda::EndGraph,
      .launch_graph = cuda::LaunchGraph,
      .destroy_graph = cuda::DestroyGraph};
  return kApi;
}
