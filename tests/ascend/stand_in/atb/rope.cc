// ATB's rotation.
#include <atb/atb_infer.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "ascend/stand_in/plan.h"

namespace atb {
namespace {

using namespace treadle::stand_in;  // NOLINT(google-build-using-namespace)

constexpr uint64_t kWorkspaceBytes = 3000;
constexpr int kFailed = 3;

// Contexts and operations are made to last, so only a steady flow is a leak.
int CountLasting() {
  const auto lock = Lock();
  static int made = 0;
  if (SocName().starts_with("Ascend950"))
    return StandInFault("ATB expects a 910");
  if (++made > 200)
    return StandInFault("leak: ATB's objects are made anew for each call");
  return RequireDevice("ATB");
}

std::vector<View> ViewsOf(const std::vector<Tensor>& tensors) {
  std::vector<View> views;
  for (const Tensor& tensor : tensors) {
    const auto& desc = tensor.desc;
    const Shape shape(desc.shape.dims, desc.shape.dims + desc.shape.dimNum);
    views.push_back({static_cast<char*>(tensor.deviceData), desc.dtype, shape,
                     DenseStrides(shape)});
    if (desc.format != ACL_FORMAT_ND ||
        tensor.dataSize != views.back().span_bytes())
      return {};
  }
  return views;
}

bool IsValid(const std::vector<View>& in, const std::vector<View>& out,
             int32_t coefficient) {
  if (in.size() != 5 || out.size() != 2) return false;
  const View &q = in[0], &k = in[1], &cos = in[2], &lengths = in[4];
  const int64_t tokens = cos.extent(-2), head_size = cos.extent(-1);
  for (const View& rows : {q, k, cos}) {
    if (rows.shape.size() != 2 || rows.count() == 0 ||
        rows.extent(-2) != tokens || rows.extent(-1) % head_size != 0) {
      return false;
    }
  }
  // With an f16 table it would compute in f16.
  const bool exact_types = (q.type == kF16 && cos.type == kF32) ||
                           (q.type == kBF16 && cos.type == kBF16);
  return exact_types && k.type == q.type && in[3].Matches(cos) &&
         out[0].Matches(q) && out[1].Matches(k) &&
         q.extent(-1) % k.extent(-1) == 0 && head_size >= 16 &&
         head_size <= 4096 && (coefficient == 2 || coefficient == head_size) &&
         lengths.type == kI32 && lengths.shape == Shape{1};
}

}  // namespace

int CreateContext(Context** context) {
  *context = new Context;
  return CountLasting();
}

int CreateOperation(const infer::RopeParam& param, Operation** operation) {
  *operation = new Operation(param.rotaryCoeff);
  return CountLasting();
}

int Context::SetExecuteStream(aclrtStream stream) {
  stream_ = stream;
  return 0;
}

int Operation::Setup(const VariantPack& pack, uint64_t& size,
                     Context* context) {
  const auto lock = Lock();
  if (!IsValid(ViewsOf(pack.inTensors), ViewsOf(pack.outTensors),
               coefficient_)) {
    return StandInFault("ATB's rotation does not take these tensors");
  }
  if (MustFail()) return kFailed;
  set_up_with_ = context;
  size = kWorkspaceBytes;
  return 0;
}

int Operation::Execute(const VariantPack& pack, uint8_t* workspace,
                       uint64_t size, Context* context) {
  const auto lock = Lock();
  if (std::exchange(set_up_with_, nullptr) != context ||
      context->stream_ == nullptr) {
    return StandInFault(
        "ATB's Execute expects a Setup before it, and a stream");
  }
  const std::vector<View> in = ViewsOf(pack.inTensors),
                          out = ViewsOf(pack.outTensors);
  const auto compute = [in, out, interleaved = coefficient_ != 2] {
    const int64_t tokens = in[2].shape[0];
    if (in[4].Load()[0] != static_cast<double>(tokens)) {
      StandInFault("ATB's lengths do not add up to the tokens");
    }
    for (const int side : {0, 1}) {
      out[side].Store(Rotated(in[side].Load(), in[2].Load(), in[3].Load(),
                              tokens, in[2].shape[1], interleaved));
    }
  };
  return Launch({"atb::Rope", in, out, kWorkspaceBytes, compute}, workspace,
                size, context->stream_);
}

}  // namespace atb
