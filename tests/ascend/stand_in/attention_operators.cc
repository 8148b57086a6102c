// Attention for training and for inference, and the paged cache.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "ascend/stand_in/plan.h"

namespace treadle::stand_in {
namespace {

constexpr int64_t kMostTokens = int64_t{1} << 20;
constexpr int64_t kTriangleSide = 2048;
constexpr int64_t kCopiesOfStatistic = 8;

void RequireAbsent(Plan& p, std::initializer_list<Handle> arguments) {
  p.Require(std::ranges::count(arguments, nullptr) == std::ssize(arguments),
            "none of the optional arguments that the stand-in lacks");
}

// The second product takes its factor in the inputs' dtype.
void RoundTo(int type, Values* values) {
  std::vector<float> memory(values->size());
  const View view{
      reinterpret_cast<char*>(memory.data()), type, {std::ssize(*values)}, {1}};
  view.Store(*values);
  *values = view.Load();
}

double InnerProduct(const double* a, const double* b, int64_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

void AddScaled(double factor, const double* row, int64_t count, double* sums) {
  for (int64_t i = 0; i < count; ++i) sums[i] += factor * row[i];
}

// The tokens of one sequence, counted through a whole tensor.
struct TokenRange {
  int64_t first_query, queries, first_key, keys;
};

struct MaskOptions {
  Handle mask;
  int64_t sparse_mode, pre_tokens, next_tokens;
};

// Which scores count. A hidden key still has its value multiplied by 0.
class ScoreMask {
 public:
  ScoreMask(Plan& p, const MaskOptions& options,
            const std::vector<TokenRange>& sequences)
      : mode_(options.sparse_mode) {
    if (options.mask == nullptr) {
      p.Require(mode_ == 0, "a mask with a sparse mode");
      return;
    }
    mask_ = p.In(options.mask);
    p.Require(mask_.type == kBool, "a mask of bools");
    p.Require(mode_ == 1 || mode_ == 3 || mode_ == 4,
              "a sparse mode that the stand-in has");
    if (mode_ == 1) {
      p.Require(
          !sequences.empty() &&
              mask_.shape == Shape{std::ssize(sequences), 1,
                                   sequences[0].queries, sequences[0].keys},
          "a whole mask for each row of a batch");
      return;
    }
    p.Require(mask_.shape == Shape{kTriangleSide, kTriangleSide},
              "a mask of 2048 by 2048");
    before_ = mode_ == 4 ? options.pre_tokens : kAny;
    after_ = mode_ == 4 ? options.next_tokens : 0;
    p.Require(before_ + after_ >= 0, "a band that is not empty");
    for (const TokenRange& each : sequences) {
      p.Require(each.queries <= each.keys + after_, "a key for every query");
    }
  }

  // When the work runs.
  bool IsRight() const {
    if (mode_ < 3) return true;
    static const std::vector<char> kRows = [] {
      std::vector<char> rows(2 * kTriangleSide);
      std::fill(rows.begin() + kTriangleSide, rows.end(), 1);
      return rows;
    }();
    for (int64_t row = 0; row < kTriangleSide; ++row) {
      if (std::memcmp(mask_.data + row * kTriangleSide,
                      &kRows[kTriangleSide - 1 - row], kTriangleSide) != 0) {
        StandInFault("attention expects a mask of what is above the diagonal");
        return false;
      }
    }
    return true;
  }

  bool Hides(int64_t index, const TokenRange& range, int64_t query,
             int64_t key) const {
    if (mode_ == 1) {
      return mask_.data[(index * range.queries + query) * range.keys + key] !=
             0;
    }
    const int64_t position = query + range.keys - range.queries;
    return key < position - before_ || key > position + after_;
  }

 private:
  static constexpr int64_t kAny = std::numeric_limits<int32_t>::max();

  int64_t mode_;
  int64_t before_ = kAny, after_ = kAny;
  View mask_;
};

// An attention's inputs, as [tokens, heads, columns].
struct AttentionInputs {
  // Calls visit(the query's row, its statistic's row, its first key's row, its
  // scaled scores). A key's row is `kv_heads` after the one before.
  template <typename Visit>
  void ForEachQuery(Visit visit) const {
    if (!mask.IsRight()) return;
    Values scores;
    for (int64_t index = 0; index < std::ssize(sequences); ++index) {
      const TokenRange& range = sequences[index];
      for (int64_t i = 0; i < heads * range.queries; ++i) {
        const int64_t head = i / range.queries, token = i % range.queries;
        const int64_t row = (range.first_query + token) * heads + head;
        const int64_t first =
            range.first_key * kv_heads + head / (heads / kv_heads);
        scores.assign(range.keys, -std::numeric_limits<double>::infinity());
        bool sees_a_key = false;
        for (int64_t j = 0; j < range.keys; ++j) {
          if (mask.Hides(index, range, token, j)) continue;
          sees_a_key = true;
          scores[j] = static_cast<float>(
              scale * InnerProduct(&query[row * width],
                                   &key[(first + j * kv_heads) * width],
                                   width));
        }
        if (!sees_a_key) {
          StandInFault("attention expects a key for every query");
          return;
        }
        visit(row, range.first_query * heads + i, first, scores);
      }
    }
  }

  int type;
  int64_t heads, kv_heads, width, value_width;
  float scale;
  std::vector<TokenRange> sequences;
  ScoreMask mask;
  Values query = {}, key = {}, value = {};
};

struct AttentionResults {
  Values out;
  Values maxima, sums;  // By sequence, then head, then token.
  Values lse;           // By token, then head.
};

AttentionResults ComputeAttention(const AttentionInputs& in) {
  const int64_t rows = std::ssize(in.query) / in.width;
  AttentionResults r{Values(rows * in.value_width), Values(rows), Values(rows),
                     Values(rows)};
  in.ForEachQuery([&](int64_t row, int64_t at, int64_t first, Values& weights) {
    r.maxima[at] = std::ranges::max(weights);
    for (double& weight : weights) {
      weight = std::exp(weight - r.maxima[at]);
      r.sums[at] += weight;
    }
    r.lse[row] = r.maxima[at] + std::log(r.sums[at]);
    RoundTo(in.type, &weights);
    for (int64_t j = 0; j < std::ssize(weights); ++j) {
      AddScaled(weights[j] / r.sums[at],
                &in.value[(first + j * in.kv_heads) * in.value_width],
                in.value_width, &r.out[row * in.value_width]);
    }
  });
  return r;
}

// What the forward and the backward of training share.
struct TrainingArguments {
  Handle query, key, value;
  Handle query_ends, key_ends;
  double scale, keep_prob;
  int64_t heads;
  std::string_view layout;
  MaskOptions mask;
  Handle softmax_max, softmax_sum, out;
};

std::vector<TokenRange> TrainingSequences(Plan& p, const TrainingArguments& a,
                                          const View& query, const View& key) {
  std::vector<TokenRange> sequences;
  if (a.layout != "TND") {
    const int64_t queries = query.extent(-3), keys = key.extent(-3);
    p.Require(a.layout == "BSND" && query.shape.size() == 4 &&
                  key.extent(-4) == query.extent(-4),
              "BSND or TND, and tensors of that layout");
    p.Require(
        !Is950() || query.extent(-4) * std::max(queries, keys) <= kMostTokens,
        "at most 1M tokens");
    for (int64_t i = 0; i < query.extent(-4); ++i) {
      sequences.push_back({i * queries, queries, i * keys, keys});
    }
    return sequences;
  }
  const Shape query_ends = p.Integers(a.query_ends);
  const Shape key_ends = p.Integers(a.key_ends);
  const bool agree =
      !query_ends.empty() && query_ends.size() == key_ends.size();
  p.Require(agree && query.shape.size() == 3 &&
                query_ends.back() == query.shape[0] &&
                key_ends.back() == key.shape[0],
            "packed tensors whose sequences end at their last tokens");
  p.Require(query_ends.size() <= (Is950() ? 20000 : 2048), "fewer sequences");
  for (size_t i = 0; agree && i < query_ends.size(); ++i) {
    const int64_t first_query = i > 0 ? query_ends[i - 1] : 0;
    const int64_t first_key = i > 0 ? key_ends[i - 1] : 0;
    const TokenRange& added = sequences.emplace_back(
        TokenRange{first_query, query_ends[i] - first_query, first_key,
                   key_ends[i] - first_key});
    p.Require(added.queries >= 0 && added.keys >= (added.queries > 0 ? 1 : 0),
              "ends that do not fall, and a key for every query");
  }
  return sequences;
}

class Training {
 public:
  Training(Plan& p, const TrainingArguments& a, bool is_backward)
      : query(p.In(a.query)),
        key(p.In(a.key)),
        value(p.In(a.value)),
        out(is_backward ? p.In(a.out) : p.Out(a.out)),
        maxima(is_backward ? p.In(a.softmax_max) : p.Out(a.softmax_max)),
        sums(is_backward ? p.In(a.softmax_sum) : p.Out(a.softmax_sum)),
        sequences_(TrainingSequences(p, a, query, key)),
        mask_(p, a.mask, sequences_),
        scale_(static_cast<float>(a.scale)) {
    const bool packed = a.layout == "TND";
    const auto with_columns = [](Shape shape, int64_t columns) {
      shape.back() = columns;
      return shape;
    };
    p.Require(query.is_float() && key.type == query.type &&
                  value.type == query.type && out.type == query.type,
              "one float dtype");
    p.Require(a.heads == query.extent(-2) && a.heads <= 256 &&
                  a.heads % key.extent(-2) == 0,
              "at most 256 heads, a multiple of the keys'");
    // The documents of CANN 8 give the packed gradient less.
    const int64_t widest = is_backward && packed && !Is950() ? 512 : 768;
    p.Require(key.extent(-1) == query.extent(-1) && key.extent(-1) <= widest &&
                  value.extent(-1) <= key.extent(-1),
              "a head size within its limit, and values that are no wider");
    p.Require(std::max(query.extent(-3), key.extent(-3)) <= kMostTokens,
              "at most 1M tokens");
    p.Require(key.shape.size() == query.shape.size() &&
                  value.shape == with_columns(key.shape, value.extent(-1)) &&
                  out.shape == with_columns(query.shape, value.extent(-1)),
              "values like the keys, and an output like the query");
    const Shape statistic =
        packed ? Shape{query.extent(-3), a.heads, kCopiesOfStatistic}
               : Shape{query.extent(-4), a.heads, query.extent(-3),
                       kCopiesOfStatistic};
    p.Require(maxima.type == kF32 && maxima.shape == statistic &&
                  sums.Matches(maxima),
              "the softmax's maxima and sums in f32, eight times each");
    p.Require(a.keep_prob == 1, "no dropout, which the stand-in lacks");
    p.Require(!packed || a.mask.sparse_mode != 1, "no whole mask for TND");
  }

  AttentionInputs Load() const {
    return {
        query.type,       query.extent(-2), key.extent(-2), query.extent(-1),
        value.extent(-1), scale_,           sequences_,     mask_,
        query.Load(),     key.Load(),       value.Load()};
  }

  View query, key, value, out, maxima, sums;

 private:
  std::vector<TokenRange> sequences_;
  ScoreMask mask_;
  float scale_;
};

int PlanTrainingForward(Plan& p, const TrainingArguments& a) {
  const Training t(p, a, /*is_backward=*/false);
  return p.Finish([=] {
    const AttentionResults results = ComputeAttention(t.Load());
    const auto repeated = [](const Values& statistic) {
      Values copies;
      for (const double each : statistic) {
        copies.insert(copies.end(), kCopiesOfStatistic, each);
      }
      return copies;
    };
    t.out.Store(results.out);
    t.maxima.Store(repeated(results.maxima));
    t.sums.Store(repeated(results.sums));
  });
}

int PlanTrainingBackward(Plan& p, const TrainingArguments& a, Handle grad_out,
                         Handle grad_query, Handle grad_key,
                         Handle grad_value) {
  const Training t(p, a, /*is_backward=*/true);
  const View dy = p.In(grad_out), dq = p.Out(grad_query), dk = p.Out(grad_key),
             dv = p.Out(grad_value);
  p.Require(dy.Matches(t.out) && dq.Matches(t.query) && dk.Matches(t.key) &&
                dv.Matches(t.value),
            "gradients like their tensors");
  return p.Finish([=] {
    const AttentionInputs in = t.Load();
    const Values up = dy.Load(), out = t.out.Load();
    const Values maxima = t.maxima.Load(), sums = t.sums.Load();
    Values of_query(dq.count()), of_key(dk.count()), of_value(dv.count());
    Values of_scores;
    const int64_t width = in.width, columns = in.value_width;
    in.ForEachQuery([&](int64_t row, int64_t at, int64_t first,
                        Values& weights) {
      const double* upstream = &up[row * columns];
      const double delta = InnerProduct(upstream, &out[row * columns], columns);
      of_scores.resize(weights.size());
      for (int64_t j = 0; j < std::ssize(weights); ++j) {
        // Each key meets one of the copies.
        const int64_t copy = at * kCopiesOfStatistic + j % kCopiesOfStatistic;
        const double* value = &in.value[(first + j * in.kv_heads) * columns];
        weights[j] = std::exp(weights[j] - maxima[copy]) / sums[copy];
        of_scores[j] =
            weights[j] * (InnerProduct(upstream, value, columns) - delta);
      }
      RoundTo(in.type, &weights);
      RoundTo(in.type, &of_scores);
      for (int64_t j = 0; j < std::ssize(weights); ++j) {
        const int64_t key = first + j * in.kv_heads;
        const double factor = of_scores[j] * in.scale;
        AddScaled(factor, &in.key[key * width], width, &of_query[row * width]);
        AddScaled(factor, &in.query[row * width], width, &of_key[key * width]);
        AddScaled(weights[j], upstream, columns, &of_value[key * columns]);
      }
    });
    dq.Store(of_query);
    dk.Store(of_key);
    dv.Store(of_value);
  });
}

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

STAND_IN_OPERATOR(FlashAttentionScore, Handle query, Handle key, Handle value,
                  Handle bias, Handle dropout, Handle padding, Handle mask,
                  Handle prefix, double scale, double keep_prob,
                  int64_t pre_tokens, int64_t next_tokens, int64_t heads,
                  const char* layout, int64_t /*inner_precise*/,
                  int64_t sparse_mode, Handle softmax_max, Handle softmax_sum,
                  Handle /*softmax*/, Handle out) {
  STAND_IN_PLAN(p);
  p.Require(!Is950(), "a 910");
  RequireAbsent(p, {bias, dropout, padding, prefix});
  return PlanTrainingForward(p, {query,
                                 key,
                                 value,
                                 nullptr,
                                 nullptr,
                                 scale,
                                 keep_prob,
                                 heads,
                                 layout,
                                 {mask, sparse_mode, pre_tokens, next_tokens},
                                 softmax_max,
                                 softmax_sum,
                                 out});
}

STAND_IN_OPERATOR(FlashAttentionVarLenScore, Handle query, Handle key,
                  Handle value, Handle bias, Handle dropout, Handle padding,
                  Handle mask, Handle prefix, Handle query_ends,
                  Handle key_ends, double scale, double keep_prob,
                  int64_t pre_tokens, int64_t next_tokens, int64_t heads,
                  const char* layout, int64_t /*inner_precise*/,
                  int64_t sparse_mode, Handle softmax_max, Handle softmax_sum,
                  Handle /*softmax*/, Handle out) {
  STAND_IN_PLAN(p);
  p.Require(!Is950() && std::string_view(layout) == "TND", "a 910, and TND");
  RequireAbsent(p, {bias, dropout, padding, prefix});
  return PlanTrainingForward(p, {query,
                                 key,
                                 value,
                                 query_ends,
                                 key_ends,
                                 scale,
                                 keep_prob,
                                 heads,
                                 layout,
                                 {mask, sparse_mode, pre_tokens, next_tokens},
                                 softmax_max,
                                 softmax_sum,
                                 out});
}

STAND_IN_OPERATOR(FlashAttentionScoreV4, Handle query, Handle key, Handle value,
                  Handle bias, Handle dropout, Handle padding, Handle mask,
                  Handle query_rope, Handle key_rope, Handle query_scale,
                  Handle key_scale, Handle value_scale, Handle sinks,
                  Handle prefix, Handle query_ends, Handle key_ends,
                  Handle first_query, Handle first_key, double scale,
                  double keep_prob, int64_t pre_tokens, int64_t next_tokens,
                  int64_t heads, const char* layout, int64_t /*inner_precise*/,
                  int64_t sparse_mode, int64_t /*out_dtype*/, int64_t bias_type,
                  const char* softmax_layout, int64_t /*seed*/,
                  int64_t /*offset*/, Handle softmax_max, Handle softmax_sum,
                  Handle /*softmax*/, Handle out) {
  STAND_IN_PLAN(p);
  p.Require(Is950(), "a 950");
  p.Require(bias_type == 1 && *softmax_layout == 0,
            "a type of bias of 1, and the softmax's own layout");
  RequireAbsent(
      p, {bias, dropout, padding, query_rope, key_rope, query_scale, key_scale,
          value_scale, sinks, prefix, first_query, first_key});
  return PlanTrainingForward(p, {query,
                                 key,
                                 value,
                                 query_ends,
                                 key_ends,
                                 scale,
                                 keep_prob,
                                 heads,
                                 layout,
                                 {mask, sparse_mode, pre_tokens, next_tokens},
                                 softmax_max,
                                 softmax_sum,
                                 out});
}

STAND_IN_OPERATOR(FlashAttentionScoreGrad, Handle query, Handle key,
                  Handle value, Handle dy, Handle bias, Handle dropout,
                  Handle padding, Handle mask, Handle softmax_max,
                  Handle softmax_sum, Handle /*softmax*/, Handle out,
                  Handle prefix, double scale, double keep_prob,
                  int64_t pre_tokens, int64_t next_tokens, int64_t heads,
                  const char* layout, int64_t /*inner_precise*/,
                  int64_t sparse_mode, Handle dq, Handle dk, Handle dv,
                  Handle dbias) {
  STAND_IN_PLAN(p);
  p.Require(!Is950(), "a 910");
  RequireAbsent(p, {bias, dropout, padding, prefix, dbias});
  return PlanTrainingBackward(p,
                              {query,
                               key,
                               value,
                               nullptr,
                               nullptr,
                               scale,
                               keep_prob,
                               heads,
                               layout,
                               {mask, sparse_mode, pre_tokens, next_tokens},
                               softmax_max,
                               softmax_sum,
                               out},
                              dy, dq, dk, dv);
}

STAND_IN_OPERATOR(FlashAttentionUnpaddingScoreGrad, Handle query, Handle key,
                  Handle value, Handle dy, Handle bias, Handle dropout,
                  Handle padding, Handle mask, Handle softmax_max,
                  Handle softmax_sum, Handle /*softmax*/, Handle out,
                  Handle prefix, Handle query_ends, Handle key_ends,
                  double scale, double keep_prob, int64_t pre_tokens,
                  int64_t next_tokens, int64_t heads, const char* layout,
                  int64_t /*inner_precise*/, int64_t sparse_mode, Handle dq,
                  Handle dk, Handle dv, Handle dbias) {
  STAND_IN_PLAN(p);
  p.Require(!Is950() && std::string_view(layout) == "TND", "a 910, and TND");
  RequireAbsent(p, {bias, dropout, padding, prefix, dbias});
  return PlanTrainingBackward(p,
                              {query,
                               key,
                               value,
                               query_ends,
                               key_ends,
                               scale,
                               keep_prob,
                               heads,
                               layout,
                               {mask, sparse_mode, pre_tokens, next_tokens},
                               softmax_max,
                               softmax_sum,
                               out},
                              dy, dq, dk, dv);
}

STAND_IN_OPERATOR(FlashAttentionScoreGradV4, Handle query, Handle key,
                  Handle value, Handle dy, Handle bias, Handle dropout,
                  Handle padding, Handle mask, Handle softmax_max,
                  Handle softmax_sum, Handle /*softmax*/, Handle out,
                  Handle sinks, Handle query_rope, Handle key_rope,
                  Handle query_scale, Handle key_scale, Handle value_scale,
                  Handle dy_scale, Handle out_scale, Handle prefix,
                  Handle query_ends, Handle key_ends, Handle first_query,
                  Handle first_key, double scale, double keep_prob,
                  int64_t pre_tokens, int64_t next_tokens, int64_t heads,
                  const char* layout, const char* softmax_layout,
                  int64_t /*inner_precise*/, int64_t sparse_mode,
                  int64_t bias_type, int64_t /*seed*/, int64_t /*offset*/,
                  int64_t /*out_dtype*/, Handle dq, Handle dk, Handle dv,
                  Handle dq_rope, Handle dk_rope, Handle dbias, Handle dsinks) {
  STAND_IN_PLAN(p);
  p.Require(Is950(), "a 950");
  p.Require(bias_type == 1 && *softmax_layout == 0,
            "a type of bias of 1, and the softmax's own layout");
  RequireAbsent(
      p, {bias, dropout, padding, sinks, query_rope, key_rope, query_scale,
          key_scale, value_scale, dy_scale, out_scale, prefix, first_query,
          first_key, dq_rope, dk_rope, dbias, dsinks});
  return PlanTrainingBackward(p,
                              {query,
                               key,
                               value,
                               query_ends,
                               key_ends,
                               scale,
                               keep_prob,
                               heads,
                               layout,
                               {mask, sparse_mode, pre_tokens, next_tokens},
                               softmax_max,
                               softmax_sum,
                               out},
                              dy, dq, dk, dv);
}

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
  return PlanInference(p, {query,
                           keys,
                           values,
                           block_table,
                           query_lengths,
                           key_lengths,
                           heads,
                           kv_heads,
                           scale,
                           layout,
                           {mask, sparse_mode, pre_tokens, next_tokens},
                           inner_precise,
                           block_size,
                           has_lse,
                           out,
                           lse});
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
  return PlanInference(p, {query,
                           keys,
                           values,
                           block_table,
                           query_lengths,
                           key_lengths,
                           heads,
                           kv_heads,
                           scale,
                           layout,
                           {mask, sparse_mode, pre_tokens, next_tokens},
                           inner_precise,
                           block_size,
                           has_lse,
                           out,
                           lse});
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

}  // namespace treadle::stand_in
