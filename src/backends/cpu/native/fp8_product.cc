// linear_fp8. The stored values, which bf16 holds exactly, are multiplied as
// they are, and each block's sum is then scaled.
#include "ops/fp8_product.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "backends/cpu/native/quantized_weight_plan.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

QuantizedWeight WithoutScales(const ScaledMatrix& x, int64_t rows, int64_t k) {
  static constexpr float kOne = 1;
  return {.n = rows,
          .k = k,
          .group = std::max<int64_t>(k, 1),
          .codes = x.values,
          .scale = {{const_cast<float*>(&kOne), DataType::kFloat32}},
          .zero_point = {}};
}

const float* ScaleAt(const ScaledMatrix& x, int64_t row, int64_t block) {
  return static_cast<const float*>(x.scales.data) +
         OffsetAt(x.scales, x.ScaleRowOf(row), block);
}

// Of a pack of the result's columns, which lies within one square.
Pack ColumnScales(const Fp8ProductProblem& p, int64_t first, int64_t block) {
  const float* const scale = ScaleAt(p.weight, first, block);
  if (p.weight.has_square_blocks) return *scale;
  const int64_t stride = p.weight.scales.strides[0];
  const int64_t count = std::min<int64_t>(kPack, p.n - first);
  if (stride == 1 && count == kPack) return ReadPack(scale);
  alignas(64) float scales[kPack] = {};
  for (int64_t j = 0; j < count; ++j) scales[j] = scale[j * stride];
  return ReadPack(scales);
}

// Lane l has the scale of row_of(l / kRun % kCount).
template <int kCount, int kRun, typename RowOf>
Vec ScalesInLanes(const ScaledMatrix& x, int64_t block, const RowOf& row_of) {
  const Ints owners =
      __builtin_convertvector(Columns<Format::kFloat32>().a, Ints) / kRun %
      kCount;
  Vec scales = Broadcast(ScaleAt(x, row_of(0), block));
#pragma GCC unroll 4
  for (int i = 1; i < kCount; ++i)
    scales = owners == i ? Broadcast(ScaleAt(x, row_of(i), block)) : scales;
  return scales;
}

// A few rows times some rows of the weight, which is read once from memory.
template <int kRows, bool kPairs>
[[gnu::flatten, gnu::noinline]] void DotBlocks(const Fp8ProductProblem& problem,
                                               const FewRows& x, Range columns,
                                               Floats out) {
  constexpr int kColumns = kDotColumns<kRows>;
  constexpr int kRowsInVec = kLanes / 4;
  constexpr int kVectors = (kRows + kRowsInVec - 1) / kRowsInVec;
  const Fp8ProductProblem p = problem;  // No store can change a copy.
  const GroupDecoder<Codes::kFloat8, kPairs> decode(Splat(1), 0);
  const int64_t ahead = std::max(kCodesAhead, kColumns * p.k);
  for (int64_t first = columns.begin; first < columns.end; first += kColumns) {
    const auto column = [&](int j) { return std::min(first + j, p.n - 1); };
    const char* codes[kColumns];
    for (int j = 0; j < kColumns; ++j) {
      codes[j] = static_cast<const char*>(p.weight.values.data) +
                 OffsetAt(p.weight.values, column(j));
    }
    for (int64_t pass = 0; pass < x.passes; ++pass) {
      const float* values = x.At(pass, 0);
      Vec totals[kVectors] = {};
      for (int64_t at = 0, block = 0; at < p.k; ++block) {
        DotTile<kRows, kColumns, kPairs> tile;
        const int64_t end = std::min(at + kScaleBlock, p.k);
        do {
          PrefetchRun(codes[0] + kColumns * at, ahead,
                      ahead + kColumns * kPack);
          tile.AddPack(values, [&](int j) { return decode(codes[j] + at); });
          values += kRows * FewRows::Size(kPairs);
          at += kPack;
        } while (at < end);
        const Vec of_weight = ScalesInLanes<4, 1>(p.weight, block, column);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          const Vec of_x = ScalesInLanes<std::min(kRows, kRowsInVec), 4>(
              p.x, block, [&](int i) {
                return std::min(pass * kRows + v * kRowsInVec + i, p.m - 1);
              });
          totals[v] =
              Fma(tile.Totals(v * kRowsInVec) * of_x, of_weight, totals[v]);
        }
      }
      // Through DotTile::Store, GCC makes the loops above 2% slower.
      float quads[kVectors * kLanes];
      std::memcpy(quads, totals, sizeof(quads));
      for (int64_t i = 0; i < kRows; ++i) {
        std::memcpy(out[pass * kRows + i] + first - columns.begin,
                    quads + 4 * i, 4 * sizeof(float));
      }
    }
  }
}

template <bool kPairs>
auto DotBlocksOf(int64_t height) {
  return ChooseHeight(height,
                      []<int kRows>() { return &DotBlocks<kRows, kPairs>; });
}

