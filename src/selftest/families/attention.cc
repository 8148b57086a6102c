// attention and its gradient. The shape is [batch, queries, keys, key heads,
// queries of each, key size, value size]. Packed sequences have about those
// lengths.
#include <algorithm>
#include <memory>
#include <utility>

#include "selftest/attend.h"
#include "selftest/tiles.h"

namespace treadle::selftest {
namespace {

// A sequence's tokens, numbered through all of a tensor's batch.
struct Document {
  int64_t first_query, query_end;
  int64_t first_key, key_end;
  int64_t last_position;  // The key that the last query stands at.
};

std::vector<Document> DocumentsOf(const Call& call) {
  const auto entry = [](const Array& array, int64_t i) {
    return static_cast<int64_t>(array.values[i]);
  };
  std::vector<Document> documents;
  if (const Array* queries = call.Find("query_starts")) {
    const Array* keys = call.Find("key_starts");
    if (keys == nullptr) keys = queries;
    for (int64_t i = 1; i < queries->count(); ++i) {
      documents.push_back({entry(*queries, i - 1), entry(*queries, i),
                           entry(*keys, i - 1), entry(*keys, i),
                           entry(*keys, i) - 1});
    }
    return documents;
  }
  const Array* spans = call.Find("key_spans");
  const int64_t queries = call["query"].shape[1];
  const int64_t keys = call["key"].shape[1];
  for (int64_t i = 0; i < call["query"].shape[0]; ++i) {
    documents.push_back(
        {i * queries, (i + 1) * queries,
         i * keys + (spans != nullptr ? entry(*spans, 2 * i) : 0),
         i * keys + (spans != nullptr ? entry(*spans, 2 * i + 1) : keys),
         (i + 1) * keys - 1});
  }
  return documents;
}

// Calls visit(document, a query's row, its head, the rows of its keys).
template <typename Visit>
void ForEachQuery(const Call& call, const Attender& attender, Visit visit) {
  const int64_t heads = call["query"].shape.end()[-2];
  const int64_t kv_heads = call["key"].shape.end()[-2];
  Shape seen;
  for (const Document& d : DocumentsOf(call)) {
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t token = d.first_query; token < d.query_end; ++token) {
        seen.clear();
        for (int64_t key = d.first_key; key < d.key_end; ++key) {
          if (attender.Sees(d.last_position - (d.query_end - 1 - token), key))
            seen.push_back(key * kv_heads + head / (heads / kv_heads));
        }
        visit(d, token * heads + head, head, seen);
      }
    }
  }
}

Row RowIn(const Array& array, int64_t row) {
  return Row(array.values).subspan(row * array.width(), array.width());
}

struct Attended {
  Values out, lse;
};

Attended AttendAll(const Call& call) {
  const Array& query = call["query"];
  const Array& key = call["key"];
  const Array& value = call["value"];
  const Approx outside = call.out_of_range ? AnyValue() : Approx();
  Attended all{Values(query.rows() * value.width(), outside),
               Values(query.rows(), call.out_of_range ? outside : -kInfinity)};
  if (call.out_of_range) return all;
  const Attender attender(call, call.Flag("causal"));
  std::vector<Row> keys;
  std::vector<Row> values;
  ForEachQuery(
      call, attender,
      [&](const Document&, int64_t row, int64_t head, const Shape& seen) {
        keys.clear();
        values.clear();
        for (const int64_t at : seen) {
          keys.push_back(RowIn(key, at));
          values.push_back(RowIn(value, at));
        }
        const std::span<Approx> out = RowOf(all.out, row, value.width());
        all.lse[row] =
            attender.Attend(RowIn(query, row), head, keys, values, out);
        // Its tile's other queries may see the NaN of its own sequence.
        if (seen.empty() && std::isnan(RowIn(query, row)[0])) {
          std::ranges::fill(out, AnyValue());
          all.lse[row].error = AnyValue().error;
        }
      });
  return all;
}

