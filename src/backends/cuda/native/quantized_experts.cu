// Quantised experts. For few tokens, a lane decodes the codes that it has
// loaded into a tensor core's operand. Other calls dequantise every expert
// first.
#include <cstdint>

#include "backends/common/composite/quantized_experts_steps.h"
#include "backends/cuda/native/divider.cuh"
#include "backends/cuda/native/experts_streamed.cuh"
#include "backends/cuda/native/loaded_float.cuh"
#include "backends/cuda/native/quantized_weight.cuh"

namespace treadle::cuda {
namespace {

constexpr int kLoads = 2;  // Of a row at a time.
// A block waits long for its tile, so more blocks gain more than more loads.
constexpr int kResidentBlocks = 8;

struct CodesParams : StepParams<GroupedProduct> {
  QuantizedMatrices codes;
  Divider group;
};

// Where one row of a weight has its codes, scales and zero points.
struct CodeRow {
  TREADLE_DEVICE CodeRow(const QuantizedWeight& w, int64_t row,
                         int element_bytes)
      : codes(static_cast<const char*>(w.codes.data) +
              row * w.codes.strides[0] * element_bytes),
        scales(GeneralAccess::At(w.scale, OffsetAt(w.scale, w.ScaleRowOf(row)))
                   .data),
        zero_points(static_cast<const int8_t*>(w.zero_point.data) +
                    OffsetAt(w.zero_point, w.ScaleRowOf(row))) {}

  const char* codes;
  const void* scales;
  const int8_t* zero_points;
};

// 16 bytes of a row, which lie in one group. With kInPairs the codes are
// integers and the scales have kDtype, so two weights are scaled at once.
template <WeightFormat kFormat, DataType kDtype, bool kInPairs>
struct LoadedCodes {
  using Pairs = Codes<kFormat, kDtype>;
  static constexpr int kCount = kFormat == kInt4 ? 32 : 16;
  static constexpr float kGain = kInPairs ? GainOf(kFormat, kDtype) : 1;

  // Nothing here waits for a load, so that they all overlap.
  TREADLE_DEVICE void Load(const QuantizedWeight& w, const CodeRow& row, int k,
                           int group) {
    codes = LoadOnce(reinterpret_cast<const uint16_t*>(
        row.codes + k / kCount * sizeof(uint4)));
    const int64_t at = group * w.scale.step;
    scale_bits = !kInPairs && w.scale.dtype == kF32
                     ? static_cast<const uint32_t*>(row.scales)[at]
                     : static_cast<const uint16_t*>(row.scales)[at];
    if (kFormat == kE4M3 || !w.zero_point) return;
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): it is a signed number.
    zero_point = row.zero_points[group * w.zero_point.step];
  }

  // Eight weights, with the bits that `dequantize` gives them, over kGain.
  TREADLE_DEVICE uint4 Pack(int index, DataType of_scale) const {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    if constexpr (kInPairs) {
      const uint4 pairs = Pairs::Widen(
          kFormat == kInt4 ? uint2{words[index], 0}
                           : uint2{words[2 * index], words[2 * index + 1]},
          Pairs::Low::OffsetOf(zero_point));
      const auto scaled = [&](uint32_t pair) {
        return MultiplyAddPairs<kDtype>(pair, Halves(scale_bits, scale_bits),
                                        0);
      };
      return {scaled(pairs.x), scaled(pairs.y), scaled(pairs.z),
              scaled(pairs.w)};
    } else {
      const float scale = LoadedFloat{scale_bits}.Of({nullptr, of_scale});
      const auto weight = [&](int j) {
        const uint32_t code = kFormat == kInt4
                                  ? words[index] >> 4 * j
                                  : words[2 * index + j / 4] >> j % 4 * 8;
        return Centered<kFormat>(code, static_cast<float>(zero_point)) * scale;
      };
      const auto pair = [&](int j) {
        if constexpr (kFormat == kE4M3) {
          const uint32_t halves =
              Float8PairToF16(words[2 * index + j / 2], j % 2 == 1);
          return NarrowPair(WidenHalf(halves, false, kF16) * scale,
                            WidenHalf(halves, true, kF16) * scale, kDtype);
        }
        return NarrowPair(weight(2 * j), weight(2 * j + 1), kDtype);
      };
      return {pair(0), pair(1), pair(2), pair(3)};
    }
  }

  // Puts eight inputs in the order of Pack's weights.
  static TREADLE_DEVICE uint4 Reorder(uint4 x) {
    return kInPairs ? Pairs::Reorder(x) : x;
  }

