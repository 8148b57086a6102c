// The steps of the norms' gradients, for one pack of a row:
//
//   n = x * rstd, g = grad_out * (weight_offset + weight)
//   grad_x = rstd * (g - n * mean(g * n)) + grad_sum
//   grad_weight = the sum over rows of grad_out * n
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_NORM_BACKWARD_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_NORM_BACKWARD_CUH_

#include <cstdint>

#include "backends/cuda/native/normalize.cuh"
#include "ops/norm.h"

namespace treadle::cuda {

// The packs of a row that a thread holds, and the most threads in a block.
template <typename A>
inline constexpr int kGradientPacks = A::kSingles ? 1 : 2;
template <typename A>
inline constexpr int kGradientBlock = A::kHalf && !A::kPacked ? 640 : 512;

template <typename A>
SpanningTeam GradientTeam(int64_t width) {
  return SpanningTeamOf<A>(width, kGradientPacks<A>, kGradientBlock<A>);
}

// Without kAdds there is no grad_sum and no grad_residual.
template <typename A, bool kAdds>
class NormGradientPack {
 public:
  using Index = typename A::Index;

  struct Loaded {
    typename A::Raw x, grad_out, grad_sum;
  };

  // `row_of(operand)` gives the row.
  template <typename RowOf>
  static TREADLE_DEVICE Loaded Load(const NormBackwardProblem& p, RowOf row_of,
                                    Index pack, Index width) {
    return {A::Load(row_of(p.x), pack, width),
            A::Load(row_of(p.grad_out), pack, width),
            kAdds ? A::Load(row_of(p.grad_sum), pack, p.grad_sum ? width : 0)
                  : typename A::Raw()};
  }

  NormGradientPack() = default;

  // Adds the pack's terms to `grad_weight`, and to `dot`, the sum of g * n.
  TREADLE_DEVICE NormGradientPack(const NormBackwardProblem& p, Index pack,
                                  const Loaded& loaded, float rstd,
                                  const Floats& scale, Floats& grad_weight,
                                  float& dot)
      : n_(A::Widen(loaded.x, p.x)),
        grad_(A::Widen(loaded.grad_out, p.grad_out)) {
    // Past the row's end, an infinite rstd would make a NaN of 0.
    const auto is_inside = [&](int j) {
      return A::Column(pack, j) < static_cast<Index>(p.width);
    };
    TREADLE_UNROLLED (j, kPack)
      n_[j] *= is_inside(A::kPacked ? 0 : j) ? rstd : 0.0F;
    const Floats grad_sum = A::Widen(loaded.grad_sum, p.grad_sum);
    TREADLE_UNROLLED (j, kPack) {
      grad_weight[j] = fmaf(grad_[j], n_[j], grad_weight[j]);
      grad_[j] *= scale[j];
      dot = fmaf(grad_[j], n_[j], dot);
      grad_[j] = fmaf(grad_[j], rstd, kAdds ? grad_sum[j] : 0.0F);
    }
  }

  // `mean` is that of g * n over the row.
  template <typename RowOf>
  TREADLE_DEVICE void Store(const NormBackwardProblem& p, RowOf row_of,
                            Index pack, Index width, float mean,
                            float rstd) const {
    Floats grad_x;
    TREADLE_UNROLLED (j, kPack) grad_x[j] = fmaf(-mean * rstd, n_[j], grad_[j]);
    A::Write(row_of(p.grad_x), pack, width, grad_x);
    if (kAdds && p.grad_residual)
      A::Write(row_of(p.grad_residual), pack, width, grad_x);
  }

 private:
  Floats n_;
  Floats grad_;  // grad_x without its term in the mean.
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_NORM_BACKWARD_CUH_
