// linear_quantized and dequantize.
#include "ops/quantized_weight.h"

#include <algorithm>
#include <cstdint>

#include "backends/common/composite/quantized_weight_steps.h"
#include "backends/cpu/native/product_blocked.h"
#include "backends/cpu/native/quantized_weight_few_rows.h"
#include "backends/cpu/product_vendor.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

constexpr const char* kNoPacks =
    "the codes are strided, or a group is not whole vectors";

// The right factor of a blocked product, dequantised through a buffer in L1.
struct QuantizedFactor {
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

  const QuantizedWeight& w;
};

// The choices that Accepts and Run must make alike.
class QuantizedPlan {
 public:
  QuantizedPlan(const Context& context, const LinearQuantizedProblem& p)
      : w_(p.weight),
        // b has no data: it stands for W in the dtype of x.
        product_{.m = p.rows.count,
                 .n = w_.n,
                 .k = w_.k,
                 .a = {p.x, p.x.strides[0]},
                 .b = {{nullptr, p.x.dtype}},
                 .c = {},
                 .bias = {p.bias},
                 .out = {p.out, p.out.strides[0]},
                 .alpha = 1,
                 .beta = 0},
        streams_(product_.m <= 2 * kMostDotRows && HasPacks(w_) &&
                 w_.k % kPack == 0) {
    const int64_t work = WorkOf(product_);
    if (streams_) {
      parts_ = CeilDiv(w_.n, kPack);
      floats_ = StreamedCodesFloats(product_.m, w_);
    } else {
      workers_ = TaskCount(context, kMaxWorkers, work);
      const PackedPlan packed(product_, 1, workers_);
      parts_ = packed.blocks();
      floats_ = packed.ScratchFloats();
    }
    tasks_ = TaskCount(context, parts_, work);
  }

  size_t WorkspaceSize() const {
    return Scratch::WorkspaceSize(tasks_, floats_);
  }

  void Run(const Context& context) const {
    ParallelStream(
        context, parts_, tasks_,
        streams_ ? CeilDiv(65536, kPack * w_.k) : INT64_MAX,
        [&](int64_t task, Range parts) {
          const Scratch scratch(context, task, floats_);
          if (streams_) {
            return StreamCodes(
                product_, w_,
                {parts.begin * kPack, std::min(parts.end * kPack, w_.n)},
                scratch.data());
          }
          const PackedPlan packed(product_, 1, workers_);
          for (int64_t i = parts.begin; i < parts.end; ++i)
            packed.Multiply(product_, QuantizedFactor{w_}, i, scratch.data());
        });
  }

 private:
  const QuantizedWeight& w_;
  Product product_;
  bool streams_;
  int64_t parts_ = 0;  // Packs of columns, or packed blocks.
  int64_t floats_ = 0;
  int64_t workers_ = 1;  // The number of threads that the blocks are sized for.
  int64_t tasks_ = 1;
};

struct QuantizedProducts : Provider {
  static bool TakesSteps(const Context& context,
                         const LinearQuantizedProblem& p) {
    if (IsBatchInvariant(context)) return true;
    const int64_t m = p.rows.count, n = p.weight.n, k = p.weight.k;
    return p.rows.rank > 1 || m == 0 || n == 0 || k == 0 ||
           VendorIsFaster(m, n, k, p.x.dtype);
  }

  static Answer Accepts(const Context& context, const LinearQuantizedArgs& a) {
    const LinearQuantizedProblem p = Lower(a);
    if (TakesSteps(context, p))
      return QuantizedLinearComposite::Accepts(context, a);
    const size_t workspace = QuantizedPlan(context, p).WorkspaceSize();
    return HasPacks(p.weight) ? Tuned(workspace) : Slow(kNoPacks, workspace);
  }

  static treadle_status Run(const Context& context,
                            const LinearQuantizedArgs& a) {
    const LinearQuantizedProblem p = Lower(a);
    if (TakesSteps(context, p))
      return QuantizedLinearComposite::Run(context, a);
    QuantizedPlan(context, p).Run(context);
    return TREADLE_OK;
  }
};

struct Dequantization : Provider {
  static Answer Accepts(const Context& /*context*/,
                        const DequantizeProblem& p) {
    return HasPacks(p.weight) ? Tuned() : Slow(kNoPacks);
  }

  static treadle_status Run(const Context& context,
                            const DequantizeProblem& p) {
    const QuantizedWeight& w = p.weight;
    const Matrix out{p.out, p.out.strides[0]};
    ParallelFor(context, w.n, TaskCount(context, w.n, w.n * w.k),
                [&](int64_t /*task*/, Range rows) {
                  DequantizeBlock(w, rows, {0, w.k}, out.From(rows.begin, 0));
                });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<QuantizedProducts, LinearQuantizedOps> kQuantizedProducts;
const IsaRegistration<Dequantization, DequantizeOps> kDequantization;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
