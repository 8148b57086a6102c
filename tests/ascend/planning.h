// Plans or runs one of the stand-in's operators directly, to test its limits:
//
//   FaultOfPlanning("Exp", DenseOperand{kI32, {4}}, DenseOperand{kI32, {4}})
#ifndef TREADLE_TESTS_ASCEND_PLANNING_H_
#define TREADLE_TESTS_ASCEND_PLANNING_H_

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "ascend/arena.h"
#include "ascend/stand_in/view.h"

extern "C" {
const void* aclCreateTensor(const int64_t* shape, uint64_t rank, int type,
                            const int64_t* strides, int64_t offset, int format,
                            const int64_t* storage_shape, uint64_t storage_rank,
                            void* storage);
const void* aclCreateScalar(void* value, int type);
const void* aclCreateTensorList(const void* const* tensors, uint64_t count);
const void* aclCreateIntArray(const int64_t* values, uint64_t count);
int aclDestroyIntArray(const void* array);
int aclDestroyTensorList(const void* list);
int aclDestroyTensor(const void* tensor);
int aclDestroyScalar(const void* scalar);
int aclSetAclOpExecutorRepeatable(const void* executor);
int aclDestroyAclOpExecutor(const void* executor);
}

namespace treadle::stand_in {

// A dense tensor, or dense matrices that were transposed to have this shape.
struct DenseOperand {
  Type type;
  Shape shape;
  bool is_transposed = false;
  void* data = nullptr;  // Planning needs none.
};

struct ListOperand {
  DenseOperand member;
};

struct ScalarOperand {
  int64_t value;
};

struct IntegersOperand {
  std::vector<int64_t> values;
};

class PlanningArguments {
 public:
  PlanningArguments() = default;
  PlanningArguments(const PlanningArguments&) = delete;
  PlanningArguments& operator=(const PlanningArguments&) = delete;
  ~PlanningArguments() {
    for (const void* tensor : tensors_) aclDestroyTensor(tensor);
    for (const void* scalar : scalars_) aclDestroyScalar(scalar);
    for (const void* list : lists_) aclDestroyTensorList(list);
    for (const void* array : arrays_) aclDestroyIntArray(array);
  }

  const void* Convert(const DenseOperand& operand) {
    return tensors_.emplace_back(Create(operand));
  }
  const void* Convert(const ListOperand& operand) {
    const void* member = Create(operand.member);
    return lists_.emplace_back(aclCreateTensorList(&member, 1));
  }
  const void* Convert(ScalarOperand operand) {
    return scalars_.emplace_back(aclCreateScalar(&operand.value, kI64));
  }
  const void* Convert(const IntegersOperand& operand) {
    return arrays_.emplace_back(
        aclCreateIntArray(operand.values.data(), operand.values.size()));
  }
  static const void* Convert(std::nullptr_t) { return nullptr; }
  template <typename Attribute>
  static Attribute Convert(Attribute attribute) {
    return attribute;
  }

 private:
  const void* Create(const DenseOperand& operand) const {
    constexpr int kPlain = 2;
    Shape stored = operand.shape;
    if (operand.is_transposed) std::swap(stored.end()[-1], stored.end()[-2]);
    Shape strides(stored.size(), 1);
    for (size_t axis = stored.size() - 1; axis > 0; --axis) {
      strides[axis - 1] = strides[axis] * stored[axis];
    }
    if (operand.is_transposed) std::swap(strides.end()[-1], strides.end()[-2]);
    const uintptr_t place = (tensors_.size() + lists_.size() + 1) << 40;
    return aclCreateTensor(
        operand.shape.data(), stored.size(), operand.type, strides.data(), 0,
        kPlain, stored.data(), stored.size(),
        operand.data != nullptr ? operand.data
                                : reinterpret_cast<void*>(place));
  }

  std::vector<const void*> tensors_, scalars_, lists_, arrays_;
};

// Plans aclnn<name>, gives the executor and its workspace's size to `finish`,
// and returns the faults. An attribute must have the very type of its
// parameter.
template <typename Finish, typename... Args>
std::string FaultOf(const Finish& finish, const std::string& name,
                    const Args&... args) {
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
    finish(executor, size);
  }
  return StandInTakeFaults();
}

// Empty if aclnn<name> takes the arguments.
template <typename... Args>
std::string FaultOfPlanning(const std::string& name, const Args&... args) {
  const auto discard = [](const void* executor, uint64_t /*size*/) {
    aclSetAclOpExecutorRepeatable(executor);
    aclDestroyAclOpExecutor(executor);
  };
  return FaultOf(discard, name, args...);
}

// Also runs it, on operands that have data.
template <typename... Args>
std::string FaultOfRunning(const std::string& name, const Args&... args) {
  const auto run = [&](const void* executor, uint64_t size) {
    using Launch = int(void*, uint64_t, const void*, void*);
    auto* const launch = reinterpret_cast<Launch*>(
        dlsym(RTLD_DEFAULT, ("aclnn" + name).c_str()));
    Arena arena;
    launch(arena.Allocate(size), size, executor, nullptr);
    aclrtSynchronizeStream(nullptr);
  };
  return FaultOf(run, name, args...);
}

}  // namespace treadle::stand_in

#endif  // TREADLE_TESTS_ASCEND_PLANNING_H_
