// Shares a product with a quantised weight among threads, streamed or blocked.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_QUANTIZED_WEIGHT_PLAN_H_
#define TREADLE_BACKENDS_CPU_NATIVE_QUANTIZED_WEIGHT_PLAN_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/product_blocked.h"
#include "backends/cpu/native/quantized_weight_few_rows.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

inline constexpr const char* kNoPacks =
    "the codes are strided, or a group is not whole vectors";

// The right factor. A blocked product dequantises it through a buffer in L1.
struct QuantizedFactor : PlainLeftFactor {
  void Pack(Range depth, Range columns, Pairing pairing,
            const PackedLayout& to) const {
    alignas(64) float buffer[kPack * kPackedStride];
    const bool pairs = pairing != Pairing::kNone;
    const Matrix rows{
        {buffer, pairs ? DataType::kBFloat16 : DataType::kFloat32},
        pairs ? 2 * kPackedStride : kPackedStride};
    for (int64_t j = columns.begin; j < columns.end; j += kPack) {
      const int64_t count = std::min<int64_t>(kPack, columns.end - j);
      DequantizeBlock(w, {j, j + count}, depth, rows, pairs);
      PackBlock(rows.Transposed(), depth.end - depth.begin, count, pairing,
                {to.At(0, j - columns.begin), to.row_stride, to.column_stride});
    }
  }

  Lookahead Ahead(Range depth, Range columns) const {
    const int64_t codes = CodesPerElement(w.codes.dtype);
    return {Matrix{w.codes, w.codes.strides[0]}.From(columns.begin,
                                                     depth.begin / codes),
            columns.end - columns.begin, (depth.end - depth.begin) / codes};
  }

  void Stream(const Product& p, Range columns, float* scratch) const {
    StreamCodes(p, w, columns, scratch);
  }

  const QuantizedWeight& w;
};

// The choices that Accepts and Run must make alike.
class QuantizedPlan {
 public:
  static bool Streams(int64_t m, const QuantizedWeight& w) {
    return m <= 2 * kMostDotRows && HasPacks(w) && w.k % kPack == 0;
  }

  // The product's b has no data: it stands for W in the dtype of a.
  QuantizedPlan(const Context& context, const Product& product,
                const QuantizedWeight& w)
      : QuantizedPlan(context, product, w, Streams(product.m, w), kPack) {}

  // `grain` is PackedPlan's.
  QuantizedPlan(const Context& context, const Product& product,
                const QuantizedWeight& w, bool streams, int64_t grain)
      : w_(w), product_(product), streams_(streams), grain_(grain) {
    const int64_t work = WorkOf(product_);
    if (streams_) {
      parts_ = CeilDiv(w_.n, kPack);
      floats_ = StreamedCodesFloats(product_.m, w_);
    } else {
      workers_ = TaskCount(context, kMaxWorkers, work);
      const PackedPlan packed(product_, 1, workers_, grain_);
      parts_ = packed.blocks();
      floats_ = packed.ScratchFloats();
    }
    tasks_ = TaskCount(context, parts_, work);
  }

  size_t WorkspaceSize() const {
    return Scratch::WorkspaceSize(tasks_, floats_);
  }

  template <typename Factor>
  void Run(const Context& context, const Factor& factor) const {
    ParallelStream(context, parts_, tasks_,
                   streams_ ? CeilDiv(65536, kPack * w_.k) : INT64_MAX,
                   [&](int64_t task, Range parts) {
                     const Scratch scratch(context, task, floats_);
                     if (streams_) {
                       return factor.Stream(product_,
                                            {parts.begin * kPack,
                                             std::min(parts.end * kPack, w_.n)},
                                            scratch.data());
                     }
                     const PackedPlan packed(product_, 1, workers_, grain_);
                     for (int64_t i = parts.begin; i < parts.end; ++i)
                       packed.Multiply(product_, factor, i, scratch.data());
                   });
  }

 private:
  const QuantizedWeight& w_;
  Product product_;
  bool streams_;
  int64_t grain_;
  int64_t parts_ = 0;  // Packs of columns, or packed blocks.
  int64_t floats_ = 0;
  int64_t workers_ = 1;  // The number of threads that the blocks are sized for.
  int64_t tasks_ = 1;
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_QUANTIZED_WEIGHT_PLAN_H_