// The gradient is a function of out and lse as they are given.
void SolveSequencesBackward(Call& call) {
  const Array& query = call["query"];
  const Array& key = call["key"];
  const Array& value = call["value"];
  const Array& upstream = call["grad_out"];
  const Array& out = call["out"];
  const Array& lse = call["lse"];
  const int64_t heads = query.shape.end()[-2];
  const int64_t kv_heads = key.shape.end()[-2];
  const Approx start = call.out_of_range ? AnyValue() : Approx();
  Values grad_query(query.count(), start);
  Values grad_key(key.count(), start);
  Values grad_value(value.count(), start);
  std::vector<Sum> grad_sinks(heads);
  bool sinks_are_known = !call.out_of_range;
  const Attender attender(call, call.Flag("causal"));
  const auto add_query = [&](const Document& d, int64_t row, int64_t head,
                             const Shape& seen) {
    if (seen.empty() || std::isnan(RowIn(query, row)[0])) return;
    const int64_t queries = (d.query_end - d.first_query) * heads / kv_heads;
    const Approx delta = Dot(RowIn(upstream, row), RowIn(out, row));
    const auto weight_of = [&](Approx score) {
      return Exp(Computed(score.value, score.error) -
                 Computed(lse.values[row], 0, 2));
    };
    for (const int64_t at : seen) {
      const auto [score, slope] =
          attender.Score(RowIn(query, row), RowIn(key, at));
      const Approx weight = attender.AsOperand(weight_of(score));
      const Approx grad_dot = attender.AsOperand(
          weight * (Dot(RowIn(upstream, row), RowIn(value, at)) - delta) *
          slope);
      AddMultiple(grad_dot, RowIn(key, at), std::ssize(seen),
                  RowOf(grad_query, row, key.width()));
      AddMultiple(grad_dot, RowIn(query, row), queries,
                  RowOf(grad_key, at, key.width()));
      AddMultiple(weight, RowIn(upstream, row), queries,
                  RowOf(grad_value, at, value.width()));
    }
    grad_sinks[head].Add(-weight_of(attender.Sink(head)) * delta);
  };
  if (!call.out_of_range) {
    ForEachQuery(call, attender, add_query);
    // A sequence of NaN spoils its own gradients, and the sinks'.
    for (const Document& d : DocumentsOf(call)) {
      const auto spoil = [](Values& all, int64_t first, int64_t end,
                            int64_t width) {
        std::fill(all.begin() + first * width, all.begin() + end * width,
                  AnyValue());
      };
      if (d.first_query == d.query_end ||
          !std::isnan(RowIn(query, d.first_query * heads)[0]))
        continue;
      spoil(grad_query, d.first_query, d.query_end, heads * key.width());
      spoil(grad_key, d.first_key, d.key_end, kv_heads * key.width());
      spoil(grad_value, d.first_key, d.key_end, kv_heads * value.width());
      sinks_are_known = false;
    }
  }
  call.Expect("grad_query", std::move(grad_query));
  call.Expect("grad_key", std::move(grad_key));
  call.Expect("grad_value", std::move(grad_value));
  call.Expect("grad_sinks",
              sinks_are_known ? Totals(grad_sinks) : Values(heads, AnyValue()));
}

void SolveSequences(Call& call) {
  if (call.Find("grad_out") != nullptr) return SolveSequencesBackward(call);
  Attended all = AttendAll(call);
  call.Expect("out", std::move(all.out));
  call.Expect("lse", std::move(all.lse));
}

// With a row for each token.
Shape MatrixShape(const Shape& heads) {
  return {Product(Leading(heads, 2)), heads.end()[-2] * heads.back()};
}

void SolveSequencesInFloat8(Call& call) {
  SolveSequences(call);
  const Array& out = call["out"];
  Values y =
      call.Find("grad_out") != nullptr ? Exactly(out.values) : out.expected;
  for (Approx& each : y) {
    if (each.error != AnyValue().error) each = Rounded(each, out.dtype);
  }
  const Joined all({{MatrixShape(out.shape), std::move(y)}}, false);
  ExpectBlocks(call, "fp8_out", "scale_out", all.y, all.width);
  ExpectBlocks(call, "transposed", "transposed_scale", all.transposed,
               all.rows);
}

