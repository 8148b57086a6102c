#include "backends/cuda/hopper/attention_shapes.cuh"

namespace treadle::cuda::hopper {

template BackwardKernelChoice ChooseBackward<kBF16>(const AttentionProblem&,
                                                    Gradients);

}  // namespace treadle::cuda::hopper
