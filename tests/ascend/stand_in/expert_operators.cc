// The permutations of a mixture of experts, and its grouped products.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <numeric>
#include <vector>

#include "ascend/stand_in/plan.h"

namespace treadle::stand_in {
namespace {

Handle OnlyMember(Plan& p, Handle list) {
  const std::vector<Handle> members = p.Members(list);
  p.Require(members.size() == 1, "lists of one, as no others are imitated");
  return members.empty() ? nullptr : members[0];
}

// Where each group starts, and where the last ends. Empty after a fault.
Shape GroupBounds(const View& list, bool has_counts, int64_t extent) {
  Shape bounds{0};
  for (const double entry : list.Load()) {
    bounds.push_back(static_cast<int64_t>(entry) +
                     (has_counts ? bounds.back() : 0));
  }
  if (std::ranges::is_sorted(bounds) && bounds.back() <= extent) return bounds;
  StandInFault("aclnnGroupedMatmulV4 has groups outside its input");
  return {};
}

// Rows after the last group are left open, as only the 910 is said to keep
// them. An empty group of the summed axis gives zeros.
void MultiplyGroups(const View& x, const View& weight, const View* bias,
                    const Shape& bounds, bool groups_rows, const View& y) {
  const int64_t m = x.extent(-2), k = x.extent(-1), n = y.extent(-1);
  const Values left = x.Load(), right = weight.Load();
  const Values addends = bias != nullptr ? bias->Load() : Values();
  Values sums(y.count(), std::numeric_limits<double>::quiet_NaN());
  for (int64_t g = 0; g + 1 < std::ssize(bounds); ++g) {
    const int64_t first = bounds[g], end = bounds[g + 1];
    const double* matrix = &right[groups_rows ? g * k * n : 0];
    for (int64_t i = groups_rows ? first : 0; i < (groups_rows ? end : m);
         ++i) {
      double* row = &sums[(groups_rows ? i : g * m + i) * n];
      for (int64_t j = 0; j < n; ++j) {
        row[j] = bias != nullptr ? addends[g * n + j] : 0;
      }
      for (int64_t at = groups_rows ? 0 : first; at < (groups_rows ? k : end);
           ++at) {
        const double factor = left[i * k + at];
        for (int64_t j = 0; j < n; ++j) row[j] += factor * matrix[at * n + j];
      }
    }
  }
  y.Store(sums);
}

}  // namespace

STAND_IN_OPERATOR(GroupedMatmulV4, Handle inputs, Handle weights, Handle biases,
                  Handle scale, Handle offset, Handle antiquant_scale,
                  Handle antiquant_offset, Handle token_scale,
                  Handle group_list, Handle activation_input,
                  Handle activation_scale, Handle activation_offset,
                  int64_t split_item, int64_t group_type, int64_t list_type,
                  int64_t activation, Handle outputs, Handle activation_out,
                  Handle scale_out) {
  STAND_IN_PLAN(p);
  const View x = p.StridedIn(OnlyMember(p, inputs));
  const View weight = p.StridedIn(OnlyMember(p, weights));
  const bool has_bias = biases != nullptr, groups_rows = group_type == 0;
  const View bias = has_bias ? p.In(OnlyMember(p, biases)) : View{};
  const View list = p.In(group_list), y = p.Out(OnlyMember(p, outputs));
  const int64_t m = x.extent(-2), k = x.extent(-1), n = weight.extent(-1);
  const int64_t groups = list.count();
  for (const Handle absent : {scale, offset, antiquant_scale, antiquant_offset,
                              token_scale, activation_input, activation_scale,
                              activation_offset, activation_out, scale_out}) {
    p.Require(absent == nullptr && activation == 0,
              "no scales and no activation with floats");
  }
  p.Require(x.is_float() && weight.type == x.type && y.type == x.type,
            "one float dtype");
  p.Require(split_item == 2 || split_item == 3, "a split for one output");
  p.Require(list.type == kI64 && list.shape.size() == 1 &&
                (list_type == 0 || list_type == 1),
            "an int64 vector of ends or of counts");
  p.Require(groups <= 1024, "at most 1024 groups");
  if (groups_rows) {
    p.Require(x.is_dense() && (weight.is_dense() || weight.is_transposed()),
              "dense rows, and dense or transposed weights");
    p.Require(x.shape.size() == 2 && weight.shape == Shape{groups, k, n} &&
                  y.shape == Shape{m, n},
              "a matrix of weights for each group of rows");
  } else {
    p.Require(group_type == 2, "groups of rows or of the summed axis");
    p.Require(x.is_transposed() && weight.is_dense() && !has_bias,
              "a transposed input, a dense weight and no bias");
    p.Require(x.shape.size() == 2 && weight.shape == Shape{k, n} &&
                  y.shape == Shape{groups, m, n},
              "a matrix of results for each group");
  }
  p.Require(Is950() || std::max(groups_rows ? k : m,
                                weight.is_dense() ? n : k) <= 65535,
            "inner axes of at most 65535");
  p.Require(!has_bias || bias.shape == Shape{groups, n},
            "a bias for each group");
  p.Require(!has_bias || bias.type == (x.type == kBF16 ? kF32 : x.type) ||
                (Is950() && (bias.type == kF32 || bias.type == x.type)),
            "a bias of the input's dtype, or f32 for bf16");
  return p.Finish([=] {
    MultiplyGroups(x, weight, has_bias ? &bias : nullptr,
                   GroupBounds(list, list_type == 1, groups_rows ? m : k),
                   groups_rows, y);
  });
}

STAND_IN_OPERATOR(MoeInitRoutingV2, Handle input, Handle expert_ids,
                  int64_t most_rows, int64_t capacity, int64_t experts,
                  int64_t drop_mode, int64_t count_mode,
                  bool count_before_drops, Handle rows_out, Handle places_out,
                  Handle counts_out, Handle /*counts_before_drops*/) {
  STAND_IN_PLAN(p);
  const View x = p.In(input), ids = p.In(expert_ids), rows = p.Out(rows_out);
  const View places = p.Out(places_out), counts = p.Out(counts_out);
  const int64_t slots = ids.count(), width = x.extent(-1);
  p.Require(most_rows == 0 && capacity >= 0 && drop_mode == 0 &&
                !count_before_drops && (count_mode == 1 || count_mode == 2),
            "counts or their sums and no drops, as no more is imitated");
  p.Require(x.is_float() && x.shape.size() == 2 && rows.type == x.type &&
                rows.shape == Shape{slots, width},
            "float rows, and one for each id");
  p.Require(ids.type == kI32 || (Is950() && ids.type == kI64), "int32 ids");
  p.Require((ids.shape.size() == 2 || (Is950() && ids.shape.size() == 1)) &&
                ids.shape[0] == x.shape[0],
            "a row of ids for each token");
  p.Require(places.type == kI32 && places.shape == Shape{slots} &&
                counts.type == kI32 && counts.shape == Shape{experts},
            "an int32 place for each id, and count for each expert");
  return p.Finish([=] {
    const Values keys = ids.Load(), tokens = x.Load();
    const auto [least, most] = std::ranges::minmax(keys);
    if (least < 0 || most >= static_cast<double>(experts)) {
      StandInFault("aclnnMoeInitRoutingV2 meets an id that is no expert's");
      return;
    }
    Shape order(slots);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {},
                             [&](int64_t slot) { return keys[slot]; });
    Values sorted, where(slots), totals(experts);
    for (int64_t row = 0; row < slots; ++row) {
      const int64_t slot = order[row];
      const double* token = &tokens[slot / (slots / x.shape[0]) * width];
      sorted.insert(sorted.end(), token, token + width);
      where[slot] = static_cast<double>(row);
      ++totals[static_cast<size_t>(keys[slot])];
    }
    if (count_mode == 1) {
      std::partial_sum(totals.begin(), totals.end(), totals.begin());
    }
    rows.Store(sorted);
    places.Store(where);
    counts.Store(totals);
  });
}

