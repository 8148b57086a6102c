// The provider of attention on Hopper, and what it serves.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <optional>

#include "backends/cuda/hopper/attention_kernels.h"
#include "backends/cuda/hopper/provider.h"
#include "backends/cuda/native/attention_steps.h"
#include "ops/fp8_attention.h"

namespace treadle::cuda::hopper {
namespace {

// The kernels count tokens and items in 32 bits.
constexpr int64_t kMostTokens = 1 << 28, kMostItems = 1 << 29;

const char* WhyNotServed(const AttentionProblem& p) {
  if (const char* reason = WhyNoKernel(p.device, p.query.dtype)) return reason;
  if (ChooseForward<DataType::kBFloat16>(p).launch == nullptr)
    return "it needs a head size of 64, 128 or 256, or 192 with values of 128";
  if (std::min({p.sequences, p.heads, p.query_tokens, p.key_tokens}) == 0)
    return "there are no queries or no keys";
  const int64_t tokens = std::max(p.query_tokens, p.key_tokens);
  const int64_t tiles = p.batch() * (tokens / 64);
  if (tokens >= kMostTokens || (tiles + p.sequences) * p.heads >= kMostItems)
    return "it needs fewer than 2^28 tokens, and 2^29 tiles";
  // The largest score is sought before the scale is applied.
  if (p.scoring.scale <= 0) return "it needs a positive scale";
  // The cap's series holds the slope's sixth power in f32, and a score's error
  // is up to 2e-7 of the cap.
  const float softcap = p.scoring.softcap, slope = p.scoring.scale / softcap;
  if (softcap != 0 && (softcap > 256 || slope < 1e-6F || slope > 1e3F))
    return "it needs a softcap of 256 at most, and 1e-3 to 1e6 times the scale";
  return WhyNotMapped(p.query.dtype, {{p.query, QueryShape(p, p.key_width)},
                                      {p.key, KeyShape(p, p.key_width)},
                                      {p.value, KeyShape(p, p.value_width)},
                                      {p.out, QueryShape(p, p.value_width)}});
}

struct Forward : HopperProvider {
  static ForwardKernelChoice KernelOf(const AttentionProblem& p) {
    return p.query.dtype == DataType::kBFloat16
               ? ChooseForward<DataType::kBFloat16>(p)
               : ChooseForward<DataType::kFloat16>(p);
  }

  static Answer Accepts(const Context& /*context*/, const AttentionProblem& p) {
    if (const char* reason = WhyNotServed(p)) return Refuse(reason);
    return Tuned(PlanForward(p, KernelOf(p)).WorkspaceSize(p));
  }

  static treadle_status Run(const Context& context, const AttentionProblem& p) {
    const DeviceGuard guard(p.device.index);  // Tensor maps need a context.
    TREADLE_RETURN_IF_ERROR(guard.status());
    const ForwardKernelChoice kernel = KernelOf(p);
    Schedule schedule = PlanForward(p, kernel);
    schedule.Lay(p, context.workspace);
    TREADLE_RETURN_IF_ERROR(FillOutsideSequences(context, p));
    return kernel.launch(context, p, schedule);
  }
};
const Registration<Forward, AttentionOps> kForward;

struct Backward : HopperProvider {
  static Answer Accepts(const Context& /*context*/,
                        const AttentionBackwardProblem& p) {
    if (const char* reason = WhyNotServed(p)) return Refuse(reason);
    if (const char* reason = WhyNotMapped(
            p.query.dtype, {{p.grad_out, QueryShape(p, p.value_width)},
                            {p.grad_query, QueryShape(p, p.key_width)},
                            {p.grad_key, KeyShape(p, p.key_width)},
                            {p.grad_value, KeyShape(p, p.value_width)}}))
      return Refuse(reason);
    return Tuned(PlanBackward(p).WorkspaceSize(p));
  }

  static treadle_status Run(const Context& context,
                            const AttentionBackwardProblem& p) {
    const DeviceGuard guard(p.device.index);  // Tensor maps need a context.
    TREADLE_RETURN_IF_ERROR(guard.status());
    return PlanBackward(p).Run(context, p);
  }
};
const Registration<Backward, AttentionBackwardOps> kBackward;

const char* WhyNoFloat8(const AttentionProblem& p) {
  if (p.key_width != p.value_width ||
      p.heads * p.value_width % kScaleBlock != 0)
    return "it needs heads of 128 or 256, or an even number of 64";
  if (!p.float8.HasAlignedRows())
    return "it needs dense rows of float8 that are aligned to 16 bytes";
  return nullptr;
}

struct Float8Forward : Forward {
  static Answer Accepts(const Context& context, const AttentionProblem& p) {
    if (const char* reason = WhyNoFloat8(p)) return Refuse(reason);
    return Forward::Accepts(context, p);
  }
};
const Registration<Float8Forward, OpList<AttentionFp8TilesArgs>> kFloat8Forward;

struct Float8Backward : Backward {
  static Answer Accepts(const Context& context,
                        const AttentionFp8TilesBackwardArgs& a) {
    const AttentionBackwardProblem p = Lower(a);
    if (const char* reason = WhyNoFloat8(p)) return Refuse(reason);
    for (const treadle_tensor* heads : {a.out, a.grad_out}) {
      const std::optional<Tensor> rows = TokenRows(*heads);
      if (!rows || std::abs(rows->strides[0]) >= INT32_MAX) {
        return Refuse(
            "it needs out and grad_out as rows of tokens, under 2^31 apart");
      }
    }
    return Backward::Accepts(context, p);
  }
};
const Registration<Float8Backward, OpList<AttentionFp8TilesBackwardArgs>>
    kFloat8Backward;

}  // namespace
}  // namespace treadle::cuda::hopper
