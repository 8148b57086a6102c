// What the operators of attention share: their masks and their arithmetic.
#ifndef TREADLE_TESTS_ASCEND_STAND_IN_ATTENTION_H_
#define TREADLE_TESTS_ASCEND_STAND_IN_ATTENTION_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <numeric>
#include <vector>

#include "ascend/stand_in/plan.h"

namespace treadle::stand_in::attention {

inline constexpr int64_t kMostTokens = int64_t{1} << 20;
inline constexpr int64_t kTriangleSide = 2048;

inline void RequireAbsent(Plan& p, std::initializer_list<Handle> arguments) {
  p.Require(std::ranges::count(arguments, nullptr) == std::ssize(arguments),
            "none of the optional arguments that the stand-in lacks");
}

// Without a mask, the 950's 16-bit forward kernels scale a row's maximum, and
// its padding of minus infinity.
inline void RequireScale(Plan& p, int type, Handle mask, double scale) {
  p.Require(!Is950() || type == kF32 || mask != nullptr || scale > 0,
            "a positive scale");
}

// The second product takes its factor in the inputs' dtype.
inline void RoundTo(int type, Values* values) {
  std::vector<float> memory(values->size());
  const View view{
      reinterpret_cast<char*>(memory.data()), type, {std::ssize(*values)}, {1}};
  view.Store(*values);
  *values = view.Load();
}

inline double InnerProduct(const double* a, const double* b, int64_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

inline void AddScaled(double factor, const double* row, int64_t count,
                      double* sums) {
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

inline AttentionResults ComputeAttention(const AttentionInputs& in) {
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

}  // namespace treadle::stand_in::attention

#endif  // TREADLE_TESTS_ASCEND_STAND_IN_ATTENTION_H_
