// paged_attention, whose shape is [batch, most queries, most keys, key heads,
// queries of each, key size, value size, page size]; and write_cache, whose is
// [tokens, key heads, key size, value size, page size].
#include <algorithm>
#include <numeric>
#include <utility>

#include "selftest/attend.h"

namespace treadle::selftest {
namespace {

Shape Shuffled(int64_t count, Random& random) {
  Shape order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 1; i < count; ++i) {
    std::swap(order[i], order[random.Between(0, i)]);
  }
  return order;
}

// Adds key_cache or value_cache, with its scale. Only the slots that are set in
// `is_used` hold numbers. Options: fp8, fp8_values, f32_cache, scales.
void AddCache(Builder& b, const std::string& side, const Shape& shape,
              const std::vector<bool>& is_used) {
  const bool is_key = side == "key";
  const bool fp8 = b.Has("fp8") || (b.Has("fp8_values") && !is_key);
  double size = 2;
  if (b.Has("scales")) {
    const double scale = is_key ? 0.02 : 0.005;
    b.Input(side + "_scale", {1}, kF32, b.Uniform(scale, 2 * scale));
    size /= scale;
  }
  const View view = PlaceHeads(b, fp8 ? kFp8 : b.Dtype("f32_cache"), shape);
  b.call().Add(
      side + "_cache", view,
      [fill = b.Uniform(-size, size), is_used, width = shape[2] * shape[3]](
          int64_t i) { return is_used[i / width] ? fill(i) : kNaN; });
}

double CacheScale(const Call& call, const std::string& side) {
  const Array* scale = call.Find(side + "_scale");
  return scale != nullptr ? scale->values[0] : 1;
}

void DescribeWriteCache(Builder& b) {
  const Shape& s = b.shape();
  const int64_t pages = s[0] / s[4] + 2;
  const int64_t limit = pages * s[4];
  Shape slots = Shuffled(limit, b.random());
  // The last would seem in range to a kernel that truncates it to 32 bits.
  const int64_t wrong[] = {limit,
                           b.Has("int32") ? INT32_MAX : int64_t{1} << 32};
  for (int64_t i = 0; i < s[0]; ++i) {
    if (b.Has("skipped") && i % 3 == 1) slots[i] = i % 2 == 0 ? -wrong[1] : -1;
    if (b.Has("out_of_range") && i % 2 == 0) slots[i] = wrong[i / 2 % 2];
  }
  b.call().out_of_range = b.Has("out_of_range") && s[0] > 0;
  AddIntegers(b, "slots", {s[0]}, b.IndexType(), slots);
  const std::vector<View> views =
      PlaceProjections(b, {{s[0], s[1], s[2]}, {s[0], s[1], s[3]}}, true);
  b.call().Add("key", views[0], b.Activations(views[0], 2));
  b.call().Add("value", views[1], b.Activations(views[1], 2));
  const std::vector<bool> is_used(limit, true);
  AddCache(b, "key", {pages, s[4], s[1], s[2]}, is_used);
  AddCache(b, "value", {pages, s[4], s[1], s[3]}, is_used);
}

void SolveWriteCache(Call& call) {
  for (const std::string side : {"key", "value"}) {
    Array& cache = call[side + "_cache"];
    const std::vector<double>& tokens = call[side].values;
    const std::vector<double>& slots = call["slots"].values;
    const int64_t width = cache.shape[2] * cache.width();
    const double scale = CacheScale(call, side);
    cache.expected = Exactly(cache.values);
    for (int64_t i = 0; i < std::ssize(tokens); ++i) {
      const auto slot = static_cast<int64_t>(slots[i / width]);
      if (slot < 0 || slot >= cache.shape[0] * cache.shape[1]) continue;
      cache.expected[slot * width + i % width] =
          scale == 1 || !std::isfinite(tokens[i])
              ? Round(tokens[i], cache.dtype)
              : Approx(tokens[i]) / scale;
    }
  }
}

Shape RandomWriteCache(Random& random) {
  return {random.Between(0, 20), random.Between(1, 3), RandomWidth(random, 140),
          RandomWidth(random, 140), random.Between(1, 17)};
}

struct Requests {
  Shape queries, lengths;
};

// The first has the most queries and keys. Options: mixed (every other one
// decodes), idle (the second has no query), keyless (the last has fewer keys
// than queries).
Requests DescribeRequests(Builder& b) {
  const Shape& s = b.shape();
  Requests r;
  for (int64_t i = 0; i < s[0]; ++i) {
    int64_t length = i == 0 ? s[2] : b.random().Between(1, s[2]);
    int64_t queries =
        std::min(i == 0 ? s[1] : b.random().Between(1, s[1]), length);
    if (b.Has("mixed") && i % 2 == 1) queries = 1;
    if (b.Has("idle") && i == 1) queries = 0;
    if (b.Has("keyless") && i == s[0] - 1) length = queries / 2;
    r.queries.push_back(queries);
    r.lengths.push_back(length);
  }
  return r;
}

// Adds the table and the caches. A table's entries that no query sees are
// wrong, and every slot that no sequence owns is NaN.
void DescribePages(Builder& b, const Requests& r) {
  const Shape& s = b.shape();
  const int64_t page_size = s[7];
  const auto pages_for = [&](int64_t keys) {
    return (keys + page_size - 1) / page_size;
  };
  const int64_t columns = pages_for(s[2]) * (b.Has("wide_table") ? 40 : 1);
  int64_t pages = 1;
  for (const int64_t length : r.lengths) pages += pages_for(length);
  Shape unused = Shuffled(pages, b.random());
  const int64_t wrong[] = {-1, pages, INT32_MAX, INT32_MIN};
  const auto window = static_cast<int64_t>(b.call().Scalar("window"));
  std::vector<bool> is_used(pages * page_size);
  Shape table(s[0] * columns);
  Shape lengths = r.lengths;
  for (size_t i = 0; i < table.size(); ++i) table[i] = wrong[i % 4];
  for (int64_t i = 0; i < s[0]; ++i) {
    const int64_t first =
        window > 0
            ? std::max<int64_t>(lengths[i] - r.queries[i] - window + 1, 0)
            : 0;
    int64_t* row = table.data() + i * columns;
    for (int64_t column = first / page_size; column < pages_for(lengths[i]);
         ++column) {
      row[column] = unused.back();
      unused.pop_back();
      std::fill_n(is_used.begin() + row[column] * page_size,
                  std::min(page_size, lengths[i] - column * page_size), true);
    }
    if (b.Has("bad_page") && i % 2 == 0 && lengths[i] > 0 && r.queries[i] > 0) {
      row[b.random().Between(first, lengths[i] - 1) / page_size] =
          b.random().Among(wrong);
      b.call().out_of_range = true;
    }
    if (b.Has("out_of_range") && i % 2 == 0) {
      const int64_t bad[] = {columns * page_size + 1, -1, INT32_MAX};
      lengths[i] = bad[i / 2 % 3];
      b.call().out_of_range = true;
    }
  }
  AddIntegers(b, "block_table", {s[0], columns}, kI32, table);
  AddIntegers(b, "lengths", {s[0]}, kI32, lengths);
  if (!b.Has("out_of_range")) b.call().CopyToHost("lengths");
  AddCache(b, "key", {pages, page_size, s[3], s[5]}, is_used);
  AddCache(b, "value", {pages, page_size, s[3], s[6]}, is_used);
}

void DescribePagedAttention(Builder& b) {
  const Shape& s = b.shape();
  const int64_t heads = s[3] * s[4];
  const Requests requests = DescribeRequests(b);
  Packing packing = Pack(b, requests.queries);
  const int64_t first = packing.starts.front();
  const int64_t end = packing.starts.back();
  if (b.Has("bad_starts")) SpoilOffsets(b, packing.starts);
  if (s[1] > 1 || b.Has("idle") || b.Has("margins") || b.Has("bad_starts"))
    AddIntegers(b, "query_starts", {s[0] + 1}, kI32, packing.starts);
  if (!b.Has("bad_starts")) b.call().CopyToHost("query_starts");
  SetHint(b, "max_query", requests.queries);
  const std::vector<View> views = PlaceProjections(
      b, {{packing.tokens, heads, s[5]}, {packing.tokens, s[3], s[5]}}, false);
  b.call().Add(
      "query", views[0],
      [fill = b.Uniform(-2, 2), first, end, width = heads * s[5]](int64_t i) {
        return i / width >= first && i / width < end ? fill(i) : kNaN;
      });
  DescribeScores(b, heads, s[2]);
  DescribePages(b, requests);
  b.Output("out", {packing.tokens, heads, s[6]}, b.Dtype("f32_out"));
}

// Sets the results of one sequence's queries.
void SolveRequest(Call& call, int64_t index, int64_t first, int64_t end,
                  Values& out) {
  Array& query = call["query"];
  Array& key_cache = call["key_cache"];
  Array& value_cache = call["value_cache"];
  Array& table = call["block_table"];
  const int64_t heads = query.shape[1];
  const int64_t page_size = key_cache.shape[1];
  const int64_t kv_heads = key_cache.shape[2];
  const int64_t width = value_cache.width();
  const auto length = static_cast<int64_t>(call["lengths"].values[index]);
  const std::span<Approx> own = std::span(out).subspan(
      first * heads * width, (end - first) * heads * width);
  if (length < 0 || length > table.width() * page_size) {
    std::ranges::fill(own, Approx(kNaN));
    return;
  }
  const Attender attender(call, true, CacheScale(call, "key"));
  const double value_scale = CacheScale(call, "value");
  const Row pages = RowOf(table.values, index, table.width());
  bool has_bad_page = false;
  for (int64_t row = first * heads; row < end * heads; ++row) {
    std::vector<Row> keys;
    std::vector<Row> values;
    bool sees_bad_page = false;
    for (int64_t key = 0; key < length; ++key) {
      if (!attender.Sees(length - (end - row / heads), key)) continue;
      const auto page = static_cast<int64_t>(pages[key / page_size]);
      sees_bad_page = page < 0 || page >= key_cache.shape[0];
      if (sees_bad_page) break;
      const int64_t at = (page * page_size + key % page_size) * kv_heads +
                         row % heads / (heads / kv_heads);
      keys.emplace_back(RowOf(key_cache.values, at, query.width()));
      values.emplace_back(RowOf(value_cache.values, at, width));
    }
    const std::span<Approx> mean = RowOf(out, row, width);
    attender.Attend(RowOf(query.values, row, query.width()), row % heads, keys,
                    values, mean);
    for (Approx& x : mean) x = sees_bad_page ? kNaN : x * value_scale;
    has_bad_page = has_bad_page || sees_bad_page;
  }
  // A bad page may also spoil those of its sequence's queries that miss it.
  for (Approx& x : own) {
    if (has_bad_page && !std::isnan(x.value)) x = AnyValue();
  }
}

void SolvePagedAttention(Call& call) {
  const Array* starts = call.Find("query_starts");
  const auto start = [&](int64_t i) {
    return starts != nullptr ? static_cast<int64_t>(starts->values[i]) : i;
  };
  Values out(call["out"].count(), call.has_races ? AnyValue() : Approx());
  for (int64_t i = 0; !call.has_races && i < call["lengths"].count(); ++i) {
    SolveRequest(call, i, start(i), start(i + 1), out);
  }
  call.Expect("out", std::move(out));
}

Shape RandomPagedAttention(Random& random) {
  const int64_t width =
      random.OneIn(2) ? 64 << random.Between(0, 1) : RandomWidth(random, 70);
  return {random.Between(0, 4),
          random.OneIn(2) ? 1 : RandomWidth(random, 30),
          RandomWidth(random, 150),
          random.Between(1, 2),
          random.Between(1, 5),
          width,
          random.OneIn(4) ? RandomWidth(random, 70) : width,
          random.OneIn(2) ? 16 : random.Between(1, 40)};
}

std::vector<Case> LongRequests() {
  return {
      // Decoding.
      Quick({2, 1, 700, 1, 4, 128, 128, 16}, kBF16, "sinks"),
      Quick({3, 1, 600, 2, 2, 64, 64, 7}, kF16, "fp8 scales window keyless"),
      Quick({5, 1, 300, 1, 2, 128, 128, 16}, kBF16, "bad_page"),
      Quick({5, 1, 100, 1, 2, 64, 64, 16}, kBF16, "out_of_range"),
      Chosen({1, 1, 4200, 1, 8, 128, 128, 16}, kBF16, "fp8 scales sinks"),
      Chosen({2, 1, 3100, 1, 3, 64, 64, 256}, kBF16, "window sinks softcap"),
      Chosen({3, 1, 1100, 2, 1, 128, 128, 1}, kF16, "sharp negative_scale"),
      Chosen({2, 1, 900, 2, 7, 128, 128, 48}, kBF16, "heads_first wide_table"),
      Chosen({2, 1, 700, 1, 2, 256, 256, 16}, kBF16, "softcap fused"),
      Chosen({2, 1, 600, 1, 4, 256, 256, 33}, kF16, "fp8 scales"),
      Chosen({2, 1, 700, 1, 16, 192, 128, 64}, kF16, "extreme_sinks"),
      Chosen({2, 1, 600, 1, 2, 192, 128, 16}, kBF16, "fp8 heads_first"),
      Chosen({2, 1, 530, 1, 40, 64, 64, 32}, kF16, "window_of_one"),
      Chosen({140, 1, 40, 2, 2, 64, 64, 16}, kBF16, "keyless"),
      Chosen({2, 1, 2100, 1, 2, 64, 64, 16}, kF32, "sinks"),
      Chosen({2, 1, 700, 1, 3, 80, 80, 5}, kBF16, "window"),
      Chosen({1, 1, 11000, 1, 1, 64, 64, 16}, kF16, "sinks"),
      // A few queries each, as in speculation.
      Quick({3, 2, 300, 1, 12, 128, 128, 16}, kBF16, "fp8 scales bad_page"),
      Chosen({2, 8, 500, 1, 6, 64, 64, 16}, kF16, "fp8 window softcap"),
      Chosen({3, 4, 1300, 1, 4, 128, 128, 16}, kBF16, "hints sinks"),
      Chosen({3, 3, 900, 1, 2, 64, 64, 16}, kF16, "window low_hints idle"),
      // Prefill, alone and among decoding.
      Quick({3, 140, 200, 1, 2, 64, 64, 16}, kBF16, "mixed margins sinks"),
      Quick({2, 70, 200, 1, 1, 128, 128, 7}, kF16, "fp8 scales window"),
      Quick({3, 70, 140, 1, 1, 128, 128, 16}, kBF16, "bad_page"),
      Chosen({1, 330, 330, 1, 2, 128, 128, 16}, kBF16, "hints"),
      Chosen({4, 200, 600, 1, 1, 128, 128, 256}, kF16,
             "mixed low_hints softcap"),
      Chosen({4, 140, 400, 1, 3, 64, 64, 1}, kF16, "window sinks idle keyless"),
      Chosen({4, 140, 900, 1, 2, 64, 64, 16}, kBF16, "mixed fp8 scales sinks"),
      Chosen({2, 140, 300, 2, 1, 128, 128, 33}, kBF16,
             "heads_first fused sharp wide_table"),
      Chosen({2, 140, 270, 1, 1, 256, 256, 16}, kBF16, "mixed window"),
      Chosen({2, 70, 200, 1, 1, 256, 256, 64}, kF16, "fp8 scales softcap"),
      Chosen({2, 140, 270, 1, 1, 192, 128, 16}, kF16, "negative_scale"),
      Chosen({2, 70, 200, 1, 2, 192, 128, 5}, kBF16, "mixed fp8 scales"),
      Chosen({5, 140, 200, 1, 1, 64, 64, 16}, kBF16, "out_of_range"),
      Chosen({5, 140, 200, 1, 1, 64, 64, 16}, kBF16, "bad_starts"),
      Chosen({3, 140, 400, 1, 2, 40, 24, 9}, kF32, "mixed window sinks"),
      // Few enough elements for sanitizers and emulators.
      Chosen({2, 100, 500, 1, 3, 8, 8, 5}, kBF16, "mixed fp8 scales"),
      Chosen({2, 2, 500, 1, 2, 8, 6, 16}, kF16, "window softcap"),
  };
}

void AddPagedFamilies(std::vector<Family>& families) {
  families.push_back(
      {"write_cache",
       "",
       DescribeWriteCache,
       SolveWriteCache,
       "int32,skipped,skipped int32,fp8,fp8 scales,fp8 scales large,"
       "fp8 nan infinity,fp8 small,fp8_values,scales,f32_cache,any_dtypes,"
       "heads_first,fused,nan infinity,subnormal,out_of_range,"
       "out_of_range int32",
       {{5, 2, 64, 64, 4}, {7, 3, 10, 6, 3}, {20, 2, 192, 128, 16}},
       {{0, 2, 64, 64, 16},
        {3, 2, 8, 0, 2},
        {1, 1, 1, 1, 1},
        {9, 8, 128, 128, 1},
        {40, 1, 256, 256, 256},
        {3, 1, 576, 512, 7}},
       {{600, 4, 128, 128, 16}},
       RandomWriteCache});
  families.push_back(
      {"paged_attention",
       "",
       DescribePagedAttention,
       SolvePagedAttention,
       "window,window_of_one,vast_window,softcap,sinks,sinks f32_sinks keyless,"
       "extreme_sinks keyless,sharp,negative_scale,mixed hints,"
       "idle margins low_hints,fp8,fp8 scales,fp8_values,scales,f32_cache,"
       "f32_out,any_dtypes,heads_first,fused,wide_table,out_of_range,bad_page,"
       "bad_starts",
       {{3, 4, 11, 2, 2, 64, 64, 4},
        {3, 1, 9, 1, 3, 10, 6, 2},
        {3, 1, 40, 1, 2, 128, 128, 16}},
       {{0, 1, 4, 1, 2, 64, 64, 16},
        {2, 2, 4, 1, 2, 8, 0, 2},
        {1, 1, 1, 1, 1, 1, 1, 1},
        {2, 1, 17, 1, 1, 64, 64, 16},
        {2, 1, 64, 2, 8, 128, 128, 32},
        {2, 20, 20, 1, 3, 80, 80, 1},
        {1, 1, 40, 1, 17, 32, 32, 256},
        {2, 2, 20, 1, 2, 576, 512, 8}},
       {},
       RandomPagedAttention,
       LongRequests()});
}

const FamilyRegistration kPagedFamilies(AddPagedFamilies);

}  // namespace
}  // namespace treadle::selftest
