// Breaks each limit of CANN's operators for experts and quantised weights, to
// show that the stand-in enforces it.
#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <limits>
#include <string>
#include <string_view>

#include "ascend/planning.h"
#include "backends/ascend/chip.h"

namespace treadle::stand_in {
namespace {

constexpr bool kTargetIs950 = std::string_view(ascend::kTarget) == "Ascend950";

// A valid call must give no fault, and with `change` the one that is named, or
// none for "".
template <typename Call>
void ExpectLimit(const std::function<void(Call&)>& change,
                 const std::string& named) {
  Call call;
  EXPECT_EQ(call.Fault(), "");
  change(call);
  const std::string fault = call.Fault();
  EXPECT_EQ(fault.empty(), named.empty()) << fault << named;
  EXPECT_NE(fault.find(named), std::string::npos) << fault;
}

struct GroupedProductCall {
  void Resize(int64_t groups, int64_t k) {
    x.shape = {5, k};
    weight.shape = {groups, k, 4};
    bias.shape = {groups, 4};
    counts.shape = {groups};
  }
  std::string Fault() const {
    return FaultOfPlanning("GroupedMatmulV4", ListOperand{x},
                           ListOperand{weight}, ListOperand{bias}, nullptr,
                           nullptr, nullptr, nullptr, nullptr, counts, nullptr,
                           nullptr, nullptr, int64_t{2}, group_type, int64_t{1},
                           int64_t{0}, ListOperand{y}, nullptr, nullptr);
  }

  DenseOperand x{kBF16, {5, 8}}, weight{kBF16, {3, 8, 4}, true};
  DenseOperand bias{kF32, {3, 4}}, counts{kI64, {3}}, y{kBF16, {5, 4}};
  int64_t group_type = 0;
};

struct UnpermuteCall {
  std::string Fault() const {
    return FaultOfPlanning(
        "MoeTokenUnpermute", DenseOperand{kF16, {2 * top_k, 8}},
        DenseOperand{place_type, {2 * top_k}}, DenseOperand{kF32, {2, top_k}},
        padded, nullptr, DenseOperand{kF16, {2, 8}});
  }

  int64_t top_k = 512;
  Type place_type = kI32;
  bool padded = false;
};

DenseOperand Allocated(Arena& arena, Type type, const Shape& shape) {
  return {type, shape, false, arena.Allocate(256)};
}

struct PermuteCall {
  std::string Fault() const {
    Arena arena;
    const Tensor ids = arena.Filled(
        id_type == kI32 ? DataType::kInt32 : DataType::kInt64, {4}, {0, id});
    return FaultOfRunning("MoeInitRoutingV2", Allocated(arena, kF16, {2, 8}),
                          DenseOperand{id_type, {2, 2}, false, ids.data},
                          int64_t{0}, int64_t{0}, int64_t{3}, int64_t{0},
                          int64_t{2}, false, Allocated(arena, kF16, {4, 8}),
                          Allocated(arena, kI32, {4}),
                          Allocated(arena, kI32, {counts}), nullptr);
  }

  Type id_type = kI32;
  double id = 2;
  int64_t counts = 3;
};

struct SortCall {
  std::string Fault() const {
    Arena arena;
    const Tensor keys = arena.Filled(DataType::kFloat32, {2}, {1, key});
    return FaultOfRunning("Sort", DenseOperand{kF32, {2}, false, keys.data},
                          true, int64_t{-1}, true, Allocated(arena, kF32, {2}),
                          Allocated(arena, index_type, {2}));
  }

  double key = 0;
  Type index_type = kI64;
};

struct CodesProductCall {
  std::string Fault() const {
    const int64_t groups = (k + group - 1) / group;
    return FaultOfPlanning(
        "WeightQuantBatchMatmulV2", DenseOperand{type, {2, k}},
        DenseOperand{kI32, {k / 8, n}, true},
        DenseOperand{scale_type, {groups, n}, are_scales_transposed}, nullptr,
        nullptr, nullptr, DenseOperand{bias_type, {n}}, group,
        DenseOperand{type, {2, n}});
  }

  int64_t k = 128, n = 64;
  int group = 32;
  Type type = kBF16, scale_type = kBF16, bias_type = kF32;
  bool are_scales_transposed = true;
};

using ExpertLimits = StandInTest;

TEST_F(ExpertLimits, GroupedMatmul) {
  const auto expect = ExpectLimit<GroupedProductCall>;
  expect([](auto& c) { c.Resize(1024, 65535); }, "");
  expect([](auto& c) { c.Resize(1025, 8); }, "at most 1024 groups");
  expect([](auto& c) { c.Resize(3, 65536); }, kTargetIs950 ? "" : "65535");
  expect([](auto& c) { c.counts.type = kI32; }, "an int64 vector");
  expect([](auto& c) { c.y.type = kF32; }, "one float dtype");
  expect([](auto& c) { c.bias.type = kBF16; }, kTargetIs950 ? "" : "f32 for");
  expect([](auto& c) { c.x.is_transposed = true; }, "dense rows");
  expect([](auto& c) { c.group_type = 2; }, "a transposed input");
}

TEST_F(ExpertLimits, MoeInitRouting) {
  const auto expect = ExpectLimit<PermuteCall>;
  expect([](auto& c) { c.id = 3; }, "no expert's");
  expect([](auto& c) { c.id = -1; }, "no expert's");
  expect([](auto& c) { c.counts = 2; }, "count for each expert");
  expect([](auto& c) { c.id_type = kI64; }, kTargetIs950 ? "" : "int32 ids");
}

TEST_F(ExpertLimits, MoeTokenUnpermute) {
  const auto expect = ExpectLimit<UnpermuteCall>;
  expect([](auto& c) { c.top_k = 513; }, kTargetIs950 ? "" : "at most 512");
  expect([](auto& c) { c.place_type = kI64; }, "int32 places");
  expect([](auto& c) { c.padded = true; }, "no padding");
}

TEST_F(ExpertLimits, Sort) {
  const auto expect = ExpectLimit<SortCall>;
  expect([](auto& c) { c.key = std::numeric_limits<double>::quiet_NaN(); },
         "meets a NaN");
  expect([](auto& c) { c.index_type = kI32; }, "int64 indices");
}

TEST_F(ExpertLimits, WeightQuantBatchMatmul) {
  const auto expect = ExpectLimit<CodesProductCall>;
  expect([](auto& c) { c.group = 48; }, "a group that 32 divides");
  expect([](auto& c) { c.group = 128; }, "less than a row");
  expect([](auto& c) { c.n = 65536; }, "at most 65535");
  expect([](auto& c) { c.n = 32; }, kTargetIs950 ? "whole blocks" : "");
  expect([](auto& c) { c.type = c.scale_type = kF32; }, "one 16-bit dtype");
  expect([](auto& c) { c.scale_type = kF32; }, "one 16-bit dtype");
  expect([](auto& c) { c.bias_type = kBF16; }, kTargetIs950 ? "" : "f32 for");
  expect([](auto& c) { c.are_scales_transposed = false; }, "as the weight is");
}

}  // namespace
}  // namespace treadle::stand_in
