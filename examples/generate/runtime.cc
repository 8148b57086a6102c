#include "runtime.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#ifdef GENERATE_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace generate {
namespace {

using treadle::DataType;
using treadle::DeviceType;
using treadle::Tensor;

void Check(treadle_status status) { generate::Check(treadle::Status(status)); }

#ifdef GENERATE_WITH_CUDA
void Check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
  }
}
#endif

}  // namespace

void Check(const treadle::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

int64_t ByteCount(const Tensor& tensor) {
  int64_t bytes = SizeOf(static_cast<DataType>(tensor.dtype));
  for (int axis = 0; axis < tensor.rank; ++axis) bytes *= tensor.shape[axis];
  return bytes;
}

Runtime::Runtime(DeviceType type) : device_{type, 0} {
  int32_t count = 0;
  Check(treadle_device_count(static_cast<int32_t>(type), &count));
  if (type == DeviceType::kCpu) return;
#ifdef GENERATE_WITH_CUDA
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreate(&stream));
  resources_.emplace_back(stream, cudaStreamDestroy);
  context_.stream = stream;
#else
  throw std::runtime_error("this program was built without the CUDA toolkit");
#endif
}

Tensor Runtime::Allocate(DataType dtype, const std::vector<int64_t>& shape) {
  Tensor tensor(nullptr, dtype, shape, device_);
  const int32_t type = tensor.device_type;
  Check(treadle_device_allocate(type, 0, ByteCount(tensor), &tensor.data));
  resources_.emplace_back(
      tensor.data, [type](void* data) { treadle_device_free(type, 0, data); });
  return tensor;
}

void Runtime::Upload(const void* host, DataType host_dtype, const Tensor& to) {
  const auto dtype = static_cast<DataType>(to.dtype);
  std::vector<char> converted;
  if (host_dtype != dtype) {
    // Looking up the only row of a table converts it.
    const int64_t count = ByteCount(to) / SizeOf(dtype);
    const auto* bytes = static_cast<const char*>(host);
    const std::vector<char> aligned(bytes, bytes + count * SizeOf(host_dtype));
    converted.resize(ByteCount(to));
    const int32_t zero = 0;
    const Tensor ids(&zero, DataType::kInt32, {1});
    const Tensor table(aligned.data(), host_dtype, {1, count});
    const Tensor out(converted.data(), dtype, {1, count});
    Check(treadle::Embedding({}, {.ids = &ids, .table = &table, .out = &out}));
    host = converted.data();
  }
  Check(treadle_device_upload(to.device_type, 0, to.data, host, ByteCount(to)));
}

void Runtime::Download(const Tensor& from, void* host) {
  Check(treadle_device_download(from.device_type, 0, host, from.data,
                                ByteCount(from)));
}

void Runtime::Synchronize() {
  Check(treadle_device_synchronize(static_cast<int32_t>(device_.type), 0));
}

void Runtime::Copy(const Tensor& from, const Tensor& to) {
#ifdef GENERATE_WITH_CUDA
  if (auto* stream = static_cast<cudaStream_t>(context_.stream)) {
    Check(cudaMemcpyAsync(to.data, from.data, ByteCount(to),
                          cudaMemcpyDeviceToDevice, stream));
    return;
  }
#endif
  std::memcpy(to.data, from.data, ByteCount(to));
}

// The old workspace stays, since queued calls and graphs may use it.
void Runtime::GrowWorkspace(size_t size) {
  context_.workspace_size = std::max(size, 2 * context_.workspace_size);
  const auto bytes = static_cast<int64_t>(context_.workspace_size);
  context_.workspace = Allocate(DataType::kUint8, {bytes}).data;
}

std::function<void()> Runtime::Record(const std::function<void()>& work) {
  work();  // What a first call allocates, it must not allocate during capture.
#ifdef GENERATE_WITH_CUDA
  if (auto* stream = static_cast<cudaStream_t>(context_.stream)) {
    cudaGraph_t graph = nullptr;
    Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    Check(cudaStreamEndCapture(stream, &graph));
    resources_.emplace_back(graph, cudaGraphDestroy);
    cudaGraphExec_t runnable = nullptr;
    Check(cudaGraphInstantiate(&runnable, graph, 0));
    resources_.emplace_back(runnable, cudaGraphExecDestroy);
    return [runnable, stream] { Check(cudaGraphLaunch(runnable, stream)); };
  }
#endif
  return work;
}

}  // namespace generate