// A tensor's axes before its heads, and which of its tokens hold numbers. The
// others hold NaN.
struct Tokens {
  Shape shape;
  std::vector<bool> is_number;
};

Tokens DescribePacked(Builder& b, std::string_view side, const Shape& lengths,
                      bool has_starts) {
  Packing packing = Pack(b, lengths);
  Tokens tokens{{packing.tokens}, std::vector<bool>(packing.tokens)};
  for (size_t i = 0; i < lengths.size(); ++i) {
    std::fill_n(tokens.is_number.begin() + packing.starts[i], lengths[i],
                !b.Has("nan_sequence") || i != 2);
  }
  SetHint(b, "max_" + std::string(side), lengths);
  if (b.Has("out_of_range")) SpoilOffsets(b, packing.starts);
  if (has_starts) {
    AddIntegers(b, std::string(side) + "_starts", {std::ssize(packing.starts)},
                kI32, packing.starts);
    if (!b.Has("out_of_range"))
      b.call().CopyToHost(std::string(side) + "_starts");
  }
  return tokens;
}

// The second sequence is empty. With key_starts, the last but one has only
// keys, and the last has only queries.
std::pair<Tokens, Tokens> DescribePackedTokens(Builder& b) {
  const Shape& s = b.shape();
  const bool apart = b.Has("key_starts");
  Shape queries;
  Shape keys;
  for (int64_t i = 0; i < s[0]; ++i) {
    queries.push_back(i == 0 ? s[1] : b.random().Between(s[1] / 8, s[1]));
    keys.push_back(i == 0 ? s[2] : b.random().Between(s[2] / 8, s[2]));
    if (i > 0) continue;
    queries.push_back(0);
    keys.push_back(0);
  }
  // As the offsets of a captured graph, which have room for more sequences.
  if (b.Has("spare_offsets")) {
    constexpr int kOffsets = 1000;
    queries.resize(kOffsets);
    keys.resize(kOffsets);
  }
  if (apart) queries = Join(queries, {0, 2});
  keys = apart ? Join(keys, {3, 0}) : queries;
  return {DescribePacked(b, "query", queries, true),
          DescribePacked(b, "key", keys, apart)};
}

std::pair<Tokens, Tokens> DescribeBatchTokens(Builder& b) {
  const Shape& s = b.shape();
  Tokens queries{{s[0], s[1]}, std::vector<bool>(s[0] * s[1])};
  Tokens keys{{s[0], s[2]}, std::vector<bool>(s[0] * s[2])};
  Shape spans;
  for (int64_t i = 0; i < s[0]; ++i) {
    const auto padding = [&](std::string_view option) {
      return b.Has(option) ? b.random().Between(s[2] / 8, s[2] / 2) : 0;
    };
    const int64_t first = padding("left_padded");
    const int64_t end = b.Has("empty_row") && i == s[0] - 1
                            ? first
                            : s[2] - padding("right_padded");
    spans = Join(spans, {first, end});
    if (b.Has("nan_sequence") && i == 1) continue;
    std::fill_n(queries.is_number.begin() + i * s[1], s[1], true);
    std::fill_n(keys.is_number.begin() + i * s[2] + first, end - first, true);
  }
  if (b.Has("out_of_range") && s[0] > 0) SpoilOffsets(b, spans);
  if (b.Has("left_padded") || b.Has("right_padded") || b.Has("empty_row") ||
      b.Has("out_of_range"))
    AddIntegers(b, "key_spans", {s[0], 2}, kI32, spans);
  return {queries, keys};
}

void AddTokens(Builder& b, std::string_view field, const View& view,
               const Tokens& tokens, Fill fill) {
  b.call().Add(field, view,
               [fill = std::move(fill), is_number = tokens.is_number,
                width = view.shape.end()[-2] * view.width()](int64_t i) {
                 return is_number[i / width] ? fill(i) : kNaN;
               });
}

