// The native provider of linear_quantized. Its limits are fitted to an H200's
// times.
#include "backends/cuda/native/quantized_product.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>

#include "backends/common/composite/quantized_weight_steps.h"

namespace treadle::cuda {
namespace {

// The kernels count rows, columns and inputs in 32 bits.
constexpr int kExtentBits = 24;

int64_t RowBytes(const QuantizedWeight& w) {
  return w.format == WeightFormat::kInt4 ? w.k / 2 : w.k;
}

// A lone row has no stride of its own.
int64_t StrideBytes(const Operand& x, int64_t rows, int64_t row_bytes) {
  return rows > 1 ? x.strides[0] * SizeOf(x.dtype) : row_bytes;
}

bool HasDenseRows(const Operand& x, int64_t rows, int64_t row_bytes) {
  const int64_t stride = StrideBytes(x, rows, row_bytes);
  return x.step == 1 && stride >= row_bytes && stride <= INT32_MAX &&
         (reinterpret_cast<uintptr_t>(x.data) | stride) % 16 == 0;
}

bool HasShortStrides(const Operand& x) {
  return std::max(std::abs(x.strides[0]), std::abs(x.step)) <= INT32_MAX / 4;
}

int Log2(int64_t power) {
  return std::countr_zero(static_cast<uint64_t>(power));
}

GroupScales ScalesOf(const QuantizedWeight& w) {
  const auto in_bytes = [](const Operand& x) {
    return GroupScales::Matrix{static_cast<const int8_t*>(x.data),
                               static_cast<int>(x.strides[0] * SizeOf(x.dtype)),
                               static_cast<int>(x.step * SizeOf(x.dtype))};
  };
  return {w.scale.dtype,
          in_bytes(w.scale),
          in_bytes(w.zero_point),
          w.has_block_scales ? Log2(kScaledRows) : 0,
          w.groups == 1 ? kExtentBits : Log2(w.group / kSliceDepth),
          static_cast<int>(w.groups)};
}

struct LinearQuantized : NativeProvider {
  static bool PrefersSteps(const Context& context,
                           const LinearQuantizedProblem& p) {
    return p.rows.count > kMostFewRows || IsBatchInvariant(context);
  }

  static Answer Accepts(const Context& context, const LinearQuantizedArgs& a) {
    const LinearQuantizedProblem p = Lower(a);
    if (PrefersSteps(context, p))
      return QuantizedLinearComposite::Accepts(context, a);
    const char* reason = WhyNoQuantizedKernel(p);
    if (reason == nullptr) return Tuned();
    const Answer steps = QuantizedLinearComposite::Accepts(context, a);
    return steps.fit == TREADLE_FIT_NO ? steps
                                       : Slow(reason, steps.workspace_size);
  }

  static treadle_status Run(const Context& context,
                            const LinearQuantizedArgs& a) {
    const LinearQuantizedProblem p = Lower(a);
    if (PrefersSteps(context, p) || WhyNoQuantizedKernel(p) != nullptr)
      return QuantizedLinearComposite::Run(context, a);
    const QuantizedProduct product(p);
    return LaunchFewRows(context, product, FewRowsPlan(product));
  }
};
const Registration<LinearQuantized, LinearQuantizedOps> kLinearQuantized;

}  // namespace

const char* WhyNoQuantizedKernel(const LinearQuantizedProblem& p) {
  const QuantizedWeight& w = p.weight;
  const auto [least, most] = std::minmax({p.rows.count, w.n, w.k});
  if (least == 0 || most > 1 << kExtentBits)
    return "it is tuned for extents from 1 to 2^24";
  if (p.x.dtype == DataType::kFloat32) return "it is tuned for bf16 and f16";
  if (w.k % kSliceDepth != 0 ||
      (w.groups > 1 &&
       (w.group < kSliceDepth ||
        !std::has_single_bit(static_cast<uint64_t>(w.group))))) {
    return "it is tuned for a number of inputs that 32 divides, in one group "
           "or in groups of 32, 64, 128...";
  }
  if (p.rows.rank != 1 || !HasDenseRows(p.x, p.rows.count, 2 * w.k) ||
      !HasDenseRows(w.codes, w.n, RowBytes(w))) {
    return "it is tuned for rows of x and of the weight that are dense, evenly "
           "spaced and aligned to 16 bytes";
  }
  return HasShortStrides(w.scale) && HasShortStrides(w.zero_point)
             ? nullptr
             : "it is tuned for scales whose strides are below 2^29";
}

QuantizedProduct::QuantizedProduct(const LinearQuantizedProblem& p)
    : device(p.device),
      format(p.weight.format),
      dtype(p.x.dtype),
      rows(static_cast<int>(p.rows.count)),
      columns(static_cast<int>(p.weight.n)),
      depth(static_cast<int>(p.weight.k)),
      row_bytes(static_cast<int>(RowBytes(p.weight))),
      lines(static_cast<int>(CeilDiv(row_bytes, kLineBytes))),
      x(static_cast<uint16_t*>(p.x.data)),
      codes(static_cast<uint8_t*>(p.weight.codes.data)),
      x_stride(static_cast<int>(StrideBytes(p.x, rows, 2 * p.weight.k) / 2)),
      codes_stride(
          static_cast<int>(StrideBytes(p.weight.codes, columns, row_bytes))),
      scales(ScalesOf(p.weight)),
      bias(p.bias),
      out(p.out),
      out_stride(p.out.strides[0]) {}

// The warps fix the order of the sums, and depend on the depth alone. So a row
// has the same bits however many there are.
FewRowsPlan::FewRowsPlan(const QuantizedProduct& p)
    : warps(static_cast<int>(CeilDiv(p.lines, CeilDiv(p.lines, kMostWarps)))),
      spans(SlicesInLine(p.format) / (p.scales.slice_shift >= 2 ? 4 : 1)) {
  // Tiles of 8 rows spread a small product over more multiprocessors.
  const bool is_small = CeilDiv(p.rows, 8) * p.columns <= (6 << 20) / p.depth;
  tile_rows = p.rows <= 8 || is_small ? 8 : kTileSide;
  row_tiles = static_cast<int>(CeilDiv(p.rows, tile_rows));
  const int sum_bytes = kTileSide * tile_rows * 4;
  groups_offset = p.lines > warps ? sum_bytes : 0;
  kept_bytes = std::max(sum_bytes, groups_offset + kTileSide * spans * 8);

  // A short kernel takes half of a multiprocessor, so that the next can start.
  const DeviceInfo& info = InfoOf(p.device.index);
  const int64_t across = CeilDiv(p.columns, kTileSide);
  const bool is_short = across * row_tiles < int64_t{8} * info.sm_count;
  const int resident = std::max(kMostWarps / (is_short ? 2 : 1) / warps, 1);
  const int64_t each =
      CeilDiv(across, std::max(info.sm_count * resident / row_tiles, 1));
  constexpr int kMostTiles = 64;
  for (int64_t waves = CeilDiv(each, kMostTiles);; ++waves) {
    tiles = static_cast<int>(CeilDiv(each, waves));
    if (tiles == 1 || info.BlocksThatFit(SharedBytes()) >= resident) break;
  }
  // More would only delay the first loads.
  constexpr int kPrefetchedBytes = 48 << 10;
  prefetched_columns =
      static_cast<int>(CeilDiv(kPrefetchedBytes / resident, p.row_bytes));
}

}  // namespace treadle::cuda
