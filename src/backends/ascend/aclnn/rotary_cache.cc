// The provider aclnn_cache: one kernel that gathers from the table and rotates.
#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "backends/ascend/aclnn/provider.h"
#include "backends/ascend/aclnn/rotary_steps.h"
#include "backends/ascend/chip.h"
#include "backends/ascend/rotary_limits.h"
#include "ops/rotary.h"

namespace treadle::ascend {
namespace {

// CANN checks none of the limits on sizes here, and misreads or crashes.
const char* Obstacle(const RotaryProblem& p) {
  if (!p.positions) return "it gathers from the table itself";
  if (p.inverse) return "it has no inverse rotation";
  if (p.max_position == 0 || p.rotary_dim == 0) return "the table is empty";
  if (SharedType(p) != p.cos.dtype) {
    return "query and key must have the dtype of a 16-bit table";
  }
  if (p.head_size % 32 != 0 || p.rotary_dim % 32 != 0) {
    return "head_size and rotary_dim must be multiples of 32";
  }
  const int64_t floats_per_head =
      p.rotary_dim * (p.interleaved ? 10 : 8) + p.head_size;
  if (std::max(p.query.heads, p.key.heads) * floats_per_head * SizeOf(kF32) >
      kVectorBufferBytes) {
    return "one token's heads do not fit a core's buffer";
  }
  return nullptr;
}

// As [tokens, heads * head_size].
struct Rows {
  Tensor in, out;
};

Rows RowsOf(Sequence& s, const RotaryProblem& p, const RotarySide& side) {
  const int64_t tokens = p.batch * p.tokens;
  const DataType dtype = p.cos.dtype;
  if (side.heads == 0) {
    // The kernel needs both sides.
    const Rows unused{s.Temporary({tokens, p.head_size}, dtype),
                      s.Temporary({tokens, p.head_size}, dtype)};
    s.Fill(unused.in, 0.0F);
    return unused;
  }
  const int64_t width = side.heads * p.head_size;
  return {
      Reshape(s.Input(HeadsView(p, side, side.in), dtype), {tokens, width}),
      Reshape(s.Output(HeadsView(p, side, side.out), dtype), {tokens, width})};
}

// The rotated channels of the tokens outside the table, as [tokens, 1,
// channels].
Tensor SpoiledChannels(Sequence& s, const RotaryProblem& p,
                       const Tensor& outside) {
  const Tensor tokens = Reshape(outside, {outside.shape[0], 1, 1});
  if (p.rotary_dim == p.head_size) return tokens;
  const Tensor channels = s.Temporary({tokens.shape[0], 1, p.head_size}, kMask);
  s.Fill(channels, int64_t{0});
  s.Copy(channels.Slice(2, 0, p.rotary_dim), tokens);
  return channels;
}

struct RotaryCache : AclnnProvider<RotaryCache> {
  static constexpr const char* kName = "aclnn_cache";

  static void Describe(Sequence& s, const RotaryEmbeddingArgs& a) {
    if (const char* obstacle = OptionObstacle(a)) return s.Refuse(obstacle);
    const RotaryProblem p = Lower(a);
    if (IsEmpty(p)) return;
    if (const char* obstacle = Obstacle(p)) return s.Refuse(obstacle);
    const ClampedIndices positions = ClampPositions(s, p);
    const Rows query = RowsOf(s, p, p.query);
    const Rows key = RowsOf(s, p, p.key);
    // CANN reads three sections even of a null array. Zeros mean none.
    const std::vector<int64_t> mrope_sections{0, 0, 0};
    s.Call(aclnn::kRopeWithSinCosCache, positions.inside, query.in, key.in,
           s.Input(*a.cos_sin_cache, p.cos.dtype), mrope_sections, p.head_size,
           !p.interleaved, query.out, key.out);
    const Tensor spoiled = SpoiledChannels(s, p, positions.outside);
    for (const Tensor& out : {query.out, key.out}) {
      s.Call(
          aclnn::kInplaceMaskedFillScalar,
          Reshape(out, {out.shape[0], out.shape[1] / p.head_size, p.head_size}),
          spoiled, std::numeric_limits<float>::quiet_NaN());
    }
  }
};

const Registration<RotaryCache, OpList<RotaryEmbeddingArgs>> kRotaryCache;

}  // namespace
}  // namespace treadle::ascend