  uint4 codes = {};
  uint32_t scale_bits = 0;
  int zero_point = 0;
};

template <WeightFormat kFormat, DataType kDtype, bool kInPairs>
__global__ void __launch_bounds__(kStreamWarps* kWarp, kResidentBlocks)
    StreamCodesKernel(const __grid_constant__ CodesParams p, Overlap overlap) {
  using Loaded = LoadedCodes<kFormat, kDtype, kInPairs>;
  // The warps take turns with this many inputs.
  constexpr int kTurn = 4 * Loaded::kCount, kRound = kStreamWarps * kTurn;
  constexpr int kElementBytes = kFormat == kInt4 ? 4 : 1;
  const StreamedPair own(p);
  const int depth = static_cast<int>(p.weight.inputs);
  WaitAndLaunchNext(overlap);
  const SlotTile tile = p.sorted.tiles[own.number];
  if (own.number >= *p.sorted.tile_count) return;

  const QuantizedWeight w = p.codes.Of(tile.expert);
  const CodeRow rows[] = {{w, own.Output(p, 0), kElementBytes},
                          {w, own.Output(p, 1), kElementBytes}};
  const bool has_input = own.lane / 4 < tile.rows;
  const auto* const input = reinterpret_cast<const uint4*>(own.Input(p, tile));
  const int own_slot = p.sorted.slots[own.Place(tile)];
  float sums[4] = {};
#pragma unroll 1
  for (int first = own.warp * kTurn; first < depth; first += kLoads * kRound) {
    const int own_first = first + own.lane % 4 * Loaded::kCount;
    Loaded loaded[kLoads][2];
    TREADLE_UNROLLED (load, kLoads) {
      const int k = own_first + load * kRound;
      if (k >= depth) continue;
      TREADLE_UNROLLED (i, 2)
        loaded[load][i].Load(w, rows[i], k, p.group.Quotient(k));
    }
    TREADLE_UNROLLED (load, kLoads) {
      if (first + load * kRound >= depth) break;
      const int k = own_first + load * kRound;
      TREADLE_UNROLLED (pack, Loaded::kCount / kPack) {
        const uint4 x =
            has_input && k < depth ? input[k / kPack + pack] : uint4{};
        MultiplyAdd32<kDtype>(loaded[load][0].Pack(pack, w.scale.dtype),
                              loaded[load][1].Pack(pack, w.scale.dtype),
                              Loaded::Reorder(x), sums);
      }
    }
  }
  for (float& sum : sums) sum *= Loaded::kGain;
  own.Finish(p, tile, own_slot, sums);
}

class StreamedCodesSteps : public ExpertSteps {
 public:
  StreamedCodesSteps(const Context& context, const QuantizedExpertsProblem& p,
                     ExpertsMemory& memory)
      : ExpertSteps(context, p, memory, kStreamedSlots), p_(p) {}

  using ExpertSteps::Run;
  treadle_status Run(const GroupedProduct& step) const {
    const QuantizedMatrices& codes =
        step.is_gated ? p_.gate_up_codes : p_.down_codes;
    const auto kernel =
        ChooseFormat(codes.first.format, [&]<WeightFormat kFormat>() {
          constexpr bool kIsInteger = kFormat != kE4M3;
          if (codes.first.scale.dtype == dtype_) {
            return dtype_ == kBF16
                       ? StreamCodesKernel<kFormat, kBF16, kIsInteger>
                       : StreamCodesKernel<kFormat, kF16, kIsInteger>;
          }
          return dtype_ == kBF16 ? StreamCodesKernel<kFormat, kBF16, false>
                                 : StreamCodesKernel<kFormat, kF16, false>;
        });
    return Launch(
        kernel, StreamGrid(step, sorted_), context_, device_,
        CodesParams{{step, sorted_}, codes, Divider(codes.first.group)});
  }

 private:
  const QuantizedExpertsProblem& p_;
};

bool HasWholeLoads(const QuantizedMatrices& x) {
  const QuantizedWeight& w = x.first;
  const int64_t row_bytes = w.codes.strides[0] * SizeOf(w.codes.dtype);
  return w.k > 0 && w.k % kSliceDepth == 0 && w.group % kSliceDepth == 0 &&
         w.codes.step == 1 &&
         (reinterpret_cast<uintptr_t>(w.codes.data) | row_bytes |
          x.codes_bytes) %
                 16 ==
             0;
}

struct QuantizedExperts : NativeProvider {
  using Streaming = ExpertsProvider<StreamedCodesSteps, NativeProvider>;

  // Streaming reads an expert's codes once for each eight slots. Dequantising
  // moves about as many bytes as four such readings.
  static bool HasFewTokens(const Context& context, const ExpertsBlock& p) {
    return !IsBatchInvariant(context) &&
           p.choices.slots() <=
               4 * ExpertSteps::kStreamedSlots * p.choices.experts;
  }
  static bool CanStream(const QuantizedExpertsProblem& p) {
    return SizeOf(p.dtype) == 2 && HasAlignedRows(p.x, p.width) &&
           HasWholeLoads(p.gate_up_codes) && HasWholeLoads(p.down_codes);
  }

  static Answer Accepts(const Context& context, const ExpertsQuantizedArgs& a) {
    const QuantizedExpertsProblem p = Lower(a);
    if (!HasFewTokens(context, p))
      return QuantizedExpertsComposite::Accepts(context, a);
    if (CanStream(p)) return Streaming::Accepts(context, p);
    const Answer steps = QuantizedExpertsComposite::Accepts(context, a);
    if (steps.fit == TREADLE_FIT_NO) return steps;
    return Slow(
        "few tokens need 16 bits, aligned codes, and widths and groups that 32 "
        "divides",
        steps.workspace_size);
  }

  static treadle_status Run(const Context& context,
                            const ExpertsQuantizedArgs& a) {
    const QuantizedExpertsProblem p = Lower(a);
    return HasFewTokens(context, p) && CanStream(p)
               ? Streaming::Run(context, p)
               : QuantizedExpertsComposite::Run(context, a);
  }
};
const Registration<QuantizedExperts, QuantizedExpertsOps> kQuantizedExperts;

}  // namespace
}  // namespace treadle::cuda
