// Hopper's products of experts.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_EXPERTS_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_EXPERTS_H_

#include "backends/cuda/hopper/product_plan.h"
#include "backends/cuda/native/experts.h"

namespace treadle::cuda::hopper {

class ExpertSteps : public cuda::ExpertSteps {
 public:
  ExpertSteps(const Context& context, const ExpertsBlock& p,
              ExpertsMemory& memory)
      : cuda::ExpertSteps(context, p, memory, kBlockRows) {}
  ExpertSteps(const Context& context, const ExpertsBackwardProblem& p,
              ExpertsMemory& memory)
      : cuda::ExpertSteps(context, p, memory, kBlockRows) {
    sorted_.by_size = memory.Take<ExpertSlots>(p.choices.experts);
  }

  Answer Judge(const ExpertsProblem& p) const;
  static Answer Judge(const ExpertsBackwardProblem& p);

  using cuda::ExpertSteps::Run;
  treadle_status Run(const GroupedProduct& p) const;
  treadle_status Run(const GroupedGradient& p) const;

 private:
  // In boxes of 64 by 64 of one expert.
  treadle_status MapWeight(const ExpertMatrices& weight,
                           CUtensorMap* map) const;
};

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_EXPERTS_H_