View PlaceOut(Builder& b, const Shape& shape) {
  if (!b.Is("fp8")) return PlaceHeads(b, b.Dtype(), shape);
  View view = b.Place(b.Dtype(), MatrixShape(shape));
  Shape strides = DenseStrides(Leading(shape, 2));
  for (int64_t& stride : strides) stride *= view.strides[0];
  view.strides =
      Join(strides, {shape.back() * view.strides[1], view.strides[1]});
  view.shape = shape;
  return view;
}

// Adds the forward's results as inputs.
void AddAttended(Builder& b, const Shape& shape) {
  Call& call = b.call();
  const auto all = std::make_shared<Attended>();
  call.Add("out", PlaceOut(b, shape),
           [all](int64_t i) { return all->out[i].value; });
  call.Add("lse", b.Place(kF32, Leading(shape)),
           [all](int64_t i) { return all->lse[i].value; });
  call["out"].prepare = [all](const Call& own) { *all = AttendAll(own); };
}

void DescribeSequences(Builder& b) {
  const Shape& s = b.shape();
  const int64_t heads = s[3] * s[4];
  Call& call = b.call();
  const auto [queries, keys] = b.Has("packed") || b.Has("key_starts")
                                   ? DescribePackedTokens(b)
                                   : DescribeBatchTokens(b);
  const Shape out = Join(queries.shape, {heads, s[6]});
  const std::vector<Shape> shapes = {Join(queries.shape, {heads, s[5]}),
                                     Join(keys.shape, {s[3], s[5]}),
                                     Join(keys.shape, {s[3], s[6]})};
  const bool may_repeat = std::ranges::count(queries.is_number, false) == 0 &&
                          std::ranges::count(keys.is_number, false) == 0;
  // Every score is then far below that of a tile's padding, which is 0.
  const bool far = b.Has("far_scores");
  if (far) b.Set("scale", 1);
  const std::vector<View> inputs = PlaceProjections(b, shapes, may_repeat);
  AddTokens(b, "query", inputs[0], queries, b.Uniform(far ? 1 : -2, 2));
  AddTokens(b, "key", inputs[1], keys, b.Uniform(-2, far ? -1 : 2));
  AddTokens(b, "value", inputs[2], keys, b.Uniform(-2, 2));
  DescribeScores(b, heads, s[2]);
  b.Set("causal", b.Has("causal") || call.Flag("window") ? 1 : 0);
  if (!b.Is("backward")) {
    call.Add("out", PlaceOut(b, out));
    if (!b.Has("fewest_outputs")) b.Output("lse", Leading(out), kF32);
    return;
  }
  AddTokens(b, "grad_out", PlaceHeads(b, b.Dtype(), out, may_repeat), queries,
            b.Uniform(-2, 2));
  AddAttended(b, out);
  const std::vector<View> gradients = PlaceProjections(b, shapes, false);
  call.Add("grad_query", gradients[0]);
  call.Add("grad_key", gradients[1]);
  call.Add("grad_value", gradients[2]);
  if (call.Find("sinks") != nullptr && !b.Has("fewest_outputs"))
    b.Output("grad_sinks", {heads}, b.Dtype("f32_sinks"));
}

void DescribeSequencesInFloat8(Builder& b) {
  DescribeSequences(b);
  const Shape matrix = MatrixShape(b.call()["out"].shape);
  const int64_t rows = Padded(matrix[0]), width = Padded(matrix[1]);
  if (b.Is("backward")) {
    return DescribeTransposed(b, "transposed", "transposed_scale", rows, width,
                              b.Has("square_transposed"));
  }
  b.Output("fp8_out", {rows, width}, kFp8);
  b.Output("scale_out", {rows, width / kScaleBlock}, kF32);
}

