// Products of at most eight rows with one to three weights.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_PRODUCT_FEW_ROWS_H_
#define TREADLE_BACKENDS_CUDA_NATIVE_PRODUCT_FEW_ROWS_H_

#include <optional>
#include <span>

#include "backends/cuda/runtime.h"
#include "ops/activation.h"
#include "ops/product.h"

namespace treadle::cuda {

inline constexpr int kFewRows = 8;
inline constexpr int kMostFewRowsWeights = 3;

// What surrounds the products. All of it may be absent.
struct FewRowsFusion {
  Vector norm_weight;
  float norm_eps = 0;
  // With this, the products are a gate and its up. Their own results may then
  // be absent.
  Matrices hidden = {};
  Activation activation = {};
};

// Whether one launch serves these products, which have the same left factor.
bool SuitsFewRows(std::span<const GemmProblem> products,
                  const FewRowsFusion& fusion = {});
treadle_status RunFewRows(const Context& context,
                          std::span<const GemmProblem> products,
                          const FewRowsFusion& fusion = {});

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_PRODUCT_FEW_ROWS_H_
