// Writes a quantised weight out as floats.
#include <cstdint>

#include "backends/cuda/native/quantized_weight.cuh"
#include "backends/cuda/native/rows.cuh"

namespace treadle::cuda {
namespace {

constexpr int kPacksAtOnce = 4;  // Of a thread.
constexpr int kWarpPacks = kPacksAtOnce * kWarp;

struct Params : DequantizeProblem {
  PackGrid grid;
  Divider group;  // In packs, or in ElementKernel in elements.
};

// The scale and the zero point of one group.
TREADLE_DEVICE float2 GroupOf(const QuantizedWeight& w, int64_t row,
                              int64_t group) {
  const auto at = [&](const Operand& x) {
    return w.ScaleRowOf(row) * x.strides[0] + group * x.step;
  };
  const auto* zero_points = static_cast<const int8_t*>(w.zero_point.data);
  return {LoadFloat(w.scale, at(w.scale)),
          w.zero_point ? zero_points[at(w.zero_point)] : 0.0F};
}

// For aligned 16-bit results, whose packs each lie within a group.
template <WeightFormat kFormat, DataType kDtype>
__global__ void PackKernel(const __grid_constant__ Params p, Overlap overlap) {
  const QuantizedWeight& w = p.weight;
  int64_t row, thread;
  if (!p.grid.Find(row, thread)) return;
  const int lane = threadIdx.x % kWarp;
  const int first = (static_cast<int>(thread) - lane) * kPacksAtOnce + lane;
  const int packs = static_cast<int>(w.k / kPack);
  const auto* const words =
      static_cast<const uint32_t*>(w.codes.data) +
      row * w.codes.strides[0] / (kFormat == kInt4 ? 1 : 4);
  WaitAndLaunchNext(overlap, words);

  uint2 codes[kPacksAtOnce];
  float2 groups[kPacksAtOnce];
  TREADLE_UNROLLED (i, kPacksAtOnce) {
    const int pack = min(first + i * kWarp, packs - 1);
    codes[i] = kFormat == kInt4
                   ? uint2{__ldcs(words + pack)}
                   : __ldcs(reinterpret_cast<const uint2*>(words) + pack);
  }
  TREADLE_UNROLLED (i, kPacksAtOnce) {
    groups[i] =
        GroupOf(w, row, p.group.Quotient(min(first + i * kWarp, packs - 1)));
  }
  auto* const out = reinterpret_cast<uint4*>(
      static_cast<uint16_t*>(p.out.data) + row * p.out.strides[0]);
  TREADLE_UNROLLED (i, kPacksAtOnce) {
    const auto weight = [&](int j) {
      const uint32_t code =
          kFormat == kInt4 ? codes[i].x >> 4 * j
                           : (j < 4 ? codes[i].x : codes[i].y) >> j % 4 * 8;
      return Centered<kFormat>(code, groups[i].y) * groups[i].x;
    };
    const auto pair = [&](int j) {
      return NarrowPair(weight(2 * j), weight(2 * j + 1), kDtype);
    };
    if (first + i * kWarp < packs)
      out[first + i * kWarp] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

template <WeightFormat kFormat>
__global__ void ElementKernel(const __grid_constant__ Params p,
                              Overlap overlap) {
  const QuantizedWeight& w = p.weight;
  int64_t row, column;
  if (!p.grid.Find(row, column)) return;
  int64_t group = column;
  p.group.Split(group);
  const int64_t at = row * w.codes.strides[0] +
                     (kFormat == kInt4 ? column / 8 : column) * w.codes.step;
  WaitAndLaunchNext(overlap);
  const uint32_t code =
      kFormat == kInt4
          ? static_cast<const uint32_t*>(w.codes.data)[at] >> column % 8 * 4
          : static_cast<const uint8_t*>(w.codes.data)[at];
  const auto [scale, zero_point] = GroupOf(w, row, group);
  StoreFloat(p.out, row * p.out.strides[0] + column * p.out.step,
             Centered<kFormat>(code, zero_point) * scale);
}

bool HasPacks(const DequantizeProblem& p) {
  const QuantizedWeight& w = p.weight;
  const bool are_codes_aligned =
      w.format == kInt4 ||
      (reinterpret_cast<uintptr_t>(w.codes.data) | w.codes.strides[0]) % 8 == 0;
  return p.out.dtype != kF32 && w.group % kPack == 0 && w.codes.step == 1 &&
         are_codes_aligned &&
         Profile(w.k).Add(p.out, {p.out.strides[0]}).packed();
}

struct Dequantize : AlwaysTuned {
  static treadle_status Run(const Context& context,
                            const DequantizeProblem& p) {
    const QuantizedWeight& w = p.weight;
    const bool has_packs = HasPacks(p);
    const auto kernel = ChooseFormat(w.format, [&]<WeightFormat kFormat>() {
      return !has_packs             ? ElementKernel<kFormat>
             : p.out.dtype == kBF16 ? PackKernel<kFormat, kBF16>
                                    : PackKernel<kFormat, kF16>;
    });
    const PackGrid grid(
        w.n, has_packs ? CeilDiv(w.k / kPack, kWarpPacks) * kWarp : w.k);
    return Launch(kernel, grid.ToLaunch(p.device), context, p.device,
                  Params{p, grid, Divider(w.group / (has_packs ? kPack : 1))});
  }
};
const Registration<Dequantize, DequantizeOps> kDequantize;

}  // namespace
}  // namespace treadle::cuda