// Both factors, without their scales.
struct Fp8Factors : QuantizedFactor {
  void PackLeft(const Product& /*product*/, Range rows, Range depth, bool pairs,
                float* to) const {
    const Matrix panel{{to, pairs ? DataType::kBFloat16 : DataType::kFloat32},
                       pairs ? 2 * kPackedStride : kPackedStride};
    DequantizeBlock(WithoutScales(p.x, p.m, p.k), rows, depth, panel, pairs);
    const int64_t width = depth.end - depth.begin;
    if (!pairs || width % 2 == 0) return;
    for (int64_t i = 0; i < rows.end - rows.begin; ++i)
      Set(panel.At(i, 0), width, 0.0F);
  }

  [[gnu::flatten]] void Multiply(const TileOperands& t, const float* from,
                                 Floats to, Lookahead* next) const {
    const int64_t height = t.rows.end - t.rows.begin;
    const int64_t step = t.pairs ? kScaleBlock / 2 : kScaleBlock;
    for (int64_t i = 0; i < height; ++i)
      WritePack(to[i], from != nullptr ? ReadPack(from + i * kPack) : 0.0F);
    for (int64_t word = 0; word < t.words; word += step) {
      TileOperands part = t;
      part.a += word;
      part.b += word * kPack;
      part.words = std::min(step, t.words - word);
      alignas(64) float sums[kTileRows * kPack];
      PlainLeftFactor::Multiply(part, nullptr, {sums, kPack}, next);
      const int64_t block = t.k / kScaleBlock + word / step;
      const auto scales = ColumnScales(p, t.column, block);
      for (int64_t i = 0; i < height; ++i) {
        const float scale = *ScaleAt(p.x, t.rows.begin + i, block);
        WritePack(to[i], Fma(ReadPack(sums + i * kPack) * scale, scales,
                             ReadPack(to[i])));
      }
    }
  }

  // The product's a has the values of x in bf16.
  void Stream(const Product& product, Range columns, float* scratch) const {
    constexpr int64_t kStep = 96;  // Both widths of a tile divide it.
    static_assert(kStep + 4 <= kCodeSums);
    const Floats sums{scratch, kCodeSums};
    const auto row_of = [&](int64_t i) { return product.a.At(i, 0); };
    const Vector& like = product.a.first;
    float* const memory = sums[2 * kMostDotRows];
    const FewRows x =
        MultipliesPairs(like, like)
            ? FewRows::Of<Format::kBFloat16>(p.m, p.k, row_of, like, memory)
            : FewRows::Of<Format::kFloat32>(p.m, p.k, row_of, like, memory);
    const auto dot = x.pairs ? DotBlocksOf<kHasPairs>(x.height)
                             : DotBlocksOf<false>(x.height);
    for (int64_t j = columns.begin; j < columns.end; j += kStep) {
      const Range part{j, std::min(j + kStep, columns.end)};
      dot(p, x, part, sums);
      Finish(product, {0, p.m}, part, sums);
    }
  }

  const Fp8ProductProblem& p;
};

// The workspace holds the tasks' scratch memory, and then a few rows in bf16.
class Fp8Plan {
 public:
  Fp8Plan(const Context& context, const Fp8ProductProblem& p)
      : p_(p),
        weight_(WithoutScales(p.weight, p.n, p.k)),
        streams_(!IsBatchInvariant(context) && p.k > 0 &&
                 QuantizedPlan::Streams(p.m, weight_)) {}

  size_t WorkspaceSize(const Context& context) const {
    return Products(context, nullptr).WorkspaceSize() +
           (streams_ ? p_.m * p_.k * sizeof(uint16_t) : 0);
  }

  void Run(const Context& context) const {
    void* rows = nullptr;
    if (streams_) {
      rows = static_cast<char*>(context.workspace) +
             Products(context, nullptr).WorkspaceSize();
      DequantizeBlock(WithoutScales(p_.x, p_.m, p_.k), {0, p_.m}, {0, p_.k},
                      {{rows, DataType::kBFloat16}, p_.k});
    }
    Products(context, rows).Run(context, Fp8Factors{{{}, weight_}, p_});
  }

 private:
  QuantizedPlan Products(const Context& context, void* rows) const {
    return {context,
            {.m = p_.m,
             .n = p_.n,
             .k = p_.k,
             .a = {{rows, DataType::kBFloat16}, p_.k},
             .b = {{nullptr, DataType::kBFloat16}},
             .c = {p_.addend, p_.addend.strides[0]},
             .bias = {p_.bias},
             .out = {p_.out, p_.out.strides[0]},
             .alpha = 1,
             .beta = 1},
            weight_,
            streams_,
            kScaleBlock};
  }

  const Fp8ProductProblem& p_;
  QuantizedWeight weight_;
  bool streams_;
};

struct Fp8Products : Provider {
  static Answer Accepts(const Context& context, const Fp8ProductProblem& p) {
    if (p.m == 0 || p.n == 0) return Tuned();
    const size_t workspace = Fp8Plan(context, p).WorkspaceSize(context);
    return p.x.values.step == 1 && p.weight.values.step == 1
               ? Tuned(workspace)
               : Slow(kNoPacks, workspace);
  }

  static treadle_status Run(const Context& context,
                            const Fp8ProductProblem& p) {
    Fp8Plan(context, p).Run(context);
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Fp8Products, Fp8ProductOps> kFp8Products;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
