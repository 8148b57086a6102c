// Serves one operator by a sequence of the vendor's calls. The same code goes
// through it twice: to measure the workspace, and then to launch.
//
// Only Copy sees the caller's layouts. The vendor's other operators differ in
// what they take, so they get dense, aligned tensors that do not overlap.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_SEQUENCE_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_SEQUENCE_H_

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/ascend/aclnn/api.h"
#include "backends/ascend/aclnn/descriptors.h"
#include "core/tensor.h"

namespace treadle::ascend {

inline constexpr DataType kF32 = DataType::kFloat32;

// Another shape for a dense tensor.
Tensor Reshape(const treadle_tensor& dense,
               std::initializer_list<int64_t> shape);
Tensor ReshapeLike(const treadle_tensor& dense, const treadle_tensor& like);

// A dense tensor as [rows, width], for a width above 0.
Tensor AsRows(const treadle_tensor& dense);

// Whether the vendor's operators can take the tensor as it is.
bool IsReady(const treadle_tensor& tensor, DataType dtype);

// The dtype of the given tensors if they agree, else f32. Some may be null.
DataType SharedType(std::initializer_list<const treadle_tensor*> tensors);

// After a failure, every further step does nothing.
class Sequence {
 public:
  enum class Mode { kMeasure, kLaunch };

  // Frees the temporaries that are made while it lives, so none of them may be
  // given to Deliver, or come from Output.
  class Scope {
   public:
    explicit Scope(Sequence& s)
        : s_(s), used_(s.used_), temporaries_(s.temporaries_.size()) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      s_.used_ = used_;
      s_.temporaries_.resize(temporaries_);
    }

   private:
    Sequence& s_;
    size_t used_, temporaries_;
  };

  // `inputs` are the operator's input tensors.
  Sequence(const Context& context, Mode mode, Device device,
           std::vector<const treadle_tensor*> inputs);

  // A dense tensor in the workspace.
  Tensor Temporary(std::initializer_list<int64_t> shape, DataType dtype);
  Tensor TemporaryLike(const treadle_tensor& like, DataType dtype);

  // A temporary with the tensor's values.
  Tensor Clone(const treadle_tensor& tensor, DataType dtype);

  // The tensor if it is ready, else a clone.
  Tensor Input(const treadle_tensor& tensor, DataType dtype);

  // Where to write an output: the output if it is ready and is no input, else a
  // temporary that Finish delivers.
  Tensor Output(const treadle_tensor& tensor, DataType dtype);

  // Copies when every input has been read, since an output may be any of them.
  void Deliver(const treadle_tensor& output, const treadle_tensor& values);

  // Converts the dtype, and broadcasts.
  void Copy(const treadle_tensor& to, const treadle_tensor& from);
  void Fill(const treadle_tensor& dense, Scalar value);

  template <typename... Params, typename... Args>
  void Call(const AclnnOperator<Params...>& op, const Args&... args) {
    if (!Has(op)) return;
    using Plan = typename AclnnOperator<Params...>::Plan;
    Descriptors descriptors;
    uint64_t size = 0;
    AclExecutor* executor = nullptr;
    const int result = reinterpret_cast<Plan*>(op.plan())(
        descriptors.Convert<Params>(args)..., &size, &executor);
    if (Check(result, op.name())) Execute(op, size, executor);
  }

  // Runs one of Treadle's operators, by the provider that the policy chooses.
  template <typename Args>
  void Run(const Args& args) {
    static const treadle_operator* const kOperator =
        treadle_operator_find(OperatorOf<Args>::kName);
    Run(kOperator, &args);
  }

  // Delivers the outputs so far, and frees the temporaries.
  void Finish();

  // Only the first of these counts.
  void Refuse(std::string reason);
  void Fail(treadle_status status, std::string text);

  // For a call that is not aclnn's: whether its result is 0, and its scratch
  // memory, which is null after a failure.
  bool Check(int result, const char* function);
  void* Scratch(size_t bytes);

  bool ok() const { return status_ == TREADLE_OK; }
  bool launching() const { return mode_ == Mode::kLaunch; }
  void* stream() const { return context_.stream; }
  treadle_status status() const { return status_; }
  const std::string& failure() const { return failure_; }
  size_t workspace_size() const { return peak_; }

 private:
  Tensor Allocate(std::span<const int64_t> shape, DataType dtype);
  StoredView WithStorage(const treadle_tensor& view) const;
  void Run(const treadle_operator* op, const void* args);
  bool Has(const OperatorSymbols& op);
  void Execute(const OperatorSymbols& op, uint64_t size, AclExecutor* executor);

  const Context& context_;
  Mode mode_;
  Device device_;
  std::vector<const treadle_tensor*> inputs_;
  std::vector<Storage> temporaries_;
  std::vector<std::pair<Tensor, Tensor>> deliveries_;
  size_t used_ = 0;
  size_t peak_ = 0;
  treadle_status status_ = TREADLE_OK;
  std::string failure_;
};

// Where a step writes its part of an output: the view if it is ready, else a
// temporary. Unlike with Sequence::Output, that may be in a scope.
struct Destination {
  Destination(Sequence& s, const Tensor& part, DataType dtype)
      : view(part),
        dense(IsReady(part, dtype) ? part : s.TemporaryLike(part, dtype)) {}

  // After `dense` has been written.
  void Store(Sequence& s) const {
    if (dense.data != view.data) s.Copy(view, dense);
  }

  Tensor view, dense;
};

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_SEQUENCE_H_
