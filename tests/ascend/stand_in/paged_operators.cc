// The paged cache, and attention over it.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

#include "ascend/stand_in/attention.h"

namespace treadle::stand_in::attention {
namespace {

struct InferenceArguments {
  Handle query, keys, values, block_table;
  Handle query_lengths, key_lengths;
  int64_t heads, kv_heads;
  double scale;
  std::string_view layout;
  MaskOptions mask;
  int64_t inner_precise, block_size;
  bool has_lse;
  Handle out, lse;
};

void RequirePageSize(Plan& p, int64_t page_size, int64_t width, bool packed,
                     bool has_several_queries) {
  const bool is_any_size = Is950() && (width == 64 || width == 128);
  p.Require(page_size % 16 == 0 && page_size <= (is_any_size ? 1024 : 512),
            "pages of a multiple of 16 tokens, within the limit");
  p.Require(is_any_size || !has_several_queries || page_size % 128 == 0,
            "pages of a multiple of 128 tokens for several queries");
  p.Require(Is950() || !packed || (page_size <= 128 && width <= 256),
            "pages of up to 128 tokens and a head size up to 256 for TND");
}

// Its keys are counted through the pages that the sequences see, in order.
std::vector<TokenRange> InferenceSequences(Plan& p, const InferenceArguments& a,
                                           const View& query) {
  const bool packed = a.layout == "TND";
  const Shape queries = p.Integers(a.query_lengths);
  const Shape keys = p.Integers(a.key_lengths);
  const bool agree = !keys.empty() && queries.size() == keys.size();
  p.Require(agree && query.shape.size() == 3 &&
                query.shape[0] == (packed ? queries.back() : std::ssize(keys)),
            "lengths for each sequence, which cover the query");
  p.Require(packed ? keys.size() <= 4096 && query.shape[0] <= kMostTokens
                   : keys.size() <= 65536,
            "fewer sequences or tokens");
  p.Require(packed || (a.layout == "BSH" && query.extent(-2) == 1),
            "TND, or BSH with one query");
  std::vector<TokenRange> sequences;
  TokenRange next{};
  for (size_t i = 0; agree && i < keys.size(); ++i) {
    next.first_query += next.queries;
    next.first_key += next.keys;
    next.queries = packed ? queries[i] - next.first_query : queries[i];
    next.keys = keys[i];
    p.Require(
        next.queries >= 0 && next.keys >= 0 && (packed || next.queries == 1),
        "lengths within the query, and none negative");
    sequences.push_back(next);
  }
  return sequences;
}

// Empty after a fault.
Values TokensInPages(const View& cache, const View& table,
                     const std::vector<TokenRange>& sequences) {
  const Values pages = table.Load();
  const int64_t page_size = cache.shape[1];
  Values tokens;
  for (int64_t row = 0; row < std::ssize(sequences); ++row) {
    const int64_t keys = sequences[row].keys;
    for (int64_t column = 0; column * page_size < keys; ++column) {
      const auto index =
          static_cast<int64_t>(pages[row * table.shape[1] + column]);
      if (index < 0 || index >= cache.shape[0]) {
        StandInFault("attention reads a page outside the cache");
        return {};
      }
      View page = cache;
      page.data += index * cache.strides[0] * BytesOf(cache.type);
      page.shape = {1, std::min(page_size, keys - column * page_size),
                    cache.shape[2]};
      const Values loaded = page.Load();
      tokens.insert(tokens.end(), loaded.begin(), loaded.end());
    }
  }
  return tokens;
}

int PlanInference(Plan& p, const InferenceArguments& a) {
  const bool packed = a.layout == "TND";
  const std::vector<Handle> keys = p.Members(a.keys),
                            values = p.Members(a.values);
  p.Require(keys.size() == 1 && values.size() == 1, "one cache in each list");
  const View query = p.In(a.query), table = p.In(a.block_table);
  const View key = p.In(keys.at(0)), value = p.In(values.at(0));
  const View out = p.Out(a.out), lse = a.has_lse ? p.Out(a.lse) : View{};
  const int64_t width = key.extent(-1) / std::max<int64_t>(a.kv_heads, 1);
  p.Require(
      (query.type == kF16 || query.type == kBF16) && key.type == query.type &&
          value.Matches(key) && out.Matches(query),
      "one 16-bit dtype, caches of one shape, and an output like the query");
  p.Require(a.kv_heads > 0 && a.heads % a.kv_heads == 0 &&
                (Is950() || (a.heads <= 256 && a.heads <= 64 * a.kv_heads)),
            "at most 256 heads, and 64 for each of the keys'");
  p.Require(key.shape.size() == 3 && key.extent(-2) == a.block_size &&
                key.extent(-1) == a.kv_heads * width && key.extent(-1) <= 65535,
            "caches of [pages, block size, H], with H up to 65535");
  p.Require(width <= 512 && (Is950() || !packed || width % 16 == 0) &&
                query.count() == query.shape[0] * a.heads * width,
            "one head size up to 512, a multiple of 16 for several queries");
  p.Require(a.inner_precise == 0, "high precision");
  RequireScale(p, query.type, a.mask.mask, a.scale);
  p.Require(!a.has_lse ||
                (lse.type == kF32 &&
                 lse.shape == (packed ? Shape{query.shape[0], a.heads, 1}
                                      : Shape{query.shape[0], a.heads, 1, 1})),
            "an lse in f32 for each query");
  const std::vector<TokenRange> sequences = InferenceSequences(p, a, query);
  int64_t pages = 0, columns = 0;
  bool has_several_queries = false;
  for (const TokenRange& each : sequences) {
    const int64_t own = (each.keys + key.extent(-2) - 1) / key.extent(-2);
    pages += own;
    columns = std::max(columns, own);
    has_several_queries |= each.queries > 1;
  }
  RequirePageSize(p, a.block_size, width, packed, has_several_queries);
  // vllm-ascend had to take back its band on CANN 8, for a head size of 256.
  p.Require(Is950() || a.mask.sparse_mode != 4 || width == 64 || width == 128 ||
                width == 192,
            "a head size of 64, 128 or 192 with a band");
  p.Require(table.type == kI32 && table.shape.size() == 2 &&
                table.shape[0] == std::ssize(sequences) &&
                table.shape[1] >= columns,
            "an int32 table with the pages of each sequence");
  p.Require(pages <= key.shape[0],
            "as many pages as the sequences have together");
  p.Require(packed || a.mask.sparse_mode == 0,
            "no sparse mode, which one query in BSH ignores");
  const AttentionInputs described{query.type, a.heads,
                                  a.kv_heads, width,
                                  width,      static_cast<float>(a.scale),
                                  sequences,  ScoreMask(p, a.mask, sequences)};
  return p.Finish([=] {
    AttentionInputs in = described;
    in.query = query.Load();
    in.key = TokensInPages(key, table, sequences);
    in.value = TokensInPages(value, table, sequences);
    if (in.key.empty()) return;
    const AttentionResults results = ComputeAttention(in);
    out.Store(results.out);
    if (lse.data != nullptr) lse.Store(results.lse);
  });
}

}  // namespace

// The tensors and arrays that both versions start with.
#define STAND_IN_INFERENCE_INPUTS                                      \
  Handle query, Handle keys, Handle values, Handle bias, Handle mask,  \
      Handle query_lengths, Handle key_lengths, Handle dequant_scale1, \
      Handle quant_scale1, Handle dequant_scale2, Handle quant_scale2, \
      Handle quant_offset2, Handle cache_scale, Handle cache_offset,   \
      Handle block_table, Handle query_padding, Handle key_padding,    \
      Handle key_scale, Handle key_offset, Handle value_scale,         \
      Handle value_offset, Handle key_prefix, Handle value_prefix,     \
      Handle prefix_length, Handle query_rope, Handle key_rope,        \
      Handle key_rope_scale
#define STAND_IN_ABSENT_INFERENCE_INPUTS                                    \
  bias, dequant_scale1, quant_scale1, dequant_scale2, quant_scale2,         \
      quant_offset2, cache_scale, cache_offset, query_padding, key_padding, \
      key_scale, key_offset, value_scale, value_offset, key_prefix,         \
      value_prefix, prefix_length, query_rope, key_rope, key_rope_scale
#define STAND_IN_INFERENCE_ARGUMENTS             \
  {query,                                        \
   keys,                                         \
   values,                                       \
   block_table,                                  \
   query_lengths,                                \
   key_lengths,                                  \
   heads,                                        \
   kv_heads,                                     \
   scale,                                        \
   layout,                                       \
   {mask, sparse_mode, pre_tokens, next_tokens}, \
   inner_precise,                                \
   block_size,                                   \
   has_lse,                                      \
   out,                                          \
   lse}

STAND_IN_OPERATOR(FusedInferAttentionScoreV3, STAND_IN_INFERENCE_INPUTS,
                  int64_t heads, double scale, int64_t pre_tokens,
                  int64_t next_tokens, const char* layout, int64_t kv_heads,
                  int64_t sparse_mode, int64_t inner_precise,
                  int64_t block_size, int64_t /*cache_mode*/, bool has_lse,
                  int64_t /*key_mode*/, int64_t /*value_mode*/, Handle out,
                  Handle lse) {
  STAND_IN_PLAN(p);
  p.Require(!Is950(), "a 910");
  RequireAbsent(p, {STAND_IN_ABSENT_INFERENCE_INPUTS});
  return PlanInference(p, STAND_IN_INFERENCE_ARGUMENTS);
}

STAND_IN_OPERATOR(FusedInferAttentionScoreV5, STAND_IN_INFERENCE_INPUTS,
                  Handle query_scale, Handle sinks, Handle first_query,
                  Handle first_key, int64_t heads, double scale,
                  int64_t pre_tokens, int64_t next_tokens, const char* layout,
                  int64_t kv_heads, int64_t sparse_mode, int64_t inner_precise,
                  int64_t block_size, int64_t /*cache_mode*/, bool has_lse,
                  int64_t /*key_mode*/, int64_t /*value_mode*/,
                  int64_t /*query_mode*/, int64_t bias_type, Handle out,
                  Handle lse) {
  STAND_IN_PLAN(p);
  p.Require(Is950(), "a 950");
  p.Require(bias_type == 0, "a type of bias of 0");
  RequireAbsent(p, {STAND_IN_ABSENT_INFERENCE_INPUTS, query_scale, sinks,
                    first_query, first_key});
  return PlanInference(p, STAND_IN_INFERENCE_ARGUMENTS);
}

STAND_IN_OPERATOR(ScatterPaKvCache, Handle key_input, Handle key_output,
                  Handle slot_input, Handle value_input, Handle value_output,
                  Handle compress_lengths, Handle compress_offsets,
                  Handle lengths, const char* cache_mode,
                  const char* scatter_mode, Handle strides, Handle offsets) {
  STAND_IN_PLAN(p);
  const View key = p.In(key_input), value = p.In(value_input);
  const View key_cache = p.Out(key_output), value_cache = p.Out(value_output);
  const View slots = p.In(slot_input);
  const int64_t pages = key_cache.extent(-4), page_size = key_cache.extent(-3);
  const int64_t tokens = slots.count(), heads = key.extent(-2);
  RequireAbsent(p, {compress_lengths, compress_offsets, lengths});
  p.Require(std::string_view(cache_mode) == "Norm" &&
                std::string_view(scatter_mode) == "None" &&
                p.Integers(strides).size() == 2 &&
                p.Integers(offsets).size() == 2,
            "the plain modes, with two strides and two offsets");
  p.Require(key.type == kF16 || key.type == kBF16 || key.type == kI8 ||
                (Is950() && key.type == kF32),
            "16 bits or int8, or on the 950 f32");
  for (const auto& [token, cache] :
       {std::pair(key, key_cache), std::pair(value, value_cache)}) {
    p.Require(token.type == key.type && cache.type == key.type, "one dtype");
    p.Require(
        token.shape == Shape{tokens, heads, token.extent(-1)} &&
            cache.shape == Shape{pages, page_size, heads, token.extent(-1)},
        "a token for each slot, with the heads of its cache");
  }
  p.Require(
      slots.shape.size() == 1 && (slots.type == kI32 || slots.type == kI64),
      "a vector of int32 or int64 slots");
  p.Require(tokens <= pages * page_size, "no more tokens than slots");
  return p.Finish([=] {
    const Values places = slots.Load();
    for (int64_t i = 0; i < tokens; ++i) {
      const auto slot = static_cast<int64_t>(places[i]);
      if (slot < 0) continue;
      if (slot >= pages * page_size) {
        StandInFault("aclnnScatterPaKvCache writes outside the cache");
        return;
      }
      for (const auto& [token, cache] :
           {std::pair(key, key_cache), std::pair(value, value_cache)}) {
        const int64_t bytes = token.strides[0] * BytesOf(token.type);
        std::memcpy(cache.data + slot * bytes, token.data + i * bytes, bytes);
      }
    }
  });
}

}  // namespace treadle::stand_in::attention
