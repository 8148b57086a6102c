#include "runtime.h"

#include <algorithm>
#include <stdexcept>

namespace generate {
namespace {

using treadle::DataType;
using treadle::DeviceType;
using treadle::Tensor;

void Check(treadle_status status) { generate::Check(treadle::Status(status)); }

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
  const auto number = static_cast<int32_t>(type);
  Check(treadle_stream_create(number, 0, &context_.stream));
  resources_.emplace_back(context_.stream, [number](void* stream) {
    treadle_stream_destroy(number, 0, stream);
  });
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
    const int64_t count = ByteCount(to) / SizeOf(dtype);
    const auto* bytes = static_cast<const char*>(host);
    const std::vector<char> aligned(bytes, bytes + count * SizeOf(host_dtype));
    converted.resize(ByteCount(to));
    const Tensor x(aligned.data(), host_dtype, {count});
    const Tensor out(converted.data(), dtype, {count});
    Check(treadle::Copy({}, {.x = &x, .out = &out}));
    host = converted.data();
  }
  Check(treadle_device_upload(to.device_type, 0, to.data, host, ByteCount(to)));
}

void Runtime::Download(const Tensor& from, void* host) {
  Check(treadle_device_download(from.device_type, 0, host, from.data,
                                ByteCount(from)));
}

void Runtime::Synchronize() {
  Check(treadle_stream_synchronize(static_cast<int32_t>(device_.type), 0,
                                   context_.stream));
}

void Runtime::Copy(const Tensor& from, const Tensor& to) {
  Run(treadle::CopyArgs{.x = &from, .out = &to});
}

// The old workspace stays, since queued calls and graphs may use it.
void Runtime::GrowWorkspace(size_t size) {
  context_.workspace_size = std::max(size, 2 * context_.workspace_size);
  const auto bytes = static_cast<int64_t>(context_.workspace_size);
  context_.workspace = Allocate(DataType::kUint8, {bytes}).data;
}

std::function<void()> Runtime::Record(const std::function<void()>& work) {
  work();  // What a first call allocates, it must not allocate during capture.
  const auto type = static_cast<int32_t>(device_.type);
  void* const stream = context_.stream;
  const treadle_status status = treadle_graph_begin(type, 0, stream);
  if (status == TREADLE_UNSUPPORTED) return work;
  Check(status);
  work();
  void* graph = nullptr;
  Check(treadle_graph_end(type, 0, stream, &graph));
  resources_.emplace_back(
      graph, [type](void* own) { treadle_graph_destroy(type, 0, own); });
  return [=] { Check(treadle_graph_launch(type, 0, graph, stream)); };
}

}  // namespace generate
