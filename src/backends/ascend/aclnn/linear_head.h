// What the loss and the log-probabilities share: a linear layer's logits, a
// block at a time, and the products that take their gradient back.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_LINEAR_HEAD_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_LINEAR_HEAD_H_

#include <cstdint>
#include <optional>

#include "backends/ascend/aclnn/product.h"
#include "backends/ascend/aclnn/sequence.h"

namespace treadle::ascend {

// A step that copies the weight or its gradient takes this many rows at a time.
inline constexpr int64_t kMostF32Rows = 8192;

// A block of the logits. Its first row and column are multiples of 16, which
// keeps the matching slices of dense tensors aligned.
struct LogitBlock {
  Tensor RowsOf(const Tensor& tensor) const {
    return tensor.Slice(0, first_row, rows);
  }

  int64_t first_row, rows, first_column, columns;
};

// A tensor with a value for each row, as a dense [rows, 1].
Tensor AsColumn(Sequence& s, const treadle_tensor& tensor, DataType dtype);
void DeliverColumn(Sequence& s, const treadle_tensor* output,
                   const Tensor& column);

// A call's targets, of which there is at least one. Each tensor is [rows, 1].
struct HeadTargets {
  template <typename Args>
  HeadTargets(Sequence& s, const Args& a)
      : HeadTargets(s, *a.target, a.weight->shape[0], a.ignore_index) {}
  HeadTargets(Sequence& s, const treadle_tensor& target, int64_t vocabulary,
              int64_t ignore_index);

  // Makes the rows NaN whose target is out of range, and the ignored ones 0.
  void Mark(Sequence& s, const Tensor& values) const;

  Tensor inside;   // int64, clamped to the vocabulary.
  Tensor outside;  // A mask, which may include ignored rows.
  Tensor ignored;  // A mask.
};

// What goes into the softmax: cap(logits) / temperature, in f32.
class Scores {
 public:
  Scores(Sequence& s, const Tensor& logits, double softcap, double temperature);

  const Tensor& values() const { return values_; }

  // The gradient times the slope of the cap.
  Tensor ThroughCap(Sequence& s, const Tensor& gradient) const;

 private:
  std::optional<Tensor> tanh_;
  Tensor values_;
};

// Each is optional, and has any layout.
struct HeadGradients {
  bool any() const {
    return hidden != nullptr || weight != nullptr || bias != nullptr;
  }
  // For a call with no rows.
  void Clear(Sequence& s) const;

  const treadle_tensor* hidden = nullptr;
  const treadle_tensor* weight = nullptr;
  const treadle_tensor* bias = nullptr;
};

class LinearHead {
 public:
  // `block_rows` are the most that a block will have.
  template <typename Args>
  LinearHead(Sequence& s, const Args& a, const HeadTargets& targets,
             const HeadGradients& gradients, int64_t block_rows)
      : sequence_(s),
        weight_(*a.weight),
        ignored_(targets.ignored),
        logits_dtype_(TypeOf(*a.hidden)) {
    Prepare(*a.hidden, a.bias);
    PrepareGradients(gradients, block_rows);
  }

  // In f32, but rounded to the dtype of the caller's hidden states. An ignored
  // row's are those of a hidden state of zeros.
  Tensor Logits(const LogitBlock& block) const;

  // Takes the f32 gradient of a block's logits. The blocks must come in order.
  void AddGradients(const LogitBlock& block, const Tensor& gradient) const;

 private:
  void Prepare(const treadle_tensor& hidden, const treadle_tensor* bias);
  void PrepareGradients(const HeadGradients& gradients, int64_t block_rows);
  void MultiplyInto(const LogitBlock& block, const Tensor& logits) const;
  void AddSlab(const LogitBlock& block, const Tensor& gradient) const;
  void AddProduct(const Tensor& sums, const Tensor& a, const Tensor& b,
                  bool is_first) const;

  Sequence& sequence_;
  Tensor weight_, ignored_;
  DataType logits_dtype_;
  Tensor hidden_;  // [rows, H], in the dtype of the logits' product.
  std::optional<Tensor> bias_;
  int8_t precision_ = kKeepPrecision;
  Tensor wide_hidden_;  // In f32, if the weight has a gradient.
  std::optional<Tensor> grad_hidden_, grad_weight_, grad_bias_;
};

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_LINEAR_HEAD_H_
