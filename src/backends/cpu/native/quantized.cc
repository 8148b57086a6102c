// The float8 operators. A row is formed in f32, measured, and then stored.
#include "ops/quantized.h"

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/float8.h"
#include "backends/cpu/native/norm.h"
#include "backends/cpu/native/transcendental.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// Evenly spaced runs of elements that have a scale each: rows, or the blocks of
// one row.
struct Segments {
  Segments(const QuantizedRows& p, const Block& block, int64_t row)
      : shape(p.rows),
        first(block.first + row),
        are_blocks(AreBlocks(p)),
        count(are_blocks ? p.width / p.scale_block : block.count),
        width(Width(p)) {}

  static bool AreBlocks(const QuantizedRows& p) {
    return p.scale_block > 0 && p.scale_block != p.width;
  }
  static int64_t Width(const QuantizedRows& p) {
    return p.scale_block > 0 ? p.scale_block : p.width;
  }

  // `each` is the operand's elements for a segment.
  int64_t StrideOf(const Operand& operand, int64_t each) const {
    return are_blocks ? each * operand.step : operand.strides[shape.rank - 1];
  }

  template <Format F>
  Rows<F> Of(const Operand& operand, int64_t column = 0,
             Access access = {}) const {
    return {From(shape.Row(operand, first), column), StrideOf(operand, width),
            width, access};
  }

  const RowShape& shape;
  int64_t first;
  bool are_blocks;
  int64_t count, width;
};

// Calls body(segments) for segments that cover some rows.
template <typename Body>
void ForSegments(const QuantizedRows& p, Range rows, const Body& body) {
  ForBlocks(p.rows, rows, p.width, [&](const Block& block) {
    const int64_t count = Segments::AreBlocks(p) ? block.count : 1;
    for (int64_t row = 0; row < count; ++row) body(Segments(p, block, row));
  });
}

// Quantises segments. former(segment)(at, &sum) gives a pack of values and may
// add to the segment's sum; factor_of(sums) then gives what multiplies them.
template <Format F, typename Former, typename FactorOf>
void Quantize(const QuantizedRows& p, const Segments& segments, float* scratch,
              const Former& former, const FactorOf& factor_of) {
  const int64_t width = segments.width;
  const Floats kept{scratch, RoundUp(width, kPack)};
  auto* const out = static_cast<char*>(p.rows.Row(p.out, segments.first).data);
  auto* const scales =
      static_cast<float*>(p.rows.Row(p.scale_out, segments.first).data);
  const int64_t step = p.out.step;
  const int64_t stride = segments.StrideOf(p.out, width);
  const int64_t scale_stride = segments.StrideOf(p.scale_out, 1);
  const float* const given = p.scale;
  const bool streams =
      BypassesCache(p.rows.count * p.width) &&
      (reinterpret_cast<intptr_t>(out) | stride) % kCacheLine == 0;
  Pipeline<true>(
      segments.count, width,
      [&](int64_t segment, int64_t lane) {
        return [form = former(segment), values = kept[lane]](auto at,
                                                             Tally* tally) {
          const Pack value = Padded<F>(at, form(at, &tally->sum), 0);
          WritePack(values + at.index, value);
          tally->top = MaxAbs(value, tally->top);
        };
      },
      [&](int64_t first, int64_t count, Vec sums, Vec tops) {
        const Vec factors = factor_of(sums);
        const Vec scale =
            given != nullptr
                ? Splat(*given)
                : Max(tops * factors, Splat(kSmallestAmax)) / kFloat8Max;
        StoreLanes(scale, count, scales, first, scale_stride);
        return factors / scale;
      },
      [&](int64_t segment, int64_t lane, float factor) {
        return [=, to = out + segment * stride, values = kept[lane]](auto at) {
          const Pack y = ReadPack(values + at.index) * factor;
          const Halves codes = ToFloat8(F == Format::kBFloat16 ? y : Unzip(y));
          if (at.count < kPack || step != 1) [[unlikely]] {
            return ScatterBytes(codes, at.count, to + at.index * step, step);
          }
          if (streams) return Stream(to + at.index, codes);
          PrefetchLine(to + at.index, PrefetchBytes(2));
          Write(to + at.index, codes);
        };
      });
}

