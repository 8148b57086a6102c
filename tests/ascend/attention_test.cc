// What the shared cases do not show of attention through aclnn: which of CANN's
// operators serves a call, pages of its own size, and the reasons for refusals.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "ascend/arena.h"
#include "ascend/unbacked.h"
#include "backends/ascend/chip.h"

namespace treadle::attention_tests {
namespace {

using Numbers = std::vector<double>;
using selftest::kI32;

constexpr bool kIs950 = std::string_view(ascend::kTarget) == "Ascend950";
constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();

// An int32 vector on an arena's device, and its copy on the host.
struct Mirrored {
  Mirrored(Arena& arena, const Numbers& numbers)
      : values(numbers.begin(), numbers.end()),
        device(arena.Filled(kI32, {std::ssize(numbers)}, numbers)),
        host(values.data(), kI32, {std::ssize(numbers)}) {}
  Mirrored(const Mirrored&) = delete;
  Mirrored& operator=(const Mirrored&) = delete;

  std::vector<int32_t> values;
  Tensor device, host;
};

int CountOfLaunches(const std::string& launches, const std::string& prefix) {
  int count = 0;
  for (size_t at = 0; (at = launches.find(prefix, at)) != std::string::npos;
       ++at) {
    ++count;
  }
  return count;
}

void ExpectClose(const Numbers& got, const Numbers& expected,
                 double tolerance) {
  ASSERT_EQ(got.size(), expected.size());
  for (size_t i = 0; i < got.size(); ++i) {
    ASSERT_NEAR(got[i], expected[i], tolerance) << "at " << i;
  }
}

template <typename Args>
void ExpectRefusal(Arena& arena, const Args& args, const char* reason) {
  StandInTakeLaunches();
  const Status status = arena.Try(args);
  EXPECT_EQ(status.code(), TREADLE_UNSUPPORTED) << status.message();
  EXPECT_NE(status.message().find(reason), std::string::npos)
      << status.message();
  EXPECT_STREQ(StandInTakeLaunches(), "");
}

struct Batch {
  Numbers query_starts, lengths;
  int64_t page_size = 128;
  int64_t head_size = 32;
  int64_t window = 0;
  double scale = 0;
  bool has_sinks = false;
  bool shares_pages = false;
};

// Each sequence has its own pages, last first, unless they share them. Slots
// past a length hold NaN, and the table's entries that no query sees are -7.
class PagedCall {
 public:
  static constexpr int64_t kHeads = 4, kKeyHeads = 2;

  PagedCall(Arena& arena, const Batch& batch)
      : arena_(arena),
        starts_(arena, batch.query_starts),
        lengths_(arena, batch.lengths) {
    const int64_t count = std::ssize(batch.lengths);
    const int64_t size = batch.page_size, width = batch.head_size;
    columns_ = CeilDiv(std::ranges::max(lengths_.values), size);
    const int64_t pages = columns_ * (batch.shares_pages ? 1 : count);
    Numbers keys(pages * size * kKeyHeads * width, kNotANumber), values = keys;
    selftest::Random random(3);
    pages_.assign(count * columns_, -7);
    for (int64_t row = 0; row < count; ++row) {
      const int64_t length = lengths_.values[row];
      const int64_t queries = starts_.values[row + 1] - starts_.values[row];
      const int64_t first =
          batch.window > 0
              ? std::max<int64_t>(length - queries - batch.window + 1, 0)
              : 0;
      for (int64_t token = first / size * size; token < length; ++token) {
        const int64_t entry = row * columns_ + token / size;
        const int64_t page = pages - 1 - entry % pages;
        pages_[entry] = static_cast<double>(page);
        for (int64_t i = 0; i < kKeyHeads * width; ++i) {
          const int64_t at =
              (page * size + token % size) * kKeyHeads * width + i;
          keys[at] = static_cast<double>(random.Between(-99, 99)) / 25;
          values[at] = static_cast<double>(random.Between(-99, 99)) / 99;
        }
      }
    }
    const int64_t tokens = starts_.values.back();
    query_ = arena.Random(kF16, {tokens, kHeads, width});
    out_ = arena.EmptyLike(query_);
    keys_ = arena.Filled(kF16, {pages, size, kKeyHeads, width}, keys);
    values_ = arena.Filled(kF16, {pages, size, kKeyHeads, width}, values);
    sinks_ = arena.Filled(kF32, {kHeads}, {5, -1, 7, 3});
    args = {.query = &query_,
            .key_cache = &keys_,
            .value_cache = &values_,
            .block_table = &table_,
            .lengths = &lengths_.device,
            .query_starts = &starts_.device,
            .sinks = batch.has_sinks ? &sinks_ : nullptr,
            .out = &out_,
            .window = batch.window,
            .scale = batch.scale,
            .host_lengths = &lengths_.host,
            .host_query_starts = &starts_.host};
    UploadTable();
  }

