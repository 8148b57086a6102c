#include "backends/ascend/aclnn/sequence.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/ascend/runtime.h"

namespace treadle::ascend {
namespace {

constexpr int64_t kTemporaryAlignment = 256;
constexpr double kLargestTemporary = 1e15;

// Where temporaries seem to be while measuring. Planning reads no memory.
constexpr uintptr_t kPlaceholderWorkspace = uintptr_t{1} << 56;

// The same memory with no negative stride, and the axes that this reverses.
struct Forwards {
  explicit Forwards(const treadle_tensor& tensor) : view(tensor) {
    for (int axis = 0; axis < view.rank; ++axis) {
      if (view.shape[axis] <= 1 || view.strides[axis] >= 0) continue;
      view.data = view.Slice(axis, view.shape[axis] - 1, 1).data;
      view.strides[axis] = -view.strides[axis];
      reversed.push_back(axis);
    }
  }

  Tensor view;
  std::vector<int64_t> reversed;
};

// Running an executor frees it. One that will not run must be marked as
// repeatable before it is destroyed, and the marking may fail.
//
// CANN's cache of plans survives this: a cached plan stays, or returns when it
// is destroyed. The marking drops only the entry of a plan that has never run,
// which would otherwise keep the launch's plan out of the cache.
void Discard(AclExecutor* executor) {
  if (Nnopbase().aclSetAclOpExecutorRepeatable(executor) != 0) {
    Acl().aclGetRecentErrMsg();  // Clears it, lest a later error quote it.
  }
  Nnopbase().aclDestroyAclOpExecutor(executor);
}

}  // namespace

Tensor Reshape(const treadle_tensor& dense,
               std::initializer_list<int64_t> shape) {
  return {dense.data, TypeOf(dense), shape, DeviceOf(dense)};
}

Tensor ReshapeLike(const treadle_tensor& dense, const treadle_tensor& like) {
  return {dense.data, TypeOf(dense), std::span(like.shape, like.rank),
          DeviceOf(dense)};
}

Tensor AsRows(const treadle_tensor& dense) {
  const int64_t width = Extent(dense, -1);
  return Reshape(dense, {ElementCount(dense) / width, width});
}

bool IsReady(const treadle_tensor& tensor, DataType dtype) {
  return TypeOf(tensor) == dtype && IsDense(tensor) &&
         reinterpret_cast<uintptr_t>(tensor.data) % kBlockBytes == 0;
}

DataType SharedType(std::initializer_list<const treadle_tensor*> tensors) {
  const DataType first = TypeOf(**tensors.begin());
  for (const treadle_tensor* tensor : tensors) {
    if (tensor != nullptr && TypeOf(*tensor) != first) return kF32;
  }
  return first;
}

Sequence::Sequence(const Context& context, Mode mode, Device device,
                   std::vector<const treadle_tensor*> inputs)
    : context_(context),
      mode_(mode),
      device_(device),
      inputs_(std::move(inputs)) {}

void* Sequence::Scratch(size_t bytes) {
  peak_ = std::max(peak_, used_ + bytes);
  if (launching() && peak_ > context_.workspace_size) {
    Fail(TREADLE_WORKSPACE_TOO_SMALL,
         "CANN asks for more workspace than it did when measuring");
  }
  if (!ok()) return nullptr;
  if (launching()) return static_cast<char*>(context_.workspace) + used_;
  // A step of another sequence begins after what that one has taken.
  const auto outer = reinterpret_cast<uintptr_t>(context_.workspace);
  return reinterpret_cast<char*>(std::max(outer, kPlaceholderWorkspace) +
                                 used_);
}

Tensor Sequence::Allocate(std::span<const int64_t> shape, DataType dtype) {
  auto bytes = static_cast<double>(SizeOf(dtype));
  for (const int64_t extent : shape) bytes *= static_cast<double>(extent);
  if (bytes > kLargestTemporary) {
    Refuse("a dense copy of an operand would be too large");
    bytes = 0;
  }
  // A kernel may touch the block after its last element.
  const size_t padded =
      RoundUp(static_cast<int64_t>(bytes) + kBlockBytes, kTemporaryAlignment);
  void* data = Scratch(padded);
  used_ += padded;
  temporaries_.push_back({data, static_cast<int64_t>(bytes)});
  return {data, dtype, shape, device_};
}

Tensor Sequence::Temporary(std::initializer_list<int64_t> shape,
                           DataType dtype) {
  return Allocate({shape.begin(), shape.size()}, dtype);
}

Tensor Sequence::TemporaryLike(const treadle_tensor& like, DataType dtype) {
  return Allocate({like.shape, static_cast<size_t>(like.rank)}, dtype);
}

Tensor Sequence::Clone(const treadle_tensor& tensor, DataType dtype) {
  const Tensor clone = TemporaryLike(tensor, dtype);
  Copy(clone, tensor);
  return clone;
}

Tensor Sequence::Input(const treadle_tensor& tensor, DataType dtype) {
  return IsReady(tensor, dtype) ? Tensor(tensor) : Clone(tensor, dtype);
}

Tensor Sequence::Output(const treadle_tensor& tensor, DataType dtype) {
  if (IsReady(tensor, dtype) &&
      std::ranges::count(inputs_, tensor.data, &treadle_tensor::data) == 0) {
    return Tensor(tensor);
  }
  const Tensor staged = TemporaryLike(tensor, dtype);
  Deliver(tensor, staged);
  return staged;
}

void Sequence::Deliver(const treadle_tensor& output,
                       const treadle_tensor& values) {
  deliveries_.emplace_back(Tensor(output), Tensor(values));
}

// CANN copies a slice with its Slice kernel only if the storage holds whole
// rows, and that kernel may read all of them. They are known to exist within a
// temporary or a dense input, but not around a slice that the caller has made.
StoredView Sequence::WithStorage(const treadle_tensor& view) const {
  const Storage least = LeastStorage(view);
  if (IsDense(view)) return {view, least};
  for (const Storage& temporary : temporaries_) {
    if (temporary.Contains(least)) return {view, temporary};
  }
  for (const treadle_tensor* input : inputs_) {
    if (!IsReady(*input, TypeOf(view))) continue;
    const Storage whole = LeastStorage(*input);
    if (whole.Contains(least)) return {view, whole};
  }
  return {view, least};
}

void Sequence::Copy(const treadle_tensor& to, const treadle_tensor& from) {
  if (!ok() || ElementCount(to) == 0) return;
  // CANN takes no negative stride.
  const auto flipped = [this](const Tensor& dense,
                              const std::vector<int64_t>& axes) {
    const Tensor result = TemporaryLike(dense, TypeOf(dense));
    Call(aclnn::kFlip, dense, axes, result);
    return result;
  };
  const Scope scope(*this);
  const Forwards source(from), target(to);
  Tensor values = source.view;
  if (!source.reversed.empty()) {
    values = flipped(Input(values, TypeOf(from)), source.reversed);
  }
  if (!target.reversed.empty()) {
    const Tensor whole = TemporaryLike(to, TypeOf(to));
    Call(aclnn::kInplaceCopy, whole, WithStorage(values));
    values = flipped(whole, target.reversed);
  }
  Call(aclnn::kInplaceCopy, target.view, WithStorage(values));
}

void Sequence::Fill(const treadle_tensor& dense, Scalar value) {
  if (ElementCount(dense) > 0) Call(aclnn::kInplaceFillScalar, dense, value);
}

void Sequence::Finish() {
  for (const auto& [output, values] : deliveries_) Copy(output, values);
  deliveries_.clear();
  temporaries_.clear();
  used_ = 0;
}

void Sequence::Run(const treadle_operator* op, const void* args) {
  if (!ok()) return;
  Context context = context_;
  context.provider = nullptr;
  context.weights_are_constant = 0;
  context.workspace = Scratch(0);
  treadle_status status = TREADLE_OK;
  if (launching()) {
    context.workspace_size -= used_;
    // Too late for a refusal, since an earlier step may have written an output.
    if (treadle_call(op, &context, args) != TREADLE_OK) {
      status = TREADLE_DEVICE_ERROR;
    }
  } else {
    size_t size = 0;
    status = treadle_workspace_size(op, &context, args, &size);
    Scratch(size);
  }
  if (status != TREADLE_OK) Fail(status, treadle_last_error());
}

bool Sequence::Has(const OperatorSymbols& op) {
  if (op.plan() == nullptr || op.launch() == nullptr) {
    Refuse(std::string("this CANN has no ") + op.name() +
           OperatorPackageAdvice());
  }
  return ok();
}

void Sequence::Execute(const OperatorSymbols& op, uint64_t size,
                       AclExecutor* executor) {
  // The stream runs one call at a time, so later temporaries may reuse this.
  void* scratch = Scratch(size);
  if (!launching() || !ok()) return Discard(executor);
  Check(op.launch()(size > 0 ? scratch : nullptr, size, executor, stream()),
        op.name());
}

bool Sequence::Check(int result, const char* function) {
  if (result != 0) {
    Fail(TREADLE_DEVICE_ERROR,
         DescribeAclFailure(result, function) +
             (IsMissingKernel(result) ? OperatorPackageAdvice() : ""));
  }
  return ok();
}

void Sequence::Refuse(std::string reason) {
  Fail(TREADLE_UNSUPPORTED, std::move(reason));
}

void Sequence::Fail(treadle_status status, std::string text) {
  if (!ok()) return;
  status_ = status;
  failure_ = std::move(text);
}

}  // namespace treadle::ascend
