// The float8 operators. A row is formed in f32, measured, and then stored.
#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/functions.h"
#include "backends/cpu/native/norm.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// The float8_e4m3fn code of each lane, saturating.
Bits ToFloat8(Vec x) {
  constexpr uint32_t kSmallestNormal = (127 - 6) << 23;
  constexpr float kNanCode = 480;
  const Vec size = IfNan(x, Splat(kNanCode), Min(Abs(x), Splat(kFloat8Max)));
  const Bits binade =
      As<Bits>(Max(size, As<Vec>(kSmallestNormal + Bits{}))) & 0x7f800000;
  // Beside 2^20 times its binade, the addition rounds a value to three bits,
  // and leaves their count of eighths in the lowest.
  const Bits eighths = As<Bits>(size + As<Vec>(binade + (20 << 23)));
  return ((eighths + ((binade - kSmallestNormal) >> 20)) & 0x7f) |
         (As<Bits>(x) >> 24 & 0x80);
}

template <Format F>
void StoreFloat8(const float* values, float scale, const Vector& out,
                 int64_t width) {
  const float inverse = 1 / scale;
  auto* const data = static_cast<char*>(out.data);
  const int64_t step = out.step;
  ForPacks(width, [&](auto at) {
    Pack y = ReadPack(values + at.index) * inverse;
    if (F != Format::kBFloat16) y = Unzip(y);
    const auto codes =
        __builtin_convertvector(ToFloat8(y.a) | ToFloat8(y.b) << 8, Halves);
    if (at.count == kPack && step == 1) {
      PrefetchLine(data + at.index, kPrefetchBytes);
      return Write(data + at.index, codes);
    }
    char bytes[kPack];
    Write(bytes, codes);
    CopyElements<char>(data + at.index * step, step, bytes, 1, at.count);
  });
}

// Stores the row whose f32 values y(at) gives.
template <Format F, typename Values>
void Quantize(const QuantizedRows& p, int64_t row, float* scratch,
              const Values& y) {
  const Vector out = p.rows.Row(p.out, row);
  const Vector scales = p.rows.Row(p.scale_out, row);
  const int64_t size = p.scale_block > 0 ? p.scale_block : p.width;
  int64_t begin = 0;
  // An empty row still has a scale, unless it has one for each block.
  for (int64_t block = 0; begin < p.width || (block == 0 && p.scale_block == 0);
       ++block, begin += size) {
    Pack amax = kSmallestAmax;
    ForPacks(size, [&](auto at) {
      const Pack value = Padded<F>(at, y(Shifted(at, begin)), 0);
      WritePack(scratch + at.index, value);
      amax = Max(Abs(value), amax);
    });
    const float scale =
        p.scale != nullptr ? *p.scale : MaxOf(amax) / kFloat8Max;
    StoreFloat8<F>(scratch, scale, From(out, begin), size);
    if (scales) static_cast<float*>(scales.data)[block * scales.step] = scale;
  }
}

template <Format F>
[[gnu::flatten]] void NormFp8Block(const NormFp8Problem& p, const Block& block,
                                   float* scratch) {
  const Gain<F> gain(p.weight, p.weight_offset);
  const auto x = block.Of<F>(p.x);
  const auto residual = block.Of<F>(p.residual);
  InTwoPasses(
      block.count, p.width,
      [&](int64_t row) {
        return RstdOf(p.width, p.eps, [&](auto at) {
          return residual ? StoreSum(x[row], residual[row], residual[row], at)
                          : x[row].Fetch(at);
        });
      },
      [&](int64_t row, float r) {
        const auto from = residual ? residual[row] : x[row];
        const auto next =
            x[std::min(row + RowsAtOnce(p.width), block.count - 1)];
        Quantize<F>(p, block.first + row, scratch, [&](auto at) {
          next.Prefetch(at);
          return from.Load(at) * r * gain.Load(at);
        });
      });
}

template <Format F>
[[gnu::flatten]] void SiluAndMulFp8Block(const SiluAndMulFp8Problem& p,
                                         const Block& block, float* scratch) {
  const int64_t width = p.width;
  const auto x = block.Of<F>(p.x);
  for (int64_t row = 0; row < block.count; ++row) {
    Quantize<F>(p, block.first + row, scratch, [&](auto at) {
      const Pack gate = x[row].Fetch(at);
      return gate / InverseSigmoid(gate) * x[row].Fetch(Shifted(at, width));
    });
  }
}

struct Fp8Provider : Provider {
  static int64_t Tasks(const Context& context, const QuantizedRows& p) {
    return TaskCount(context, p.rows.count, 3 * p.rows.count * p.width);
  }

  static int64_t Floats(const QuantizedRows& p) {
    return p.scale_block > 0 ? p.scale_block : p.width;
  }

  static Answer Accepts(const Context& context, const QuantizedRows& p) {
    return Tuned(Scratch::WorkspaceSize(Tasks(context, p), Floats(p)));
  }

  template <typename Problem>
  static treadle_status RunRows(const Context& context, const Problem& p,
                                void (*kernel)(const Problem&, const Block&,
                                               float*)) {
    ParallelFor(context, p.rows.count, Tasks(context, p),
                [&](int64_t task, Range rows) {
                  const Scratch scratch(context, task, Floats(p));
                  ForBlocks(p.rows, rows, p.width, [&](const Block& block) {
                    kernel(p, block, scratch.data());
                  });
                });
    return TREADLE_OK;
  }
};

struct NormFp8 : Fp8Provider {
  static treadle_status Run(const Context& context, const NormFp8Problem& p) {
    const Format format = FormatOf(p.x, p.residual, UnlessFloat32(p.weight));
    return RunRows(context, p, TREADLE_INSTANCE(NormFp8Block, format));
  }
};

struct SiluAndMulFp8 : Fp8Provider {
  static treadle_status Run(const Context& context,
                            const SiluAndMulFp8Problem& p) {
    const Format format = FormatOf(p.x);
    return RunRows(context, p, TREADLE_INSTANCE(SiluAndMulFp8Block, format));
  }
};

TREADLE_END_KERNELS

const IsaRegistration<NormFp8, NormFp8Ops> kNormFp8;
const IsaRegistration<SiluAndMulFp8, SiluAndMulFp8Ops> kSiluAndMulFp8;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
