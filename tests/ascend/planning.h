// Plans one of the stand-in's operators directly, to test its limits:
//
//   FaultOfPlanning("Exp", DenseOperand{kI32, {4}}, DenseOperand{kI32, {4}})
#ifndef TREADLE_TESTS_ASCEND_PLANNING_H_
#define TREADLE_TESTS_ASCEND_PLANNING_H_

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "ascend/arena.h"
#include "ascend/stand_in/view.h"

extern "C" {
const void* aclCreateTensor(const int64_t* shape, uint64_t rank, int type,
                            const int64_t* strides, int64_t offset, int format,
                            const int64_t* storage_shape, uint64_t storage_rank,
                            void* storage);
const void* aclCreateScalar(void* value, int type);
int aclDestroyTensor(const void* tensor);
int aclDestroyScalar(const void* scalar);
int aclSetAclOpExecutorRepeatable(const void* executor);
int aclDestroyAclOpExecutor(const void* executor);
}

namespace treadle::stand_in {

// A dense tensor, with no memory behind it.
struct DenseOperand {
  Type type;
  Shape shape;
};

struct ScalarOperand {
  int64_t value;
};

class PlanningArguments {
 public:
  PlanningArguments() = default;
  PlanningArguments(const PlanningArguments&) = delete;
  PlanningArguments& operator=(const PlanningArguments&) = delete;
  ~PlanningArguments() {
    for (const void* tensor : tensors_) aclDestroyTensor(tensor);
    for (const void* scalar : scalars_) aclDestroyScalar(scalar);
  }

  const void* Convert(const DenseOperand& operand) {
    constexpr int kPlain = 2;
    const Shape& shape = operand.shape;
    Shape strides(shape.size(), 1);
    for (size_t axis = shape.size() - 1; axis > 0; --axis) {
      strides[axis - 1] = strides[axis] * shape[axis];
    }
    auto* const data = reinterpret_cast<void*>((tensors_.size() + 1) << 40);
    return tensors_.emplace_back(aclCreateTensor(
        shape.data(), shape.size(), operand.type, strides.data(), 0, kPlain,
        shape.data(), shape.size(), data));
  }
  const void* Convert(ScalarOperand operand) {
    return scalars_.emplace_back(aclCreateScalar(&operand.value, kI64));
  }
  static const void* Convert(std::nullptr_t) { return nullptr; }
  template <typename Attribute>
  static Attribute Convert(Attribute attribute) {
    return attribute;
  }

 private:
  std::vector<const void*> tensors_, scalars_;
};

// Empty if aclnn<name> takes the arguments. An attribute must have the very
// type of its parameter.
template <typename... Args>
std::string FaultOfPlanning(const std::string& name, const Args&... args) {
  PlanningArguments arguments;
  using Function =
      int(decltype(arguments.Convert(args))..., uint64_t*, const void**);
  auto* const plan = reinterpret_cast<Function*>(
      dlsym(RTLD_DEFAULT, ("aclnn" + name + "GetWorkspaceSize").c_str()));
  if (plan == nullptr) return "no such operator";
  aclrtSetDevice(0);
  uint64_t size = 0;
  const void* executor = nullptr;
  if (plan(arguments.Convert(args)..., &size, &executor) == 0) {
    aclSetAclOpExecutorRepeatable(executor);
    aclDestroyAclOpExecutor(executor);
  }
  return StandInTakeFaults();
}

}  // namespace treadle::stand_in

#endif  // TREADLE_TESTS_ASCEND_PLANNING_H_
