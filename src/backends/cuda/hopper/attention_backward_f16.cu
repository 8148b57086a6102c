#include "backends/cuda/hopper/attention_shapes.cuh"

namespace treadle::cuda::hopper {

template BackwardKernelChoice ChooseBackward<kF16>(const AttentionProblem&,
                                                   Gradients);

}  // namespace treadle::cuda::hopper