template <Format F>
[[gnu::flatten, gnu::noinline]] void NormFp8Segments(const NormFp8Problem& p,
                                                     const Segments& segments,
                                                     const Gain<F>& shared_gain,
                                                     float* scratch) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-*): it stays in registers.
  const Gain<F> gain = shared_gain;
  const auto xs = segments.Of<F>(p.x, 0, {.runs = p.residual ? 2 : 1});
  const auto residuals = segments.Of<F>(p.residual);
  const bool are_blocks = segments.are_blocks;
  const bool adds = p.residual && !are_blocks;
  // A block's scale needs the whole row's norm first.
  Pack row_squares = 0.0F;
  ForPacks(are_blocks ? p.width : 0, [&](auto at) {
    const Pack value =
        residuals ? StoreSum(xs, residuals, residuals, at) : xs.Fetch(at);
    row_squares = Fma(value, value, row_squares);
  });
  const Vec row_sum = Splat(SumOf(row_squares));
  const auto inputs = residuals && are_blocks ? residuals : xs;
  const int64_t gain_stride = are_blocks ? segments.width : 0;
  Quantize<F>(
      p, segments, scratch,
      [&](int64_t i) {
        return [&, x = inputs[i], residual = residuals[i],
                column = i * gain_stride](auto at, Pack* squares) {
          const Pack value =
              adds ? StoreSum(x, residual, residual, at) : x.Fetch(at);
          *squares = Fma(value, value, *squares);
          return value * gain.Load(Shifted(at, column));
        };
      },
      [&](Vec squares) {
        return RstdOf(are_blocks ? row_sum : squares, p.width, p.eps);
      });
}

template <Format F>
void NormFp8Share(const NormFp8Problem& p, Range rows, float* scratch) {
  const Gain<F> gain(p.weight, p.weight_offset, p.width, rows.end - rows.begin,
                     scratch + GroupFloats(Segments::Width(p)));
  ForSegments(p, rows, [&](const Segments& segments) {
    NormFp8Segments<F>(p, segments, gain, scratch);
  });
}

template <Format F>
[[gnu::flatten]] void SiluAndMulFp8Share(const SiluAndMulFp8Problem& p,
                                         Range rows, float* scratch) {
  ForSegments(p, rows, [&](const Segments& segments) {
    const int64_t half = p.width * SizeOf(p.x.dtype);
    const auto gates = segments.Of<F>(p.x, 0, {.partner = half});
    const auto values = segments.Of<F>(p.x, p.width, {.partner = -half});
    Quantize<F>(
        p, segments, scratch,
        [&](int64_t i) {
          return [gate = gates[i], value = values[i]](auto at, Pack* /*sum*/) {
            const Pack x = gate.Fetch(at);
            return x / InverseSigmoid(x) * value.Fetch(at);
          };
        },
        [&](Vec /*sums*/) { return Splat(1); });
  });
}

struct Fp8Provider : Provider {
  static int64_t Tasks(const Context& context, const QuantizedRows& p) {
    return TaskCount(context, p.rows.count, 3 * p.rows.count * p.width);
  }

  static int64_t Floats(const QuantizedRows& p) {
    return GroupFloats(Segments::Width(p));
  }

  // A task's scratch holds the values, and then the gain.
  static int64_t Floats(const NormFp8Problem& p) {
    return GroupFloats(Segments::Width(p)) + RoundUp(p.width, kPack);
  }

  template <typename Problem>
  static Answer AcceptsRows(const Context& context, const Problem& p) {
    return Tuned(Scratch::WorkspaceSize(Tasks(context, p), Floats(p)));
  }

  template <typename Problem>
  static treadle_status RunRows(const Context& context, const Problem& p,
                                void (*kernel)(const Problem&, Range, float*)) {
    ParallelFor(context, p.rows.count, Tasks(context, p),
                [&](int64_t task, Range rows) {
                  const Scratch scratch(context, task, Floats(p));
                  kernel(p, rows, scratch.data());
                });
    return TREADLE_OK;
  }
};

struct NormFp8 : Fp8Provider {
  static Answer Accepts(const Context& context, const NormFp8Problem& p) {
    return AcceptsRows(context, p);
  }

  static treadle_status Run(const Context& context, const NormFp8Problem& p) {
    const Format format = FormatOf(p.x, p.residual);
    return RunRows(context, p, TREADLE_INSTANCE(NormFp8Share, format));
  }
};

struct SiluAndMulFp8 : Fp8Provider {
  static Answer Accepts(const Context& context, const SiluAndMulFp8Problem& p) {
    return AcceptsRows(context, p);
  }

  static treadle_status Run(const Context& context,
                            const SiluAndMulFp8Problem& p) {
    const Format format = FormatOf(p.x);
    return RunRows(context, p, TREADLE_INSTANCE(SiluAndMulFp8Share, format));
  }
};

TREADLE_END_KERNELS

const IsaRegistration<NormFp8, NormFp8Ops> kNormFp8;
const IsaRegistration<SiluAndMulFp8, SiluAndMulFp8Ops> kSiluAndMulFp8;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