  void SetPage(int64_t row, int64_t column, double page) {
    pages_[row * columns_ + column] = page;
    UploadTable();
  }

  Numbers Run() {
    arena_.Run(args);
    return arena_.Read(out_);
  }

  PagedAttentionArgs args;

 private:
  void UploadTable() {
    table_ = arena_.Filled(kI32, {lengths_.host.shape[0], columns_}, pages_);
  }

  Arena& arena_;
  Mirrored starts_, lengths_;
  int64_t columns_;
  Numbers pages_;
  Tensor query_, keys_, values_, table_, sinks_, out_;
};

// Returns the operators that the NPU has launched.
std::string ExpectTheCpusResults(const Batch& batch) {
  Arena cpu({DeviceType::kCpu, 0}), npu;
  const Numbers expected = PagedCall(cpu, batch).Run();
  // The values are within 1, and each side rounds a few times.
  ExpectClose(PagedCall(npu, batch).Run(), expected, 0x1p-9);
  return StandInTakeLaunches();
}

void ExpectInferenceCalls(const Batch& batch, int count) {
  const std::string launches = ExpectTheCpusResults(batch);
  EXPECT_EQ(CountOfLaunches(launches, "aclnnFusedInfer"), count) << launches;
  EXPECT_EQ(CountOfLaunches(launches, "aclnnFlash"), 0) << launches;
}

using PagedAttention = StandInTest;

TEST_F(PagedAttention, ServesPromptsAndDecodingInOneCall) {
  ExpectInferenceCalls({{0, 130, 131, 134}, {130, 300, 129}}, 1);
  ExpectInferenceCalls(
      {.query_starts = {0, 5, 6}, .lengths = {5, 200}, .has_sinks = true}, 1);
}

TEST_F(PagedAttention, DecodesOverSmallPagesInOneCall) {
  ExpectInferenceCalls({.query_starts = {0, 1, 2, 3},
                        .lengths = {1, 33, 16},
                        .page_size = 16,
                        .has_sinks = true},
                       1);
}

TEST_F(PagedAttention, ReadsNoPageBeforeAWindow) {
  ExpectInferenceCalls({.query_starts = {0, 1, 9, 10},
                        .lengths = {400, 300, 20},
                        .head_size = 64,
                        .window = 50},
                       1);
  // The window starts with a page.
  ExpectInferenceCalls({.query_starts = {0, 1}, .lengths = {300}, .window = 44},
                       1);
}

TEST_F(PagedAttention, GathersForAWindowAtHeadSizesThatThe910Lacks) {
  const std::string launches = ExpectTheCpusResults({.query_starts = {0, 1},
                                                     .lengths = {60},
                                                     .head_size = 256,
                                                     .window = 50});
  EXPECT_EQ(CountOfLaunches(launches, "aclnnFlash"), kIs950 ? 0 : 1)
      << launches;
  // This window hides nothing.
  ExpectInferenceCalls(
      {.query_starts = {0, 2}, .lengths = {50}, .head_size = 256, .window = 50},
      1);
}

TEST_F(PagedAttention, TakesANegativeScaleWithEitherOperator) {
  for (const int64_t page_size : {16, 8}) {
    ExpectTheCpusResults({.query_starts = {0, 1},
                          .lengths = {20},
                          .page_size = page_size,
                          .scale = -0.25});
  }
}

TEST_F(PagedAttention, LeavesOutIdleSequencesAndQueriesWithoutKeys) {
  ExpectInferenceCalls({{2, 4, 4, 5, 10}, {9, 50, 140, 2}}, 3);
}

TEST_F(PagedAttention, GathersWhatThePagedOperatorDoesNotTake) {
  for (const Batch& batch :
       {Batch{.query_starts = {0, 3, 4}, .lengths = {20, 9}, .page_size = 16},
        Batch{.query_starts = {0, 1, 2}, .lengths = {20, 9}, .page_size = 8},
        Batch{.query_starts = {0, 1, 2},
              .lengths = {20, 9},
              .shares_pages = true}}) {
    const std::string launches = ExpectTheCpusResults(batch);
    EXPECT_EQ(CountOfLaunches(launches, "aclnnFlash"), 2) << launches;
    Arena arena;
    const PagedCall call(arena, batch);
    std::string verdict;
    treadle_explain(
        treadle_operator_find("paged_attention"), nullptr, &call.args,
        [](void* text, const treadle_provider_report* report) {
          static_cast<std::string*>(text)->append(report->reason);
        },
        &verdict);
    EXPECT_NE(verdict.find("it gathers the pages"), std::string::npos)
        << verdict;
  }
}

TEST_F(PagedAttention, APageOutOfRangeSpoilsOnlyItsSequence) {
  const Batch batch{.query_starts = {0, 2, 5, 6},
                    .lengths = {300, 200, 100},
                    .head_size = 64,
                    .window = 90};
  Arena arena;
  PagedCall call(arena, batch);
  const Numbers before = call.Run();
  call.SetPage(1, 0, 9);
  const Numbers after = call.Run();
  for (int64_t i = 0; i < std::ssize(after); ++i) {
    const int64_t token = i / (PagedCall::kHeads * batch.head_size);
    ASSERT_TRUE(token >= 2 && token < 5 ? std::isnan(after[i])
                                        : after[i] == before[i])
        << token;
  }
}

TEST_F(PagedAttention, FollowsTheHostsLengthsIfTheDevicesDiffer) {
  Arena arena;
  PagedCall call(arena, {{0, 2, 3}, {130, 7}});
  const Numbers expected = call.Run();
  const Tensor lengths = arena.Filled(kI32, {2}, {2e9, -2e9});
  const Tensor starts = arena.Filled(kI32, {3}, {-2e9, 1, 2e9});
  call.args.lengths = &lengths;
  call.args.query_starts = &starts;
  EXPECT_EQ(call.Run(), expected);
}

TEST_F(PagedAttention, NeverCopiesALargeCache) {
  constexpr int64_t kBatch = 256, kColumns = 1024, kPageSize = 128;
  std::vector<int32_t> lengths(kBatch, kColumns * kPageSize),
      starts(kBatch + 1);
  std::iota(starts.begin(), starts.end(), 0);
  starts.back() = 8192;
  const Tensor host_lengths(lengths.data(), kI32, {kBatch});
  const Tensor host_starts(starts.data(), kI32, {kBatch + 1});
  const Tensor query = Unbacked(kBF16, {8192, 64, 128}),
               out = Unbacked(kBF16, {8192, 64, 128});
  const Tensor cache = Unbacked(kBF16, {kBatch * kColumns, kPageSize, 8, 128});
  const Tensor table = Unbacked(kI32, {kBatch, kColumns});
  const Tensor device_lengths = Unbacked(kI32, {kBatch}),
               device_starts = Unbacked(kI32, {kBatch + 1});
  // One sequence's keys take 256 MiB.
  EXPECT_LT(WorkspaceOf(PagedAttentionArgs{.query = &query,
                                           .key_cache = &cache,
                                           .value_cache = &cache,
                                           .block_table = &table,
                                           .lengths = &device_lengths,
                                           .query_starts = &device_starts,
                                           .out = &out,
                                           .host_lengths = &host_lengths,
                                           .host_query_starts = &host_starts}),
            size_t{256} << 20);
}

TEST_F(PagedAttention, SaysWhatItLacks) {
  Arena arena;
  const PagedCall call(arena, {{0, 1}, {3}});
  const Tensor one = arena.Filled(kF32, {1}, {1});
  const Tensor gapped = arena.Empty(kF16, {1, 128, 2, 64}).Slice(3, 0, 32);
  const auto expect = [&](auto member, auto value, const char* reason) {
    PagedAttentionArgs args = call.args;
    args.*member = value;
    ExpectRefusal(arena, args, reason);
  };
  expect(&PagedAttentionArgs::host_lengths, nullptr, "as host_lengths");
  expect(&PagedAttentionArgs::host_query_starts, nullptr,
         "as host_query_starts");
  expect(&PagedAttentionArgs::softcap, 30.0, "no softcap");
  expect(&PagedAttentionArgs::key_scale, &one, "no scale");
  expect(&PagedAttentionArgs::key_cache, &gapped, "dense caches");
}

using WriteCache = StandInTest;

TEST_F(WriteCache, RefusesMoreTokensThanSlots) {
  Arena arena;
  const Tensor tokens = arena.Random(kF16, {3, 1, 16});
  const Tensor keys = arena.Empty(kF16, {1, 2, 1, 16}),
               values = arena.EmptyLike(keys);
  const Tensor slots = arena.Filled(kI32, {3}, {0, -1, 1});
  ExpectRefusal(arena,
                WriteCacheArgs{.key = &tokens,
                               .value = &tokens,
                               .key_cache = &keys,
                               .value_cache = &values,
                               .slots = &slots},
                "no more tokens");
}

// Causal attention over packed sequences, with its gradient.
struct PackedCall {
  PackedCall(Arena& arena, const Numbers& offsets, int64_t heads = 2,
             int64_t width = 4, int64_t value_width = 4)
      : starts(arena, offsets),
        query(arena.Random(kF32, {starts.values.back(), heads, width})),
        key(arena.Random(kF32, {starts.values.back(), 1, width})),
        value(arena.Random(kF32, {starts.values.back(), 1, value_width})),
        grad_out(
            arena.Random(kF32, {starts.values.back(), heads, value_width})),
        out(arena.EmptyLike(grad_out)),
        lse(arena.Empty(kF32, {starts.values.back(), heads})),
        grad_query(arena.EmptyLike(query)),
        grad_key(arena.EmptyLike(key)),
        grad_value(arena.EmptyLike(value)) {}

