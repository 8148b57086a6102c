// Puts a checked kernel on a stream of the stand-in.
#ifndef TREADLE_TESTS_ASCEND_KERNELS_ENQUEUE_H_
#define TREADLE_TESTS_ASCEND_KERNELS_ENQUEUE_H_

#include <functional>

// Sets what aclrtGetLastError next returns on this thread.
extern "C" __attribute__((visibility("default"))) void StandInSetLastError(
    int error);

namespace treadle::checker {

// A fault of the kernel becomes one of the stand-in.
void Enqueue(const char* name, int cores, void* stream,
             const std::function<void()>& kernel);

}  // namespace treadle::checker

#endif  // TREADLE_TESTS_ASCEND_KERNELS_ENQUEUE_H_
