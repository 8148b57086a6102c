// A row for each slot, sorted by expert on the device, and the products over
// such rows. The rows of slots with no expert come last, and no product reads
// or writes them.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_EXPERT_ROWS_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_EXPERT_ROWS_H_

#include <cstdint>

#include "backends/ascend/aclnn/arithmetic.h"
#include "backends/ascend/aclnn/sequence.h"

namespace treadle::ascend {

namespace aclnn {
TREADLE_ACLNN_OPERATOR(GroupedMatmulV4, List, List, List, List, List, List,
                       List, List, T, List, List, List, int64_t, int64_t,
                       int64_t, int64_t, List, List, List);
TREADLE_ACLNN_OPERATOR(MoeInitRoutingV2, T, T, int64_t, int64_t, int64_t,
                       int64_t, int64_t, bool, T, T, T, T);
TREADLE_ACLNN_OPERATOR(MoeTokenUnpermute, T, T, T, bool, Ints, T);
}  // namespace aclnn

class ExpertRows {
 public:
  // Sorts the rows of x [T, H] by the ids [T, K]. Neither is empty.
  ExpertRows(Sequence& s, const treadle_tensor& x, const treadle_tensor& ids,
             int64_t experts);

  const Tensor& x() const { return x_; }
  // In the order of the slots.
  const ClampedIndices& ids() const { return ids_; }

  // Sorts other rows, one for each token, as those of x.
  Tensor SortTokens(const treadle_tensor& tokens) const;
  // int64: the slot of each sorted row.
  Tensor Slots() const;

  // rows * matrices[e] + bias[e], where e is each row's expert. The matrices
  // and the bias, which may be null, have any layout.
  Tensor Multiply(const Tensor& rows, const Tensor& matrices,
                  const treadle_tensor* bias = nullptr) const;
  // out[e] = transpose(left) * right, over the rows of expert e.
  void MultiplyAcross(const Tensor& left, const Tensor& right,
                      const Tensor& out) const;

  // Puts the rows in the order of the slots, with zeros for no expert.
  void Unsort(const Tensor& rows, const Tensor& out) const;
  // Adds up each token's rows, by their weights if those are not null. It
  // overwrites the rows of no expert.
  void Combine(const Tensor& rows, const treadle_tensor* weights,
               const Tensor& out) const;

 private:
  struct Permutation {
    Tensor rows;
    Tensor places;  // int32: the sorted row of each slot.
    Tensor counts;  // int32: the rows of each expert, and then of none.
  };

  Permutation Permute(const treadle_tensor& tokens) const;

  Sequence& s_;
  int64_t experts_, slots_;
  ClampedIndices ids_;
  Tensor sort_keys_;  // int32 ids, in which `experts_` means none.
  Tensor x_, places_;
  Tensor counts_;  // As a Permutation's, but int64.
};

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_EXPERT_ROWS_H_