Shape RandomSequences(Random& random) {
  const int64_t width =
      random.OneIn(2) ? 64 << random.Between(0, 1) : RandomWidth(random, 70);
  return {random.Between(0, 3),
          RandomWidth(random, 50),
          RandomWidth(random, 80),
          random.Between(1, 2),
          random.Between(1, 3),
          width,
          random.OneIn(4) ? RandomWidth(random, 70) : width};
}

// Each tuned head size in both 16-bit dtypes, over several tiles of any kernel.
std::vector<Case> LongSequences() {
  return {
      Quick({1, 200, 200, 1, 2, 64, 64}, kBF16, "causal"),
      Quick({2, 140, 150, 1, 1, 64, 64}, kF16, "key_starts margins sinks"),
      Quick({2, 135, 135, 1, 2, 128, 128}, kBF16, "packed window softcap"),
      Quick({1, 130, 200, 1, 1, 128, 128}, kF16, "left_padded right_padded"),
      Quick({1, 140, 140, 1, 1, 256, 256}, kBF16, "causal sinks"),
      Quick({1, 135, 150, 1, 1, 192, 128}, kF16, "causal"),
      Quick({4, 70, 70, 1, 1, 128, 128}, kBF16, "packed causal out_of_range"),

      Chosen({1, 401, 401, 1, 1, 64, 64}, kF16, "causal fused"),
      Chosen({1, 390, 300, 1, 1, 64, 64}, kBF16, ""),
      Chosen({1, 256, 256, 2, 1, 64, 64}, kBF16, "causal heads_first"),
      Chosen({1, 200, 420, 1, 3, 64, 64}, kBF16, "window sinks"),
      Chosen({1, 400, 210, 1, 2, 64, 64}, kF16, "causal softcap sinks"),
      Chosen({3, 200, 270, 1, 1, 64, 64}, kBF16,
             "causal left_padded empty_row"),
      Chosen({3, 300, 300, 1, 1, 64, 64}, kBF16,
             "packed causal nan_sequence low_hints"),
      Chosen({2, 200, 270, 1, 1, 64, 64}, kF16, "key_starts window hints"),
      Chosen({1, 270, 270, 1, 1, 64, 64}, kBF16, "causal sharp negative_scale"),
      Chosen({1, 140, 210, 1, 1, 64, 64}, kF16, "far_scores"),
      Chosen({1, 900, 900, 1, 1, 64, 64}, kBF16, "window_of_one"),
      Chosen({150, 20, 20, 2, 1, 64, 64}, kBF16, "packed causal margins"),
      Chosen({70, 17, 17, 3, 1, 64, 64}, kF16, "causal right_padded"),
      // Hopper's single pass divides this one's heads among blocks.
      Chosen({81, 1, 130, 2, 32, 64, 64}, kBF16, ""),

      Chosen({1, 390, 390, 1, 2, 128, 128}, kBF16, "causal"),
      Chosen({1, 270, 330, 1, 1, 128, 128}, kF16, "negative_scale"),
      Chosen({2, 135, 135, 2, 1, 128, 128}, kBF16, "causal fused sharp"),
      Chosen({1, 140, 400, 1, 3, 128, 128}, kF16, "window heads_first"),
      Chosen({1, 400, 140, 1, 1, 128, 128}, kBF16, "causal fewest_outputs"),
      Chosen({1, 330, 330, 1, 1, 128, 128}, kBF16,
             "causal softcap sharp sinks f32_sinks", Layout::kPadded),
      Chosen({2, 140, 300, 1, 1, 128, 128}, kBF16, "right_padded nan_sequence"),
      Chosen({1, 330, 330, 1, 1, 128, 128}, kF16,
             "window left_padded right_padded sinks"),
      Chosen({3, 270, 270, 1, 1, 128, 128}, kF16,
             "packed causal margins hints fused"),
      Chosen({3, 140, 200, 1, 1, 128, 128}, kBF16,
             "key_starts causal nan_sequence low_hints"),
      Chosen({2, 140, 140, 1, 1, 128, 128}, kBF16, "packed nan_sequence"),
      Chosen({1, 200, 140, 1, 2, 128, 128}, kBF16,
             "causal far_scores extreme_sinks"),
      // The queries fill one warpgroup at most.
      Quick({2, 50, 900, 1, 2, 64, 64}, kF16, "causal sinks"),
      Quick({2, 64, 520, 1, 2, 128, 128}, kBF16, "window right_padded"),
      Chosen({2, 1, 1100, 2, 4, 128, 128}, kBF16, "causal left_padded"),

      // With so many sequences, Hopper's backward is a single pass.
      Quick({2, 270, 270, 1, 1, 64, 64}, kBF16, "packed spare_offsets causal"),
      Quick({1, 70, 270, 1, 2, 128, 128}, kF16, "key_starts spare_offsets"),
      Chosen({3, 390, 390, 1, 2, 128, 128}, kBF16,
             "packed spare_offsets causal margins nan_sequence"),
      Chosen({2, 140, 400, 1, 2, 128, 128}, kBF16,
             "key_starts spare_offsets window softcap sinks"),
      Chosen({2, 400, 140, 1, 1, 64, 64}, kF16,
             "key_starts spare_offsets causal softcap fused"),
      Chosen({2, 140, 210, 1, 2, 64, 64}, kF16,
             "key_starts spare_offsets far_scores"),
      Chosen({4, 200, 200, 1, 1, 128, 128}, kBF16,
             "packed spare_offsets causal out_of_range"),

      Chosen({1, 300, 300, 1, 1, 256, 256}, kF16, "causal softcap"),
      Chosen({1, 140, 210, 1, 1, 256, 256}, kBF16, "right_padded heads_first"),
      Chosen({1, 140, 300, 1, 2, 256, 256}, kBF16, "window"),
      Chosen({2, 200, 100, 1, 1, 256, 256}, kF16,
             "key_starts causal margins nan_sequence"),

      Chosen({1, 330, 330, 1, 1, 192, 128}, kBF16, "causal fused"),
      Chosen({1, 200, 140, 1, 1, 192, 128}, kF16, "left_padded softcap"),
      Chosen({2, 200, 200, 1, 2, 192, 128}, kBF16, "packed window sinks"),

      Chosen({1, 300, 300, 1, 2, 64, 64}, kF32, "causal sinks"),
      Chosen({2, 150, 290, 1, 1, 40, 24}, kF32, "key_starts window softcap"),
      Chosen({1, 130, 600, 1, 1, 16, 16}, kF32, "sharp left_padded"),
      // So many tiles that one block takes all the query heads of its keys.
      Chosen({100, 66, 130, 2, 2, 8, 8}, kBF16, "window"),
      // So many that the forward on mma.sync takes its taller tiles.
      Chosen({150, 66, 70, 2, 2, 8, 8}, kF16, "window"),
      Chosen({50, 9, 70, 2, 2, 72, 72}, kBF16, "left_padded"),
      Chosen({50, 9, 70, 2, 2, 104, 104}, kF16, "softcap"),
      // So many queries that its backward takes longer steps.
      Chosen({1, 4100, 140, 1, 1, 8, 8}, kF16, "softcap"),
      // Few enough elements for sanitizers and emulators.
      Chosen({1, 600, 600, 1, 2, 8, 8}, kBF16, "window sinks"),
      Chosen({2, 210, 270, 1, 3, 5, 7}, kF16, "key_starts causal margins"),
      Chosen({2, 2, 600, 1, 2, 8, 8}, kBF16, "window softcap left_padded"),
      Chosen({1, 150, 150, 1, 2, 80, 80}, kBF16, "causal"),
      Chosen({1, 140, 200, 1, 1, 96, 96}, kF16, "window right_padded"),
      Chosen({1, 100, 140, 1, 3, 33, 33}, kBF16, "causal any_dtypes"),
      Chosen({1, 140, 140, 1, 1, 64, 64}, kBF16, "causal", Layout::kRagged),
  };
}