  AttentionArgs forward() const {
    return {.query = &query,
            .key = &key,
            .value = &value,
            .query_starts = &starts.device,
            .out = &out,
            .lse = &lse,
            .causal = 1,
            .host_query_starts = &starts.host};
  }

  AttentionBackwardArgs backward() const {
    return {.grad_out = &grad_out,
            .query = &query,
            .key = &key,
            .value = &value,
            .query_starts = &starts.device,
            .out = &out,
            .lse = &lse,
            .grad_query = &grad_query,
            .grad_key = &grad_key,
            .grad_value = &grad_value,
            .causal = 1,
            .host_query_starts = &starts.host};
  }

  Mirrored starts;
  Tensor query, key, value, grad_out, out, lse, grad_query, grad_key,
      grad_value;
};

// Returns the operators that the NPU has launched.
std::string ExpectTheCpusGradients(const Numbers& starts) {
  Arena cpu({DeviceType::kCpu, 0}), npu;
  const PackedCall expected(cpu, starts), got(npu, starts);
  cpu.Run(expected.forward());
  cpu.Run(expected.backward());
  npu.Run(got.forward());
  npu.Run(got.backward());
  for (const auto tensor :
       {&PackedCall::out, &PackedCall::lse, &PackedCall::grad_query,
        &PackedCall::grad_key, &PackedCall::grad_value}) {
    ExpectClose(npu.Read(got.*tensor), cpu.Read(expected.*tensor), 1e-5);
  }
  return StandInTakeLaunches();
}

using PackedAttention = StandInTest;

TEST_F(PackedAttention, TakesOneCallEachWay) {
  const std::string launches = ExpectTheCpusGradients({0, 3, 6, 6, 7, 12});
  EXPECT_EQ(CountOfLaunches(launches, "aclnnFlash"), 2) << launches;
  EXPECT_EQ(
      CountOfLaunches(launches, kIs950 ? "ScoreGradV4" : "UnpaddingScoreGrad"),
      1)
      << launches;
}

TEST_F(PackedAttention, DividesMoreSequencesThanOneCallTakes) {
  Numbers starts(2100);
  for (size_t i = 0; i < starts.size(); ++i)
    starts[i] = 2 * static_cast<double>(i);
  const std::string launches = ExpectTheCpusGradients(starts);
  EXPECT_EQ(CountOfLaunches(launches, "aclnnFlash"), 4) << launches;
}

TEST_F(PackedAttention, NeedsLessMemoryThanItsQueryForAMillionTokens) {
  constexpr int64_t kTokens = 1 << 20, kHeads = 64;
  std::vector<int32_t> offsets = {0, 1000, kTokens};
  const Tensor host_starts(offsets.data(), kI32, {3}),
      starts = Unbacked(kI32, {3});
  const auto with_heads = [](int64_t heads) {
    return Unbacked(kBF16, {kTokens, heads, 128});
  };
  const Tensor query = with_heads(kHeads), out = with_heads(kHeads),
               grad_query = with_heads(kHeads);
  const Tensor key = with_heads(8), grad_key = with_heads(8),
               grad_value = with_heads(8);
  const Tensor lse = Unbacked(kF32, {kTokens, kHeads});
  const size_t query_bytes = ElementCount(query) * 2;
  EXPECT_LT(WorkspaceOf(AttentionArgs{.query = &query,
                                      .key = &key,
                                      .value = &key,
                                      .query_starts = &starts,
                                      .out = &out,
                                      .lse = &lse,
                                      .causal = 1,
                                      .host_query_starts = &host_starts}),
            query_bytes);
  EXPECT_LT(
      WorkspaceOf(AttentionBackwardArgs{.grad_out = &out,
                                        .query = &query,
                                        .key = &key,
                                        .value = &key,
                                        .query_starts = &starts,
                                        .out = &out,
                                        .lse = &lse,
                                        .grad_query = &grad_query,
                                        .grad_key = &grad_key,
                                        .grad_value = &grad_value,
                                        .causal = 1,
                                        .host_query_starts = &host_starts}),
      query_bytes);
}

TEST_F(PackedAttention, ReadsTheHostsCopyOnlyDuringTheCall) {
  Arena arena;
  PackedCall call(arena, {0, 3, 8});
  arena.Run(call.forward());
  const Numbers expected = arena.Read(call.out);
  call.out = arena.EmptyLike(call.out);
  arena.Run(call.forward());
  ASSERT_GT(StandInPendingTasks(), 0U);
  std::ranges::fill(call.starts.values, -1);
  EXPECT_EQ(arena.Read(call.out), expected);
}

TEST_F(PackedAttention, RejectsABadCopyOnTheHost) {
  Arena arena;
  PackedCall call(arena, {0, 3, 8});
  AttentionArgs args = call.forward();
  const auto expect = [&](const char* message) {
    const Status status = arena.Try(args);
    EXPECT_EQ(status.code(), TREADLE_INVALID_ARGUMENT);
    EXPECT_NE(status.message().find(message), std::string::npos)
        << status.message();
  };
  call.starts.values[2] = 9;
  expect("host_query_starts holds 9 at index 2");
  args.host_query_starts = &call.starts.device;
  expect("host_query_starts is on device ascend:0, expected the cpu");
  EXPECT_STREQ(StandInTakeLaunches(), "");
}

TEST_F(PackedAttention, SaysWhatItLacks) {
  Arena arena;
  const auto expect = [&](int64_t heads, int64_t width, int64_t value_width,
                          const char* reason) {
    const PackedCall call(arena, {0, 2}, heads, width, value_width);
    ExpectRefusal(arena, call.forward(), reason);
    ExpectRefusal(arena, call.backward(), reason);
  };
  expect(257, 4, 4, "at most 256 heads");
  expect(1, 513, 4, "head sizes up to 512");
  expect(1, 769, 4, "head sizes up to 768");
  expect(1, 4, 5, "to the keys' size");

  const PackedCall call(arena, {0, 2});
  AttentionArgs args = call.forward();
  args.key_starts = args.query_starts;
  ExpectRefusal(arena, args,
                "a copy of key_starts on the CPU as host_key_starts");
  args = call.forward();
  args.host_query_starts = nullptr;
  ExpectRefusal(arena, args, "as host_query_starts");
  args = call.forward();
  args.softcap = 30;
  ExpectRefusal(arena, args, "no softcap");
}

using DecodeAttention = StandInTest;

TEST_F(DecodeAttention, NeedsLengthsOnTheHostAndTakesEqualOnesTogether) {
  Arena arena;
  const Mirrored lengths(arena, {2, 2, 5});
  const Tensor token = arena.Random(kF32, {3, 1, 8}),
               out = arena.EmptyLike(token);
  const Tensor keys = arena.Random(kF32, {3, 1, 6, 8});
  const Tensor values = arena.Random(kF32, {3, 1, 6, 8});
  DecodeAttentionArgs args{.query = &token,
                           .key = &token,
                           .value = &token,
                           .key_cache = &keys,
                           .value_cache = &values,
                           .lengths = &lengths.device,
                           .out = &out};
  ExpectRefusal(arena, args, "as host_lengths");
  args.host_lengths = &lengths.host;
  arena.Run(args);
  arena.Read(out);
  EXPECT_EQ(CountOfLaunches(StandInTakeLaunches(), "aclnnFlash"), 2);
}

}  // namespace
}  // namespace treadle::attention_tests
