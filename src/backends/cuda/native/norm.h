// Runs the norms' kernels, for the operators that have a norm as one step.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_NORM_H_
#define TREADLE_BACKENDS_CUDA_NATIVE_NORM_H_

#include <cstddef>

#include "backends/common/provider.h"
#include "ops/norm.h"

namespace treadle::cuda {

treadle_status RunNorm(const Context& context, const NormProblem& problem);

// Few rows give grad_weight with no partial sums.
bool HasFewRows(const NormBackwardProblem& problem);
treadle_status RunWeightGradientOfFewRows(const Context& context,
                                          const NormBackwardProblem& problem);

// Most calls with few rows get all their gradients from that kernel.
bool TakesOneKernelOfFewRows(const NormBackwardProblem& problem);
treadle_status RunKernelOfFewRows(const Context& context,
                                  const NormBackwardProblem& problem);

size_t NormBackwardWorkspace(const NormBackwardProblem& problem);
treadle_status RunNormBackward(const Context& context,
                               const NormBackwardProblem& problem);

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_NORM_H_
