// Attention of a few rows, which read their keys once, with an online softmax.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "backends/cpu/native/attend.h"
#include "backends/cpu/native/float8.h"
#include "backends/cpu/native/product_few_rows.h"
#include "backends/cpu/native/transcendental.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

constexpr int64_t kAttendedTokens = 256;  // Per block of the online softmax.
// The most in a run of paged rows: where they lie, and once they are copied.
constexpr int64_t kPagedTokens = 16;
constexpr int64_t kCopiedTokens = 32;

template <Format F>
struct KeyRun {
  Rows<F> rows;
  int64_t count;
  int64_t next = 0;  // Where a later run starts, if they lie apart.
};

// Gives keys or values as runs of evenly spaced rows. Those in small pages, and
// float8 ones, are first copied to a buffer in L1, where float8 becomes f16.
class KeyReader {
 public:
  KeyReader(const HeadRows& rows, Span keys, float* buffer)
      : rows_(rows),
        end_(keys.end),
        copies_(IsFloat8(rows.first) || rows.page_size < kPagedTokens / 2),
        first_(rows.first) {
    if (!copies_) return;
    first_ = {buffer, IsFloat8(first_) ? DataType::kFloat16 : first_.dtype};
  }

  // It has the dtype and the step of the rows that From() gives.
  const Vector& first() const { return first_; }
  // What their values are to be multiplied by.
  float factor() const { return IsFloat8(rows_.first) ? kFloat8InFloat16 : 1; }

  // The kernels prefetch only ahead of themselves, which misses much of a short
  // run. The processor makes up for that unless the rows have gaps.
  [[gnu::always_inline]] void PrefetchStart(int64_t key) const {
    if (rows_.pages || rows_.first.step != 1 || rows_.stride == rows_.width)
      return;
    const int64_t size = SizeOf(rows_.first.dtype);
    for (int64_t i = key; i < std::min(key + kAttendedTokens, end_); ++i) {
      const int64_t begin = i * rows_.stride * size;
      for (int64_t at = 0; at < rows_.width * size; at += kCacheLine)
        PrefetchLine<2>(rows_.first.data, begin + at);
    }
  }

  // Up to `most` rows from `key` on.
  template <Format F>
  [[gnu::always_inline]] KeyRun<F> From(int64_t key, int64_t most) const {
    if (copies_) {
      const int64_t count = std::min(most, kCopiedTokens);
      const int64_t stride = RoundUp(rows_.width, kPack);
      Copy(key, count, stride);
      return {{first_, stride, rows_.width}, count};
    }
    const Rows<F> stored(first_, rows_.stride, rows_.width);
    if (!rows_.pages) return {stored[key], most};
    const int64_t count =
        std::min({most, kPagedTokens, rows_.page_size - key % rows_.page_size});
    const int64_t at = OffsetOf(key);
    const int64_t later = key + 2 * kPagedTokens;
    return {stored.Offset(at), count, later < end_ ? OffsetOf(later) - at : 0};
  }

 private:
  int64_t OffsetOf(int64_t key) const {
    return GetIndex(rows_.pages, key / rows_.page_size) * rows_.page_stride +
           key % rows_.page_size * rows_.stride;
  }

  [[gnu::flatten, gnu::noinline]] void Copy(int64_t key, int64_t count,
                                            int64_t stride) const {
    RowStream stream(rows_, {key, end_}, /*resumes=*/true);
    const int64_t width = rows_.width;
    if (!IsFloat8(rows_.first)) {
      for (int64_t i = 0; i < count; ++i) {
        CopyRow(stream.Next(), Offset(first_, i * stride), width);
      }
      return;
    }
    auto* to = static_cast<uint16_t*>(first_.data);
    for (int64_t i = 0; i < count; ++i, to += stride) {
      const Vector from = stream.Next();
      ForPacks(width, [&](auto at) {
        Write(to + at.index, Float8InFloat16(from, at));
      });
    }
  }

  const HeadRows& rows_;
  int64_t end_;
  bool copies_;
  Vector first_;
};

// Turns a row's dot products into scores, padded to whole packs. Those outside
// `visible` become minus infinity.
[[gnu::flatten]] void ScoreRow(float* scores, int64_t count, Span visible,
                               float scale, float softcap) {
  for (int64_t i = 0; i < count; i += kPack) {
    Pack score = ReadPack(scores + i) * scale;
    if (softcap != 0) score = Tanh(score / softcap) * softcap;
    WritePack(scores + i, score);
  }
  const int64_t begin = std::clamp<int64_t>(visible.begin, 0, count);
  std::fill(scores, scores + begin, -INFINITY);
  std::fill(scores + std::clamp(visible.end, begin, count),
            scores + RoundUp(count, kPack), -INFINITY);
}

