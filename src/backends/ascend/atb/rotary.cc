// The provider atb. aclnn prepares its operands.
#include "ops/rotary.h"

#include <cstdint>
#include <string>

#include "backends/ascend/aclnn/provider.h"
#include "backends/ascend/aclnn/rotary_steps.h"
#include "backends/ascend/atb/bridge.h"
#include "backends/ascend/chip.h"
#include "backends/ascend/library.h"
#include "backends/ascend/rotary_limits.h"

namespace treadle::ascend {
namespace {

struct Bridge {
  Bridge() {
    library.Bind("treadle_atb_rope", &rope);
    if (!library.error().empty()) {
      error =
          "it needs ATB_HOME_PATH when Treadle is built, and ATB on the "
          "linker's path when it runs: " +
          library.error();
    }
  }

  Library library{"libtreadle_ascend_atb.so"};
  decltype(treadle_atb_rope)* rope = nullptr;
  std::string error;
};

const Bridge& TheBridge() {
  static const auto* const bridge = new Bridge;
  return *bridge;
}

const char* Obstacle(const RotaryProblem& p) {
  if (p.query.heads == 0 || p.key.heads == 0)
    return "it needs a query and a key";
  if (p.query.heads % p.key.heads != 0) {
    return "the query's heads must be a multiple of the key's";
  }
  if (p.rotary_dim != p.head_size) return "it rotates whole heads only";
  if (p.head_size < 16 || p.head_size > 4096) {
    return "head_size must be from 16 to 4096";
  }
  const DataType dtype = p.query.in.dtype;
  if (dtype == kF32 || p.key.in.dtype != dtype || p.query.out.dtype != dtype ||
      p.key.out.dtype != dtype) {
    return "query and key must both be float16 or both be bfloat16";
  }
  if (dtype == DataType::kBFloat16 && SharedType(p) != dtype) {
    return "bfloat16 heads need a bfloat16 table";
  }
  if (p.batch * p.tokens * p.query.heads * p.head_size > INT32_MAX) {
    return "the query has more than 2^31 elements";
  }
  return nullptr;
}

void Rotate(Sequence& s, const RotaryProblem& p) {
  const DataType dtype = p.query.in.dtype;
  // With an f16 table, ATB would compute in f16.
  const DataType table_dtype = dtype == DataType::kFloat16 ? kF32 : dtype;
  const Angles angles = ChannelAnglesOf(s, p, table_dtype);
  const Tensor lengths = s.Temporary({1}, DataType::kInt32);
  s.Fill(lengths, p.batch * p.tokens);
  const TreadleAtbRope call{
      .device = p.device.index,
      .stream = s.stream(),
      .dtype = AclTypeOf(dtype),
      .table_dtype = AclTypeOf(table_dtype),
      .tokens = p.batch * p.tokens,
      .head_size = p.head_size,
      .query_heads = p.query.heads,
      .key_heads = p.key.heads,
      .interleaved = p.interleaved,
      .query = s.Input(HeadsView(p, p.query, p.query.in), dtype).data,
      .key = s.Input(HeadsView(p, p.key, p.key.in), dtype).data,
      .query_out = s.Output(HeadsView(p, p.query, p.query.out), dtype).data,
      .key_out = s.Output(HeadsView(p, p.key, p.key.out), dtype).data,
      .cos = angles.cos.data,
      .sin = angles.sin.data,
      .lengths = lengths.data};
  uint64_t size = 0;
  const auto call_bridge = [&](void* workspace) {
    if (!s.ok()) return;
    const char* failed = "";
    const int result = TheBridge().rope(&call, workspace, &size, &failed);
    s.Check(result, failed);
  };
  call_bridge(nullptr);
  void* workspace = s.Scratch(size);
  if (s.launching()) call_bridge(workspace);
}

struct AtbRotary : AclnnProvider<AtbRotary> {
  static constexpr const char* kName = "atb";

  static const char* Unavailable() {
    if (const char* reason = AclnnUnavailable()) return reason;
    if (kAtbObstacle != nullptr) return kAtbObstacle;
    return TheBridge().error.empty() ? nullptr : TheBridge().error.c_str();
  }

  template <typename Args>
  static void Describe(Sequence& s, const Args& args) {
    if (const char* obstacle = OptionObstacle(args)) return s.Refuse(obstacle);
    const RotaryProblem p = Lower(args);
    if (IsEmpty(p)) return;
    if (const char* obstacle = Obstacle(p)) return s.Refuse(obstacle);
    Rotate(s, p);
  }
};

const Registration<AtbRotary, PlainRotaryOps> kAtbRotary;

}  // namespace
}  // namespace treadle::ascend
