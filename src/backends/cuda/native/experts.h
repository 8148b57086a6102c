// The steps of experts for every GPU. Hopper's provider replaces the products.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_EXPERTS_H_
#define TREADLE_BACKENDS_CUDA_NATIVE_EXPERTS_H_

#include <cstdint>

#include "backends/common/experts_steps.h"
#include "backends/cuda/native/launch.h"

namespace treadle::cuda {

// Whether its rows are dense, of 16 bits, and in aligned units of 16 bytes. It
// holds for an absent matrix.
inline bool HasAlignedRows(const StridedRows& x, int64_t width) {
  return !x ||
         (SizeOf(x.dtype) == 2 && x.step == 1 && width % 8 == 0 &&
          x.stride % 8 == 0 && reinterpret_cast<uintptr_t>(x.data) % 16 == 0);
}
inline bool HasAlignedRows(const ExpertMatrices& x) {
  return HasAlignedRows(x, x.inputs) && x.expert_stride % 8 == 0;
}

// Whether each expert has so few tokens that reading its weights is the work.
bool StreamsExperts(const Context& context, const ExpertsProblem& p);

class ExpertSteps {
 public:
  static constexpr int kStreamedSlots = 8, kGeneralSlots = 64;  // In a tile.

  ExpertSteps(const Context& context, const ExpertsBlock& p,
              ExpertsMemory& memory, int tile_rows = kGeneralSlots);
  ExpertSteps(const Context& context, const ExpertsProblem& p,
              ExpertsMemory& memory)
      : ExpertSteps(
            context, p, memory,
            StreamsExperts(context, p) ? kStreamedSlots : kGeneralSlots) {}

  Answer Judge(const ExpertsBlock& /*p*/) const {
    return streams() ? Tuned()
                     : Slow(
                           "it is tuned for a forward of few tokens, with "
                           "aligned 16-bit weights that are not transposed");
  }

  treadle_status Sort() const;
  treadle_status Run(const GroupedProduct& p) const;
  treadle_status Run(const GroupedGradient& p) const;
  treadle_status Run(const Combination& p) const;
  treadle_status Run(const GateGradients& p) const;
  treadle_status Run(const BiasGradient& p) const;

 protected:
  const Context& context_;
  Device device_;
  DataType dtype_;
  SortedSlots sorted_;

 private:
  bool streams() const { return sorted_.tile_rows == kStreamedSlots; }
  treadle_status Stream(const GroupedProduct& p) const;
  treadle_status MultiplyFloats(const GroupedProduct& p) const;
  treadle_status MultiplyFloats(const GroupedGradient& p) const;

  // The sort takes the slots in chunks, and counts each one's experts.
  int chunk_slots_, chunks_;
  int* chunk_counts_;
};

// A kernel's parameters.
template <typename Step>
struct StepParams : Step {
  SortedSlots sorted;
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_EXPERTS_H_
