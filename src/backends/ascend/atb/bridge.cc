#include "backends/ascend/atb/bridge.h"

#include <acl/acl.h>
#include <atb/atb_infer.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <map>
#include <mutex>
#include <utility>

namespace {

// A context holds some device memory, and cannot be freed without waiting for
// its stream. So those that exist stay, and their number is capped.
constexpr size_t kMostStreams = 64;
constexpr int kNeoxCoefficient = 2;
constexpr int kOwnFailure = -1;

// A context's buffers rely on the order of one stream.
struct StreamState {
  atb::Context* context = nullptr;
  std::map<int32_t, atb::Operation*> ropes;  // By coefficient.
};

atb::Tensor Describe(void* data, int32_t dtype,
                     std::initializer_list<int64_t> shape) {
  atb::Tensor tensor;
  tensor.desc.dtype = static_cast<aclDataType>(dtype);
  tensor.desc.format = ACL_FORMAT_ND;
  tensor.deviceData = data;
  tensor.dataSize = dtype == ACL_FLOAT || dtype == ACL_INT32 ? 4 : 2;
  for (const int64_t extent : shape) {
    tensor.desc.shape.dims[tensor.desc.shape.dimNum++] = extent;
    tensor.dataSize *= extent;
  }
  return tensor;
}

atb::VariantPack PackOf(const TreadleAtbRope& call) {
  const auto rows = [&](void* data, int32_t dtype, int64_t heads) {
    return Describe(data, dtype, {call.tokens, heads * call.head_size});
  };
  atb::VariantPack pack;
  pack.inTensors = {rows(call.query, call.dtype, call.query_heads),
                    rows(call.key, call.dtype, call.key_heads),
                    rows(call.cos, call.table_dtype, 1),
                    rows(call.sin, call.table_dtype, 1),
                    Describe(call.lengths, ACL_INT32, {1})};
  pack.outTensors = {rows(call.query_out, call.dtype, call.query_heads),
                     rows(call.key_out, call.dtype, call.key_heads)};
  return pack;
}

int Rope(const TreadleAtbRope& call, void* workspace, uint64_t* size,
         const char** failed) {
  static auto* const mutex = new std::mutex;
  static auto* const streams =
      new std::map<std::pair<int32_t, void*>, StreamState>;
  int status = 0;
  const auto succeeds = [&](const char* function, int result) {
    *failed = function;
    status = result;
    return result == 0;
  };

  // ATB does not take null for the default stream.
  aclrtStream stream = call.stream;
  if (stream == nullptr &&
      !succeeds("aclrtCtxGetCurrentDefaultStream",
                aclrtCtxGetCurrentDefaultStream(&stream))) {
    return status;
  }
  const std::lock_guard<std::mutex> lock(*mutex);
  const std::pair<int32_t, void*> key(call.device, stream);
  if (streams->size() >= kMostStreams && streams->count(key) == 0) {
    *failed = "making an ATB context for more than 64 streams";
    return kOwnFailure;
  }
  StreamState& state = (*streams)[key];
  if (state.context == nullptr &&
      !succeeds("atb::CreateContext", atb::CreateContext(&state.context))) {
    return status;
  }
  atb::infer::RopeParam param;
  param.rotaryCoeff = call.interleaved ? static_cast<int32_t>(call.head_size)
                                       : kNeoxCoefficient;
  atb::Operation*& rope = state.ropes[param.rotaryCoeff];
  if (rope == nullptr &&
      !succeeds("atb::CreateOperation", atb::CreateOperation(param, &rope))) {
    return status;
  }
  const atb::VariantPack pack = PackOf(call);
  uint64_t needed = 0;
  if (!succeeds("ATB's SetExecuteStream",
                state.context->SetExecuteStream(stream)) ||
      !succeeds("ATB's Setup", rope->Setup(pack, needed, state.context))) {
    return status;
  }
  if (workspace == nullptr) {
    *size = needed;
    return 0;
  }
  *failed = "ATB's Execute";
  return rope->Execute(pack, static_cast<uint8_t*>(workspace), *size,
                       state.context);
}

}  // namespace

int treadle_atb_rope(const TreadleAtbRope* call, void* workspace,
                     uint64_t* size, const char** failed) {
  try {
    return Rope(*call, workspace, size, failed);
  } catch (const std::exception&) {
    *failed = "ATB, which threw an exception,";
    return kOwnFailure;
  }
}
