// Breaks each limit of CANN's attention and paged cache on purpose, to show
// that the stand-in catches it.
#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ascend/arena.h"
#include "ascend/planning.h"
#include "backends/ascend/chip.h"

namespace treadle::attention_faults {
namespace {

using Integers = std::vector<int64_t>;
using selftest::kI32;
using stand_in::DenseOperand;
using stand_in::FaultOfRunning;
using stand_in::IntegersOperand;
using stand_in::ListOperand;

constexpr bool kIs950 = std::string_view(ascend::kTarget) == "Ascend950";
constexpr auto kNone = nullptr;
constexpr int64_t kZero = 0, kOne = 1, kAll = 1 << 30;
constexpr DataType kBools = DataType::kUint8;

struct Training {
  DataType dtype = kF16;
  int64_t heads = 2, width = 16, value_width = 16;
  Integers query_ends = {2, 3}, key_ends = {2, 5};
  int64_t mask_side = 2048;
  bool has_triangle = true;
  bool calls_the_other_chips = false;
};

struct Inference {
  DataType dtype = kF16;
  int64_t heads = 2, width = 32, page_size = 128, pages = 2;
  Integers query_ends = {2, 3}, key_lengths = {2, 5};
  double page = 0;
  bool has_band = false;
};

struct Scatter {
  DataType dtype = kF16;
  std::vector<double> slots = {1, -1};
};

DenseOperand Describe(const Tensor& dense) {
  const auto type = TypeOf(dense) == kF32   ? stand_in::kF32
                    : TypeOf(dense) == kF16 ? stand_in::kF16
                    : TypeOf(dense) == kI32 ? stand_in::kI32
                                            : stand_in::kBool;
  return {.type = type,
          .shape = {dense.shape, dense.shape + dense.rank},
          .data = dense.data};
}

DenseOperand Mask(Arena& arena, int64_t side, bool has_triangle) {
  std::string bytes;
  for (int64_t row = 0; row < side; ++row) {
    bytes.append(row + 1, 0).append(side - row - 1, has_triangle ? 1 : 0);
  }
  const Tensor mask = arena.Empty(kBools, {side, side});
  treadle_device_upload(TREADLE_DEVICE_ASCEND, 0, mask.data, bytes.data(),
                        bytes.size());
  return Describe(mask);
}

// Each of these returns the faults of one call.
std::string FaultsOf(const Training& c) {
  Arena arena;
  const int64_t queries = c.query_ends.back(), keys = c.key_ends.back();
  const auto input = [&](Arena::Shape shape) {
    return Describe(arena.Random(c.dtype, shape));
  };
  const auto query = input({queries, c.heads, c.width});
  const auto key = input({keys, 1, c.width});
  const auto value = input({keys, 1, c.value_width});
  const auto out = input({queries, c.heads, c.value_width});
  const auto max = Describe(arena.Empty(kF32, {queries, c.heads, 8}));
  const auto sum = Describe(arena.Empty(kF32, {queries, c.heads, 8}));
  const auto mask = Mask(arena, c.mask_side, c.has_triangle);
  const auto query_ends = IntegersOperand{c.query_ends},
             key_ends = IntegersOperand{c.key_ends};
  const int64_t causal = 3;
  if (kIs950 == c.calls_the_other_chips) {
    return FaultOfRunning("FlashAttentionVarLenScore", query, key, value, kNone,
                          kNone, kNone, mask, kNone, query_ends, key_ends, 1.0,
                          1.0, kAll, kAll, c.heads, "TND", kZero, causal, max,
                          sum, kNone, out);
  }
  return FaultOfRunning("FlashAttentionScoreV4", query, key, value, kNone,
                        kNone, kNone, mask, kNone, kNone, kNone, kNone, kNone,
                        kNone, kNone, query_ends, key_ends, kNone, kNone, 1.0,
                        1.0, kAll, kAll, c.heads, "TND", kZero, causal, kZero,
                        kOne, "", kZero, kZero, max, sum, kNone, out);
}

std::string FaultsOf(const Inference& c) {
  Arena arena;
  const Tensor query =
      arena.Random(c.dtype, {c.query_ends.back(), c.heads, c.width});
  const Tensor cache = arena.Random(c.dtype, {c.pages, c.page_size, c.width});
  const auto table = Describe(arena.Filled(kI32, {2, 1}, {c.page}));
  const auto mask = Mask(arena, 2048, true);
  const auto out = Describe(arena.EmptyLike(query));
  const auto run = [&](const char* name, auto... rest) {
    return FaultOfRunning(name, Describe(query), ListOperand{Describe(cache)},
                          ListOperand{Describe(cache)}, kNone, mask,
                          IntegersOperand{c.query_ends},
                          IntegersOperand{c.key_lengths}, kNone, kNone, kNone,
                          kNone, kNone, kNone, kNone, table, kNone, kNone,
                          kNone, kNone, kNone, kNone, kNone, kNone, kNone,
                          kNone, kNone, kNone, rest..., out, kNone);
  };
  const int64_t mode = c.has_band ? 4 : 3;
  if (!kIs950) {
    return run("FusedInferAttentionScoreV3", c.heads, 1.0, kAll, kAll, "TND",
               kOne, mode, kZero, c.page_size, kZero, false, kZero, kZero);
  }
  return run("FusedInferAttentionScoreV5", kNone, kNone, kNone, kNone, c.heads,
             1.0, kAll, kAll, "TND", kOne, mode, kZero, c.page_size, kZero,
             false, kZero, kZero, kZero, kZero);
}

std::string FaultsOf(const Scatter& c) {
  Arena arena;
  const int64_t count = std::ssize(c.slots);
  const auto tokens = Describe(arena.Random(c.dtype, {count, 1, 16}));
  const auto cache = [&] {
    return Describe(arena.Empty(c.dtype, {1, 2, 1, 16}));
  };
  return FaultOfRunning("ScatterPaKvCache", tokens, cache(),
                        Describe(arena.Filled(kI32, {count}, c.slots)), tokens,
                        cache(), kNone, kNone, kNone, "Norm", "None",
                        IntegersOperand{{1, 1}}, IntegersOperand{{0, 0}});
}

template <typename Case>
void Expect(const Case& c, const char* fault) {
  const std::string faults = FaultsOf(c);
  EXPECT_NE(faults.find(fault), std::string::npos)
      << "the faults are: " << faults;
}

using AttentionFaults = StandInTest;

TEST_F(AttentionFaults, OfTraining) {
  EXPECT_EQ(FaultsOf(Training{}), "");
  EXPECT_EQ(FaultsOf(Training{.dtype = kF32, .value_width = 5}), "");
  Expect(Training{.calls_the_other_chips = true}, kIs950 ? "a 910" : "a 950");
  Expect(Training{.heads = 257}, "at most 256 heads");
  Expect(Training{.width = 769}, "a head size within its limit");
  Expect(Training{.value_width = 32}, "values that are no wider");
  Expect(Training{.query_ends = {3, 4}}, "a key for every query");
  Expect(Training{.query_ends = {3}}, "end at their last tokens");
  Expect(Training{.query_ends = Integers(20001, 1),
                  .key_ends = Integers(20001, 1)},
         "fewer sequences");
  Expect(Training{.mask_side = 64}, "2048 by 2048");
  Expect(Training{.has_triangle = false}, "above the diagonal");
}

TEST_F(AttentionFaults, OfInference) {
  EXPECT_EQ(FaultsOf(Inference{}), "");
  Expect(Inference{.dtype = kF32}, "one 16-bit dtype");
  Expect(Inference{.width = 528}, "head size up to 512");
  Expect(Inference{.page_size = 24}, "a multiple of 16 tokens");
  Expect(Inference{.page_size = 16}, "a multiple of 128 tokens");
  Expect(Inference{.pages = 1}, "as many pages");
  Expect(Inference{.pages = 3, .key_lengths = {2, 129}},
         "the pages of each sequence");
  Expect(Inference{.page = 2}, "a page outside the cache");
  for (const Inference& c :
       {Inference{.heads = 65}, Inference{.page_size = 256},
        Inference{.width = 64, .page_size = 16},
        Inference{.width = 256, .has_band = true}}) {
    EXPECT_EQ(FaultsOf(c).empty(), kIs950);
  }
}

TEST_F(AttentionFaults, OfTheScatter) {
  EXPECT_EQ(FaultsOf(Scatter{}), "");
  EXPECT_EQ(FaultsOf(Scatter{.dtype = kF32}).empty(), kIs950);
  Expect(Scatter{.slots = {2}}, "outside the cache");
  Expect(Scatter{.slots = {0, 1, -1}}, "no more tokens than slots");
}

}  // namespace
}  // namespace treadle::attention_faults
