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
  context_.weights_are_constant = 1;
  Check(treadle_stream_create(number, 0, &context_.stream));
  resources_.emplace_back(context_.stream, [number](void* stream) {
    treadle_stream_destroy(number, 0, stream);
  });
}

// A CPU streams weights faster from huge pages, which only large blocks get. So
// small tensors share their blocks.
Tensor Runtime::Allocate(DataType dtype, const std::vector<int64_t>& shape) {
  constexpr int64_t kBlockBytes = 32 << 20, kAlignment = 256;
  Tensor tensor(nullptr, dtype, shape, device_);
  const int64_t bytes =
      (ByteCount(tensor) + kAlignment - 1) / kAlignment * kAlignment;
  if (bytes > kBlockBytes / 8) {
    tensor.data = NewBlock(bytes).data();
    return tensor;
  }
  if (bytes > std::ssize(unused_)) unused_ = NewBlock(kBlockBytes);
  tensor.data = unused_.data();
  unused_ = unused_.subspan(bytes);
  return tensor;
}

std::span<char> Runtime::NewBlock(int64_t bytes) {
  const auto type = static_cast<int32_t>(device_.type);
  void* block = nullptr;
  Check(treadle_device_allocate(type, 0, bytes, &block));
  resources_.emplace_back(
      block, [type](void* own) { treadle_device_free(type, 0, own); });
  return {static_cast<char*>(block), static_cast<size_t>(bytes)};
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

void Runtime::Call(const treadle_operator* op, const void* args) {
  const treadle::Context context = context_;
  const auto grow = [](void* runtime, size_t size) -> void* {
    try {
      return static_cast<Runtime*>(runtime)->GrowWorkspace(size);
    } catch (const std::exception&) {
      return nullptr;  // The call then reports it.
    }
  };
  Check(treadle_call_allocating(op, &context, args, grow, this));
}

// The old workspace stays, since queued calls and graphs may use it.
void* Runtime::GrowWorkspace(size_t size) {
  context_.workspace_size = std::max(size, 2 * context_.workspace_size);
  const auto bytes = static_cast<int64_t>(context_.workspace_size);
  context_.workspace = Allocate(DataType::kUint8, {bytes}).data;
  return context_.workspace;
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
