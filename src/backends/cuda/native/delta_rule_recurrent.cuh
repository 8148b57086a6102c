// The gated delta rule token by token, in f32, for any call.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_DELTA_RULE_RECURRENT_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_DELTA_RULE_RECURRENT_CUH_

#include <cstddef>

#include "backends/cuda/native/sequence_chunks.cuh"

namespace treadle::cuda {

treadle_status RunRecurrent(const Context& context, const DeltaRuleProblem& p);
size_t RecurrentWorkspaceSize(const DeltaRuleBackwardProblem& p);
treadle_status RunRecurrent(const Context& context,
                            const DeltaRuleBackwardProblem& p);

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_DELTA_RULE_RECURRENT_CUH_
