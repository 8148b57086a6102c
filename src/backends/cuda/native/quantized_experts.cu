// Quantised experts. For few tokens, a lane decodes the codes that it has
// loaded into a tensor core's operand. Other calls dequantise every expert
// first.
#include <cstdint>

#include "backends/common/composite/quantized_experts_steps.h"
#include "backends/cuda/native/divider.cuh"
#include "backends/cuda/native/experts_streamed.cuh"
#include "backends/cuda/native/quantized_weight.cuh"

namespace treadle::cuda {
namespace {

constexpr int kLoads = 4;  // Of a row at a time.

struct CodesParams : StepParams<GroupedProduct> {
  QuantizedMatrices codes;
  Divider group;
};

// 16 bytes of a row, which lie in one group.
template <WeightFormat kFormat>
struct LoadedCodes {
  static constexpr int kCount = kFormat == kInt4 ? 32 : 16;

  // Nothing here waits for a load, so that they all overlap.
  TREADLE_DEVICE void Load(const QuantizedWeight& w, int64_t row, int k,
                           int group) {
    constexpr int kElementBytes = kFormat == kInt4 ? 4 : 1;
    codes = LoadOnce(reinterpret_cast<const uint16_t*>(
        static_cast<const char*>(w.codes.data) +
        row * w.codes.strides[0] * kElementBytes + k / kCount * sizeof(uint4)));
    const int64_t at = OffsetAt(w.scale, w.ScaleRowOf(row), group);
    scale_bits = w.scale.dtype == kF32
                     ? static_cast<const uint32_t*>(w.scale.data)[at]
                     : static_cast<const uint16_t*>(w.scale.data)[at];
    if (kFormat == kE4M3 || !w.zero_point) return;
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): it is a signed number.
    zero_point = static_cast<const int8_t*>(
        w.zero_point.data)[OffsetAt(w.zero_point, w.ScaleRowOf(row), group)];
  }

  // Eight weights, with the bits that `dequantize` gives them.
  template <DataType kDtype>
  TREADLE_DEVICE uint4 Pack(int index, DataType of_scale) const {
    const float scale = of_scale == kF32
                            ? __uint_as_float(scale_bits)
                            : WidenHalf(scale_bits, false, of_scale);
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    const auto weight = [&](int j) {
      const uint32_t code = kFormat == kInt4
                                ? words[index] >> 4 * j
                                : words[2 * index + j / 4] >> j % 4 * 8;
      return Centered<kFormat>(code, static_cast<float>(zero_point)) * scale;
    };
    const auto pair = [&](int j) {
      return NarrowPair(weight(2 * j), weight(2 * j + 1), kDtype);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  uint4 codes = {};
  uint32_t scale_bits = 0;
  int zero_point = 0;
};

template <WeightFormat kFormat, DataType kDtype>
__global__ void __launch_bounds__(kStreamWarps* kWarp, 4)
    StreamCodesKernel(const __grid_constant__ CodesParams p, Overlap overlap) {
  using Codes = LoadedCodes<kFormat>;
  // The warps take turns with this many inputs.
  constexpr int kTurn = 4 * Codes::kCount, kRound = kStreamWarps * kTurn;
  const StreamedPair own(p);
  const int depth = static_cast<int>(p.weight.inputs);
  WaitAndLaunchNext(overlap);
  const SlotTile tile = p.sorted.tiles[own.number];
  if (own.number >= *p.sorted.tile_count) return;

  const QuantizedWeight w = p.codes.Of(tile.expert);
  const int64_t rows[] = {own.Output(p, 0), own.Output(p, 1)};
  const bool has_input = own.lane / 4 < tile.rows;
  const auto* const input = reinterpret_cast<const uint4*>(own.Input(p, tile));
  const int own_slot = p.sorted.slots[own.Place(tile)];
  float sums[4] = {};
#pragma unroll 1
  for (int first = own.warp * kTurn; first < depth; first += kLoads * kRound) {
    const int own_first = first + own.lane % 4 * Codes::kCount;
    Codes loaded[kLoads][2];
    TREADLE_UNROLLED (load, kLoads) {
      const int k = own_first + load * kRound;
      if (k >= depth) continue;
      TREADLE_UNROLLED (i, 2)
        loaded[load][i].Load(w, rows[i], k, p.group.Quotient(k));
    }
    TREADLE_UNROLLED (load, kLoads) {
      if (first + load * kRound >= depth) break;
      const int k = own_first + load * kRound;
      TREADLE_UNROLLED (pack, Codes::kCount / kPack) {
        const uint4 x =
            has_input && k < depth ? input[k / kPack + pack] : uint4{};
        MultiplyAdd32<kDtype>(
            loaded[load][0].template Pack<kDtype>(pack, w.scale.dtype),
            loaded[load][1].template Pack<kDtype>(pack, w.scale.dtype), x,
            sums);
      }
    }
  }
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
          return dtype_ == kBF16 ? StreamCodesKernel<kFormat, kBF16>
                                 : StreamCodesKernel<kFormat, kF16>;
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
