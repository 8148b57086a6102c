// write_cache by CANN's ScatterPaKvCache, and paged_attention by its
// FusedInferAttentionScore. For what that does not take, each sequence's pages
// are gathered for the operator of training.
#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "backends/ascend/aclnn/arithmetic.h"
#include "backends/ascend/aclnn/attention_steps.h"
#include "backends/ascend/aclnn/provider.h"
#include "ops/paged.h"

namespace treadle::ascend {
namespace aclnn {

TREADLE_ACLNN_OPERATOR(ScatterPaKvCache, T, T, T, T, T, T, T, T, const char*,
                       const char*, Ints, Ints);

}  // namespace aclnn
namespace {

template <typename Args>
void RequirePlainCaches(Sequence& s, const Args& a) {
  const DataType dtype = TypeOf(*a.key_cache);
  if (dtype == DataType::kFloat8E4M3FN || TypeOf(*a.value_cache) != dtype ||
      a.key_scale != nullptr || a.value_scale != nullptr) {
    s.Refuse("the caches must have one dtype, not FP8, and no scale");
  } else if (ElementCount(*a.key_cache) == 0 ||
             ElementCount(*a.value_cache) == 0 ||
             !IsReady(*a.key_cache, dtype) || !IsReady(*a.value_cache, dtype)) {
    s.Refuse("CANN takes dense caches that are aligned to 32 bytes");
  }
}

// The 910's scatter has no f32, but it only moves bytes.
Tensor InHalves(Tensor dense) {
  if (TypeOf(dense) != kF32) return dense;
  dense.dtype = TREADLE_FLOAT16;
  dense.shape[dense.rank - 1] *= 2;
  return ReshapeLike(dense, dense);
}

struct ScatterToCache : AclnnProvider<ScatterToCache> {
  static void Describe(Sequence& s, const WriteCacheArgs& a) {
    const int64_t tokens = a.key->shape[0];
    const int64_t slot_count = a.key_cache->shape[0] * a.key_cache->shape[1];
    if (tokens == 0) return;
    RequirePlainCaches(s, a);
    if (tokens > slot_count) {
      s.Refuse("CANN takes no more tokens than the caches have slots");
    }
    if (!s.ok()) return;
    // The kernels skip a negative slot. The 910's would write one that is too
    // large.
    const ClampedIndices slots = ClampIndices(s, *a.slots, slot_count);
    s.Call(aclnn::kInplaceMaskedFillScalar, slots.inside, slots.outside,
           int64_t{-1});
    const DataType dtype = TypeOf(*a.key_cache);
    const Tensor key = InHalves(s.Input(*a.key, dtype));
    const Tensor value = InHalves(s.Input(*a.value, dtype));
    s.Call(aclnn::kScatterPaKvCache, key, InHalves(Tensor(*a.key_cache)),
           slots.inside, value, InHalves(Tensor(*a.value_cache)),
           /*compression*/ nullptr, nullptr, nullptr, "Norm", "None",
           /*strides*/ std::vector<int64_t>{1, 1},
           /*offsets*/ std::vector<int64_t>{0, 0});
  }
};

// The sequences in which some query sees a key, as the host's copies give them.
struct PagedRequests {
  explicit PagedRequests(const PagedAttentionArgs& a) : problem(Lower(a)) {
    problem.lengths = VectorOf(a.host_lengths);
    problem.query_starts = VectorOf(a.host_query_starts);
    const int64_t page_size = problem.cache.page_size;
    for (int64_t row = 0; row < problem.sequences; ++row) {
      const AttentionSequence sequence =
          WithoutIdleTokens(problem.SequenceAt(row), problem.scoring);
      if (sequence.queries.size() == 0) continue;
      rows.push_back(row);
      sequences.push_back(sequence);
      columns.push_back({sequence.keys.begin / page_size,
                         CeilDiv(sequence.keys.end, page_size)});
      table_width = std::max(table_width, columns.back().end);
      has_several_queries |= sequence.queries.size() > 1;
      const int64_t keys = sequence.keys.end - columns.back().begin * page_size;
      has_band |= problem.scoring.window > 0 && keys > problem.scoring.window;
    }
  }