void AddAttentionFamilies(std::vector<Family>& families) {
  families.push_back(
      {"attention attention_backward",
       "",
       DescribeSequences,
       SolveSequences,
       "causal,window,window_of_one,vast_window,softcap,sinks causal,"
       "sinks f32_sinks fewest_outputs,extreme_sinks empty_row,sharp,"
       "far_scores,negative_scale causal,left_padded causal,"
       "right_padded empty_row sinks,nan_sequence,packed hints,"
       "packed causal margins nan_sequence,key_starts window low_hints,"
       "heads_first,fused,any_dtypes sinks,out_of_range,key_starts "
       "out_of_range",
       {{2, 9, 9, 2, 2, 64, 64},
        {2, 7, 12, 1, 3, 10, 6},
        {2, 35, 20, 1, 1, 128, 128}},
       {{0, 4, 4, 1, 2, 64, 64},
        {2, 0, 4, 1, 2, 64, 64},
        {2, 4, 0, 1, 2, 64, 64},
        {2, 3, 3, 1, 2, 8, 0},
        {1, 1, 1, 1, 1, 1, 1},
        {2, 1, 70, 2, 3, 64, 64},
        {1, 3, 40, 1, 17, 32, 32},
        {1, 64, 64, 1, 1, 64, 64},
        {1, 17, 33, 1, 2, 256, 256},
        {1, 33, 17, 2, 1, 192, 128},
        {1, 9, 20, 1, 2, 576, 512}},
       {},
       RandomSequences,
       LongSequences()});
  families.push_back(
      {"",
       "attention_fp8_tiles attention_fp8_tiles_backward",
       DescribeSequencesInFloat8,
       SolveSequencesInFloat8,
       "causal square_transposed,window sinks,softcap,left_padded empty_row "
       "causal,packed causal margins nan_sequence,"
       "key_starts hints fewest_outputs,sharp,heads_first,any_dtypes,packed "
       "out_of_range",
       {{2, 7, 12, 1, 3, 10, 6}, {2, 9, 9, 1, 2, 128, 128}},
       {{0, 4, 4, 1, 1, 128, 128},
        {2, 0, 4, 1, 1, 128, 128},
        {2, 4, 0, 1, 1, 128, 128},
        {2, 3, 3, 1, 2, 8, 0},
        {3, 1, 20, 1, 2, 128, 128}},
       {},
       RandomSequences,
       {Quick({2, 128, 128, 1, 2, 128, 128}, kBF16, "causal square_transposed"),
        Quick({3, 140, 140, 1, 1, 128, 128}, kF16,
              "packed causal margins spare_offsets"),
        Chosen({3, 150, 170, 2, 1, 128, 128}, kBF16,
               "causal left_padded empty_row sinks square_transposed",
               Layout::kPadded),
        // A scale block has two heads, or half of one.
        Quick({2, 70, 70, 2, 2, 64, 64}, kBF16,
              "causal left_padded empty_row square_transposed"),
        Quick({3, 70, 70, 1, 2, 256, 256}, kBF16,
              "packed causal margins square_transposed"),
        Chosen({3, 200, 200, 2, 1, 64, 64}, kF16,
               "packed causal margins softcap"),
        Chosen({2, 140, 140, 1, 1, 256, 256}, kF16, "causal window softcap"),
        Chosen({2, 40, 40, 1, 2, 128, 128}, kBF16, "causal softcap"),
        Chosen({2, 9, 9, 1, 3, 64, 64}, kBF16, "causal"),
        // So many items that a block takes several.
        Chosen({70, 5, 5, 2, 2, 64, 64}, kBF16, "causal"),
        Chosen({140, 3, 3, 1, 4, 64, 64}, kF16, ""),
        Chosen({70, 5, 5, 2, 2, 128, 128}, kBF16, "causal")}});
}

const FamilyRegistration kAttentionFamilies(AddAttentionFamilies);

}  // namespace
}  // namespace treadle::selftest
