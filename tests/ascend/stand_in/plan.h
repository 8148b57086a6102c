// The two phases of an aclnn operator. An argument that CANN's documents or
// sources rule out is a fault, and so is one whose result they leave open.
#ifndef TREADLE_TESTS_ASCEND_STAND_IN_PLAN_H_
#define TREADLE_TESTS_ASCEND_STAND_IN_PLAN_H_

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "ascend/stand_in/state.h"
#include "ascend/stand_in/view.h"

namespace treadle::stand_in {

// Of a tensor, a scalar, an array, a list or an executor. None is given out
// twice.
using Handle = const void*;

// What a stream is to run.
struct Work {
  std::string name;
  std::vector<View> inputs, outputs;
  uint64_t workspace_size = 0;
  std::function<void()> compute;
};

// Checks the workspace now, and the addresses when the stream gets there.
int Launch(Work work, void* workspace, uint64_t size, void* stream,
           const std::function<void()>& done = {});

// Whether StandInFailCall wants this call to fail.
bool MustFail();

class Plan {
 public:
  Plan(const char* function, uint64_t* size, Handle* executor);

  // Dense and aligned tensors. An output overlaps no other.
  View In(Handle tensor);
  View Out(Handle tensor);
  // Tensors of any layout.
  View StridedIn(Handle tensor);
  View StridedOut(Handle tensor);
  double Number(Handle scalar);
  Shape Integers(Handle array);
  // The tensors of a list, to be passed to In or Out.
  std::vector<Handle> Members(Handle list);

  void Require(bool condition, const char* expectation);
  int Finish(std::function<void()> compute);

 private:
  View Take(Handle tensor, bool dense, std::vector<View>* list);

  std::unique_lock<std::recursive_mutex> lock_ = Lock();
  Work work_;
  std::vector<Handle> arguments_;
  uint64_t* size_;
  Handle* executor_;
  int error_ = 0;
};

int RunExecutor(const char* name, void* workspace, uint64_t size,
                Handle executor, void* stream);

}  // namespace treadle::stand_in

// Defines the second phase, and begins the first, whose body starts with
// STAND_IN_PLAN(p).
#define STAND_IN_OPERATOR(name, ...)                                          \
  STAND_IN_API int aclnn##name(void* workspace, uint64_t size,                \
                               Handle executor, void* stream) {               \
    return RunExecutor("aclnn" #name, workspace, size, executor, stream);     \
  }                                                                           \
  STAND_IN_API int aclnn##name##GetWorkspaceSize(__VA_ARGS__, uint64_t* size, \
                                                 Handle* executor)
#define STAND_IN_PLAN(variable) Plan variable(__func__, size, executor)

#endif  // TREADLE_TESTS_ASCEND_STAND_IN_PLAN_H_
