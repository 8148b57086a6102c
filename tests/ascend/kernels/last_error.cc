// The part of the stand-in through which a launch, which returns nothing,
// fails.
#include <utility>

#include "ascend/kernels/enqueue.h"
#include "ascend/stand_in/stand_in.h"

namespace {
thread_local int last_launch_error = 0;
}  // namespace

STAND_IN_API void StandInSetLastError(int error) { last_launch_error = error; }

STAND_IN_API int aclrtGetLastError(int /*level*/) {
  return std::exchange(last_launch_error, 0);
}