// The 910's kernel does not read a row whose weight is 0.
STAND_IN_OPERATOR(MoeTokenUnpermute, Handle permuted, Handle sorted_places,
                  Handle probabilities, bool padded, Handle restored_shape,
                  Handle result) {
  STAND_IN_PLAN(p);
  const View rows = p.In(permuted), places = p.In(sorted_places);
  const View weights = p.In(probabilities), out = p.Out(result);
  const int64_t slots = weights.count(), top_k = weights.extent(-1);
  const int64_t width = rows.extent(-1);
  p.Require(!padded && restored_shape == nullptr, "no padding");
  p.Require(rows.is_float() && weights.is_float() && out.type == rows.type &&
                places.type == kI32,
            "float rows and weights, and int32 places");
  p.Require(weights.shape.size() == 2 && rows.shape == Shape{slots, width} &&
                places.shape == Shape{slots} &&
                out.shape == Shape{slots / top_k, width},
            "a row and a place for each weight");
  p.Require(Is950() || top_k <= 512, "at most 512 choices");
  return p.Finish([=] {
    Values distinct = places.Load();
    std::ranges::sort(distinct);
    if (std::ranges::adjacent_find(distinct) != distinct.end()) {
      StandInFault("aclnnMoeTokenUnpermute meets a place twice");
    }
    const Values terms = GatherRows(rows, places), factors = weights.Load();
    Values sums(out.count());
    for (int64_t slot = 0; slot < slots; ++slot) {
      if (factors[slot] == 0 && !Is950()) continue;
      for (int64_t i = 0; i < width; ++i) {
        sums[slot / top_k * width + i] +=
            factors[slot] * terms[slot * width + i];
      }
    }
    out.Store(sums);
  });
}

}  // namespace treadle::stand_in