  // With one query each and every key in sight, CANN has fewer limits.
  bool is_plain_decoding() const { return !has_several_queries && !has_band; }

  PagedAttentionProblem problem;
  std::vector<AttentionSequence> sequences;
  // Of the block table: each sequence's row, and the columns that it sees.
  std::vector<int64_t> rows;
  std::vector<Span> columns;
  int64_t table_width = 0;  // No later column is seen.
  bool has_several_queries = false;
  bool has_band = false;  // The window hides a key in one of those columns.
};

// Null if FusedInferAttentionScore takes the call, or else the reason.
const char* WhyPagesAreGathered(const PagedAttentionArgs& a,
                                const PagedRequests& r) {
  const PagedCache& cache = r.problem.cache;
  if (SharedType({a.query, a.key_cache, a.out}) == kF32) {
    return "it gathers the pages, since the tensors are not of one 16-bit "
           "dtype";
  }
  if (cache.value_width != cache.key_width || cache.key_width % 16 != 0 ||
      cache.key_width > 512 || cache.kv_heads * cache.key_width > 65535 ||
      r.problem.heads > 64 * cache.kv_heads) {
    return "it gathers the pages, since CANN's paged attention lacks such "
           "heads";
  }
  if (cache.page_size % 16 != 0 || cache.page_size > 512 ||
      !(r.is_plain_decoding() ||
        TakesPackedQueries(cache.page_size, cache.key_width, r.has_band))) {
    return "it gathers the pages, since CANN's paged attention lacks their "
           "size for such heads, queries and window";
  }
  int64_t pages_seen = 0;
  for (const Span columns : r.columns) pages_seen += columns.size();
  return pages_seen > cache.pages
             ? "it gathers the pages, since the sequences share so many that "
               "they see more than the caches have"
             : nullptr;
}

// `table` is the block table, with every page in range.
void AttendToGatheredPages(Sequence& s, const PagedAttentionArgs& a,
                           const PagedRequests& r, const Tensor& table,
                           const Tensor& out) {
  const PagedCache& cache = r.problem.cache;
  const DataType dtype = TypeOf(out);
  FlashOperands f;
  f.scale = r.problem.scoring.scale;
  f.visibility = VisibilityOf(s, r.problem.scoring, r.sequences);
  for (size_t i = 0; i < r.sequences.size(); ++i) {
    const Sequence::Scope scope(s);
    const AttentionSequence& sequence = r.sequences[i];
    const int64_t count = r.columns[i].size();
    const Tensor row =
        table.Slice(0, r.rows[i], 1).Slice(1, r.columns[i].begin, count);
    const Tensor pages = s.Input(Reshape(row, {count}), DataType::kInt64);
    const auto seen_in = [&](const treadle_tensor& whole) {
      const int64_t width = whole.shape[3];
      const Tensor gathered = SelectRows(s, Tensor(whole), pages);
      return s.Input(
          Reshape(gathered, {1, count * cache.page_size, cache.kv_heads, width})
              .Slice(1, sequence.keys.begin % cache.page_size,
                     sequence.keys.size()),
          dtype);
    };
    const Destination result(
        s, WithUnitAxis(TokensOf(out, sequence.queries), 0), dtype);
    f.query =
        s.Input(WithUnitAxis(TokensOf(*a.query, sequence.queries), 0), dtype);
    f.key = seen_in(*a.key_cache);
    f.value = seen_in(*a.value_cache);
    f.out = result.dense;
    std::optional<Tensor> lse;
    if (a.sinks != nullptr) lse = s.TemporaryLike(f.out.Slice(3, 0, 1), kF32);
    Attend(s, f, lse);
    if (lse) AddSinks(s, *a.sinks, f.out, *lse);
    result.Store(s);
  }
}

// The table of the sequences from `first` up to `end`, whose rows are adjacent.
// Each row starts at the first page that is seen, since those before a window
// may have been freed.
Tensor SeenPages(Sequence& s, const PagedRequests& r, const Tensor& table,
                 int64_t first, int64_t end) {
  const Tensor seen =
      s.Clone(table.Slice(0, r.rows[first], end - first), DataType::kInt32);
  for (int64_t i = first; i < end; ++i) {
    const Span columns = r.columns[i];
    if (columns.begin == 0) continue;
    s.Copy(
        seen.Slice(0, i - first, 1).Slice(1, 0, columns.size()),
        table.Slice(0, r.rows[i], 1).Slice(1, columns.begin, columns.size()));
  }
  return seen;
}

void AttendToPages(Sequence& s, const PagedAttentionArgs& a,
                   const PagedRequests& r, const Tensor& table,
                   const Tensor& out) {
  constexpr int64_t kMostSequences = 4096;
  const PagedCache& cache = r.problem.cache;
  const int64_t heads = r.problem.heads;
  const int64_t count = std::ssize(r.sequences);
  const bool decodes = r.is_plain_decoding();
  // CANN reads from the start of a sequence's first page.
  std::vector<AttentionSequence> sequences = r.sequences;
  for (AttentionSequence& each : sequences) {
    each.keys.begin -= each.keys.begin % cache.page_size;
  }
  PagedOperands f;
  f.key_cache = Reshape(*a.key_cache, {cache.pages, cache.page_size,
                                       cache.kv_heads * cache.key_width});
  f.value_cache = ReshapeLike(*a.value_cache, f.key_cache);
  f.heads = heads;
  f.kv_heads = cache.kv_heads;
  f.scale = r.problem.scoring.scale;
  f.visibility = VisibilityOf(s, r.problem.scoring, sequences);
  for (int64_t first = 0, end = 0; first < count; first = end) {
    // One call takes sequences with no gap between their rows or their queries.
    Span queries{sequences[first].queries.begin,
                 sequences[first].queries.begin};
    f.query_lengths.clear();
    f.key_lengths.clear();
    for (; end < count && end - first < kMostSequences &&
           r.rows[end] - r.rows[first] == end - first &&
           sequences[end].queries.begin == queries.end;
         ++end) {
      queries.end = sequences[end].queries.end;
      f.query_lengths.push_back(decodes ? 1 : queries.size());
      f.key_lengths.push_back(sequences[end].keys.size());
    }
    const Sequence::Scope scope(s);
    const int64_t tokens = queries.size();
    const Destination result(s, TokensOf(out, queries), TypeOf(out));
    f.block_table = SeenPages(s, r, table, first, end);
    f.query = s.Input(TokensOf(*a.query, queries), TypeOf(out));
    f.out = result.dense;
    std::optional<Tensor> lse;
    if (a.sinks != nullptr) lse = s.Temporary({tokens, heads, 1}, kF32);
    f.lse = lse;
    if (decodes) {
      f.layout = "BSH";
      f.query = Reshape(f.query, {tokens, 1, heads * cache.key_width});
      f.out = ReshapeLike(f.out, f.query);
      if (lse) f.lse = Reshape(*lse, {tokens, heads, 1, 1});
    }
    RunInferAttention(s, f);
    if (lse) AddSinks(s, *a.sinks, result.dense, *lse);
    result.Store(s);
  }
}

// Makes NaN the results of each sequence that sees a page out of range.
// `is_bad` is a mask of the block table's first columns, and is changed.
void SpoilResultsOfBadPages(Sequence& s, const PagedAttentionArgs& a,
                            const Tensor& is_bad, const Tensor& out) {
  const int64_t batch = is_bad.shape[0];
  const int64_t page_size = a.key_cache->shape[1];
  const auto plus = [&](const Tensor& x, int64_t term) {
    return Shifted(s, x, static_cast<float>(term));
  };
  const auto column_of = [&](const treadle_tensor& vector, int64_t first) {
    return s.Input(WithUnitAxis(vector, 1).Slice(0, first, batch), kF32);
  };

  const Tensor last_key = plus(column_of(*a.lengths, 0), -1);
  Tensor first_query, last_query;
  Tensor first_position = last_key;
  if (a.query_starts != nullptr) {
    first_query = column_of(*a.query_starts, 0);
    last_query = plus(column_of(*a.query_starts, 1), -1);
    first_position = Plus(s, Plus(s, last_key, first_query), last_query, -1);
  }
  const int64_t window = a.window > 0 ? std::min(a.window, kMostAttentionTokens)
                                      : kMostAttentionTokens;
  const Tensor page_starts = Reshape(
      Counting(s, is_bad.shape[1], kF32, page_size), {1, is_bad.shape[1]});
  s.Call(aclnn::kInplaceMaskedFillScalar, is_bad,
         Outside(s, page_starts, plus(first_position, 2 - window - page_size),
                 last_key),
         int64_t{0});
  Tensor bad_pages = SumAlong(s, s.Clone(is_bad, kF32), 1);

  const int64_t tokens = out.shape[0];
  if (a.query_starts != nullptr) {
    const Tensor by_token = s.Temporary({batch, tokens}, kF32);
    s.Copy(by_token, bad_pages);
    s.Call(aclnn::kInplaceMaskedFillScalar, by_token,
           Outside(s, Reshape(Counting(s, tokens, kF32), {1, tokens}),
                   first_query, last_query),
           0.0F);
    bad_pages = SumAlong(s, by_token, 0);
  }
  s.Call(aclnn::kInplaceMaskedFillScalar, out,
         Compare(s, aclnn::kGtScalar, Reshape(bad_pages, {tokens, 1, 1}), 0.0F),
         std::numeric_limits<float>::quiet_NaN());
}

struct AttentionOverPages : AclnnProvider<AttentionOverPages> {
  static void Describe(Sequence& s, const PagedAttentionArgs& a) {
    if (ElementCount(*a.out) == 0) return;
    RequirePlainCaches(s, a);
    RequireFlashLimits(s, ScoringOf(a, /*causal=*/true), a.query->shape[1],
                       a.key_cache->shape[3], a.value_cache->shape[3]);
    RequireHostCopy(s, "lengths", a.lengths, a.host_lengths);
    RequireHostCopy(s, "query_starts", a.query_starts, a.host_query_starts);
    if (!s.ok()) return;
    const PagedRequests r(a);
    const PagedCache& cache = r.problem.cache;
    RequireFewTokens(
        s, std::max(r.table_width * cache.page_size, r.problem.query_tokens));
    const Tensor out =
        s.Output(*a.out, SharedType({a.query, a.key_cache, a.out}));
    int64_t queries = 0;
    for (const AttentionSequence& each : r.sequences) {
      queries += each.queries.size();
    }
    if (queries < r.problem.query_tokens) s.Fill(out, 0.0F);
    if (queries == 0) return;

    // CANN does not check the pages.
    const Tensor given = Tensor(*a.block_table).Slice(1, 0, r.table_width);
    const ClampedIndices pages = ClampIndices(s, given, cache.pages);
    const Tensor table = ReshapeLike(pages.inside, given);
    if (WhyPagesAreGathered(a, r) != nullptr) {
      AttendToGatheredPages(s, a, r, table, out);
    } else {
      AttendToPages(s, a, r, table, out);
    }
    SpoilResultsOfBadPages(s, a, ReshapeLike(pages.outside, given), out);
  }

  static Answer Accepts(const Context& context, const PagedAttentionArgs& a) {
    const Answer answer = AclnnProvider::Accepts(context, a);
    if (answer.fit == TREADLE_FIT_NO || ElementCount(*a.out) == 0)
      return answer;
    const char* reason = WhyPagesAreGathered(a, PagedRequests(a));
    return reason != nullptr ? Slow(reason, answer.workspace_size) : answer;
  }
};

const Registration<ScatterToCache, WriteCacheOps> kScatterToCache;
const Registration<AttentionOverPages, PagedAttentionOps> kAttentionOverPages;

}  // namespace
}  // namespace treadle::ascend