// One step of the online softmax: turns a row's scores into weights, and
// rescales its sums to the new maximum.
[[gnu::flatten]] void Reweigh(float* scores, int64_t count, float* top,
                              float* total, float* sums, int64_t width) {
  Pack tops = *top;
  for (int64_t i = 0; i < count; i += kPack) {
    tops = Max(ReadPack(scores + i), tops);
  }
  const float new_top = MaxOf(tops);
  Pack weights = 0.0F;
  for (int64_t i = 0; i < count; i += kPack) {
    const Pack weight = ExpOfBounded(ReadPack(scores + i) - new_top);
    WritePack(scores + i, weight);
    weights = weights + weight;
  }
  const Pack decay = ExpOfBounded(*top - new_top);
  for (int64_t i = 0; i < width; i += kPack) {
    WritePack(sums + i, ReadPack(sums + i) * decay);
  }
  *total = *total * decay.a[0] + SumOf(weights);
  *top = new_top;
}

template <Format F>
void AttendFewRowsOf(const HeadGroup& g, Span rows, const KeyReader& keys,
                     const KeyReader& values, float* scratch) {
  const int64_t count = rows.size();
  const int64_t width = g.values.width;
  const FewRows queries = FewRows::Of<F>(
      count, g.keys.width,
      [&](int64_t i) { return g.RowOf(g.query, rows.begin + i); }, keys.first(),
      scratch);
  const Floats sums{scratch + kMostFewRows * RoundUp(g.keys.width, kPack),
                    RoundUp(width, kPack)};
  const Floats scores{sums[kMostFewRows], kAttendedTokens};
  float tops[kMostFewRows];
  float totals[kMostFewRows];
  for (int64_t i = 0; i < count; ++i) {
    std::fill_n(sums[i], sums.stride, 0.0F);
    g.StartRow(rows.begin + i, &tops[i], &totals[i]);
  }
  const Span seen = g.seen();
  for (int64_t key = seen.begin; key < seen.end; key += kAttendedTokens) {
    const int64_t block = std::min(kAttendedTokens, seen.end - key);
    for (int64_t j = 0; j < block;) {
      const KeyRun<F> run = keys.From<F>(key + j, block - j);
      DotRows(queries, run.rows, run.count, {scores.data + j, scores.stride},
              run.next);
      j += run.count;
    }
    for (int64_t i = 0; i < count; ++i) {
      const Span own = g.sequence.queries.size() == 1
                           ? seen
                           : g.KeysOf({rows.begin + i, rows.begin + i + 1});
      ScoreRow(scores[i], block, {own.begin - key, own.end - key},
               g.scoring.scale * keys.factor(), g.scoring.softcap);
      Reweigh(scores[i], block, &tops[i], &totals[i], sums[i], width);
    }
    for (int64_t j = 0; j < block;) {
      const KeyRun<F> run = values.From<F>(key + j, block - j);
      AddRows({scores.data + j, scores.stride}, count, run.rows, run.count,
              g.values.pages ? run.count : seen.end - key, width, sums,
              run.next);
      j += run.count;
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    const float total = g.FinishRow(rows.begin + i, tops[i], totals[i]);
    for (int64_t j = 0; j < width; j += kPack) {
      WritePack(sums[i] + j, ReadPack(sums[i] + j) / total *
                                 (g.value_scale * values.factor()));
    }
    NarrowRow<F>(sums[i], g.RowOf(g.out, rows.begin + i), width);
  }
}

TREADLE_END_KERNELS
}  // namespace

TREADLE_BEGIN_KERNELS

int64_t FewRowsFloats(int64_t key_width, int64_t value_width, bool paged) {
  const int64_t key = RoundUp(key_width, kPack);
  const int64_t value = RoundUp(value_width, kPack);
  return kMostFewRows * (key + value + kAttendedTokens) +
         (paged ? kCopiedTokens * std::max(key, value) : 0);
}

void AttendFewRows(const HeadGroup& group, Span rows, float* scratch) {
  float* const buffer =
      scratch + FewRowsFloats(group.keys.width, group.values.width, false);
  const KeyReader keys(group.keys, group.seen(), buffer);
  const KeyReader values(group.values, group.seen(), buffer);
  keys.PrefetchStart(group.seen().begin);
  values.PrefetchStart(group.seen().begin);
  const Format format = FormatOf(keys.first(), values.first());
  TREADLE_INSTANCE(AttendFewRowsOf, format)(group, rows, keys, values, scratch);
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA
