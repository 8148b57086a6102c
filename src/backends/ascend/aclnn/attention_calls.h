// CANN's attention operators. Each chip has its own versions of them, so these
// functions are defined by the target. All tensors are dense and aligned.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_ATTENTION_CALLS_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_ATTENTION_CALLS_H_

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "backends/ascend/aclnn/sequence.h"

namespace treadle::ascend {

// The causal modes put the last query at the last key.
enum class SparseMode : int64_t {
  kNoMask = 0,
  kWholeMask = 1,
  kCausal = 3,
  kBand = 4
};

// Which keys a query sees. Every query must see one.
struct Visibility {
  static constexpr int64_t kUnlimited = std::numeric_limits<int32_t>::max();

  SparseMode mode = SparseMode::kNoMask;
  std::optional<Tensor> hidden = std::nullopt;
  int64_t keys_before = kUnlimited, keys_after = kUnlimited;
};

// The tensors are [B, S, heads, D], or [T, heads, D] where `query_ends` and
// `key_ends` say where each sequence ends.
struct FlashOperands {
  bool packed() const { return query.rank == 3; }
  const char* layout() const { return packed() ? "TND" : "BSND"; }
  int64_t heads() const { return Extent(query, -2); }

  Tensor query, key, value;
  std::vector<int64_t> query_ends, key_ends;
  double scale = 1;
  Visibility visibility;
  // The results of the forward. The softmax's are [B, heads, S, 8], or
  // [T, heads, 8], and hold each number eight times. Whatever their shape, they
  // are in the order of sequences, then heads, then tokens.
  Tensor out, softmax_max, softmax_sum;
};

struct FlashGradients {
  Tensor out, query, key, value;
};

void RunFlashAttention(Sequence& s, const FlashOperands& f);
void RunFlashAttentionGrad(Sequence& s, const FlashOperands& f,
                           const FlashGradients& grad);

// The caches are [pages, page_size, kv_heads * D].
struct PagedOperands {
  // "BSH" for a query of [B, 1, heads * D], whose lse is [B, heads, 1, 1].
  // "TND" for one of [T, heads, D], whose lse is [T, heads, 1].
  const char* layout = "TND";
  Tensor query, key_cache, value_cache, block_table;
  // With "TND", the first holds where each sequence ends.
  std::vector<int64_t> query_lengths, key_lengths;
  int64_t heads = 0, kv_heads = 0;
  double scale = 1;
  Visibility visibility;
  Tensor out;
  std::optional<Tensor> lse;
};

// Whether the layout "TND" takes such pages and heads, with a band or without.
// Both sizes are multiples of 16, up to 512.
bool TakesPackedQueries(int64_t page_size, int64_t head_size, bool has_band);

void RunInferAttention(Sequence& s, const PagedOperands& f);

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_ATTENTION_CALLS_H_
