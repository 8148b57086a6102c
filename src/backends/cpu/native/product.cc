// linear and gemm.
#include "ops/product.h"

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/product_blocked.h"
#include "backends/cpu/product_vendor.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// Up to this many rows, reading b once is faster than packing it.
constexpr int64_t kMostStreamedRows = 2 * kMostDotRows;
constexpr int64_t kStreamedSums = 4096;

// Computes some columns of the result, where b's columns are contiguous, as a
// linear layer's are.
template <Format F>
void StreamDots(const Product& p, Range columns, float* scratch) {
  const Matrix b = p.b.Transposed();
  const FewRows x = FewRows::Of<F>(
      p.m, p.k, [&](int64_t i) { return p.a.At(i, 0); }, b.first,
      scratch + kStreamedSums);
  const Rows<F> w(b.first, b.stride, p.k);
  const Floats sums{scratch, kStreamedSums / p.m / kPack * kPack};
  for (int64_t j = columns.begin; j < columns.end; j += sums.stride) {
    const int64_t width = std::min(sums.stride, columns.end - j);
    DotStreamedRows(x, w[j], width, sums);
    Finish(p, {0, p.m}, {j, j + width}, sums);
  }
}

// Likewise with b's rows contiguous.
template <Format F>
void StreamSums(const Product& p, Range columns, float* scratch) {
  const Floats x{scratch + kStreamedSums, RoundUp(p.k, kPack) + kLanes};
  for (int64_t i = 0; i < p.m; ++i) {
    WidenRow<Format::kAny>(p.a.At(i, 0), p.k, x[i]);
  }
  const int64_t stretch = kStreamedSums / p.m / kPack * kPack;
  for (int64_t j = columns.begin; j < columns.end; j += stretch) {
    const int64_t width = std::min(stretch, columns.end - j);
    const Floats sums{scratch, RoundUp(width, kPack)};
    std::fill(sums[0], sums[p.m], 0.0F);
    AddRows(x, p.m, Rows<F>(p.b.At(0, j), p.b.stride, width), p.k, p.k, width,
            sums);
    for (float* pack = sums[0]; pack < sums[p.m]; pack += kPack) {
      WritePack(pack, InOrder<F>(ReadPack(pack)));
    }
    Finish(p, {0, p.m}, {j, j + width}, sums);
  }
}

// The padding makes room for the layouts of both kernels.
int64_t StreamedFloats(int64_t rows, int64_t depth) {
  return kStreamedSums + FewRows::Floats(rows, depth + kLanes + kPack);
}

// The choices that Accepts and Run must make alike.
class ProductPlan {
 public:
  ProductPlan(const Context& context, const GemmProblem& problem)
      : problem_(problem) {
    if (problem.m == 0 || problem.n == 0 || problem.batch.count == 0) return;
    const Product p = ProductOf(problem, 0);
    const bool wide_streams = CanStream(p);
    const bool tall_streams = CanStream(p.Transposed());
    // The blocked kernel's order of sums depends on the inner axis alone.
    streams_ = (wide_streams || tall_streams) && !IsBatchInvariant(context);
    transposes_ = streams_ ? tall_streams && (!wide_streams || p.n < p.m)
                           : p.out.first.step != 1 && p.out.stride == 1;
    const Product first = Entry(0);
    const int64_t work = WorkOf(first, problem.batch.count);
    if (streams_) {
      parts_ = CeilDiv(first.n, kPack);
      floats_ = StreamedFloats(first.m, first.k);
    } else {
      workers_ = TaskCount(context, kMaxWorkers, work);
      const PackedPlan packed(first, problem.batch.count, workers_);
      parts_ = packed.blocks();
      floats_ = packed.ScratchFloats();
    }
    tasks_ = TaskCount(context, problem.batch.count * parts_, work);
  }

  size_t WorkspaceSize() const {
    return Scratch::WorkspaceSize(tasks_, floats_);
  }

  void Run(const Context& context) const {
    ParallelStream(context, problem_.batch.count * parts_, tasks_,
                   streams_ ? CeilDiv(32768, kPack * problem_.k) : INT64_MAX,
                   [&](int64_t task, Range share) {
                     const Scratch scratch(context, task, floats_);
                     while (share.begin < share.end) {
                       const int64_t first = share.begin % parts_;
                       const int64_t count =
                           std::min(parts_ - first, share.end - share.begin);
                       RunParts(Entry(share.begin / parts_),
                                {first, first + count}, scratch.data());
                       share.begin += count;
                     }
                   });
  }

 private:
  static bool CanStream(const Product& p) {
    return p.m <= kMostStreamedRows && p.k > 0 && p.b.HasLines();
  }

  Product Entry(int64_t entry) const {
    const Product p = ProductOf(problem_, entry);
    return transposes_ ? p.Transposed() : p;
  }

  void RunParts(const Product& p, Range parts, float* scratch) const {
    if (!streams_) {
      const PackedPlan packed(p, problem_.batch.count, workers_);
      for (int64_t i = parts.begin; i < parts.end; ++i) {
        packed.Multiply(p, PlainFactor{{}, p.b}, i, scratch);
      }
      return;
    }
    const bool dots = p.b.stride == 1 && (p.b.first.step != 1 || p.k > p.n);
    const Format format = FormatOf(dots ? p.b.Transposed().first : p.b.first);
    const auto kernel = dots ? TREADLE_INSTANCE(StreamDots, format)
                             : TREADLE_INSTANCE(StreamSums, format);
    kernel(p, {parts.begin * kPack, std::min(parts.end * kPack, p.n)}, scratch);
  }

  const GemmProblem& problem_;
  bool streams_ = false;
  bool transposes_ = false;
  int64_t parts_ = 0;  // Of each product: packs of columns, or packed blocks.
  int64_t floats_ = 0;
  int64_t workers_ = 1;  // The number of threads that the blocks are sized for.
  int64_t tasks_ = 1;
};

struct Products : Provider {
  static Answer Accepts(const Context& context, const GemmProblem& p) {
    const size_t workspace = ProductPlan(context, p).WorkspaceSize();
    if (VendorIsFaster(p.m, p.n, p.k, p.a.dtype)) {
      return Slow("a vendor library does better at this size and dtype",
                  workspace);
    }
    return Tuned(workspace);
  }

  static treadle_status Run(const Context& context, const GemmProblem& p) {
    ProductPlan(context, p).Run(context);
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Products, GemmOps> kProducts;

}  // namespace

TREADLE_BEGIN_KERNELS

int64_t FloatsToMultiply(int64_t side, int64_t depth) {
  return std::max(PackedPlan::MostScratchFloats(side),
                  StreamedFloats(kMostStreamedRows, depth));
}

void MultiplyOnThisThread(Context context, const GemmProblem& p,
                          float* scratch) {
  context.thread_count = 1;
  context.workspace = scratch;
  ProductPlan(context, p).Run(context);
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA
