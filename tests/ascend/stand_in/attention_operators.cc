// Attention for training, and its gradient.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <vector>

#include "ascend/stand_in/attention.h"

namespace treadle::stand_in::attention {
namespace {

constexpr int64_t kCopiesOfStatistic = 8;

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
  RequireScale(p, t.query.type, a.mask.mask, a.scale);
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
    // The cores may add their sums in any order.
    static int runs = 0;
    if (++runs % 2 == 0) {
      for (double& sum : of_query) sum *= 1 + 0x1p-23;
    }
    dq.Store(of_query);
    dk.Store(of_key);
    dv.Store(of_value);
  });
}

}  // namespace

// From the parameters, which every version names alike.
#define STAND_IN_TRAINING_ARGUMENTS(query_ends, key_ends)     \
  {query,       key,                                          \
   value,       query_ends,                                   \
   key_ends,    scale,                                        \
   keep_prob,   heads,                                        \
   layout,      {mask, sparse_mode, pre_tokens, next_tokens}, \
   softmax_max, softmax_sum,                                  \
   out}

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
  return PlanTrainingForward(p, STAND_IN_TRAINING_ARGUMENTS(nullptr, nullptr));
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
  return PlanTrainingForward(p,
                             STAND_IN_TRAINING_ARGUMENTS(query_ends, key_ends));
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
  return PlanTrainingForward(p,
                             STAND_IN_TRAINING_ARGUMENTS(query_ends, key_ends));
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
  return PlanTrainingBackward(p, STAND_IN_TRAINING_ARGUMENTS(nullptr, nullptr),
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
  return PlanTrainingBackward(
      p, STAND_IN_TRAINING_ARGUMENTS(query_ends, key_ends), dy, dq, dk, dv);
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
  return PlanTrainingBackward(
      p, STAND_IN_TRAINING_ARGUMENTS(query_ends, key_ends), dy, dq, dk, dv);
}

}  // namespace treadle::stand_in::attention
