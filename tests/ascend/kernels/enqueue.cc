// The only part of the simulated kernels that depends on the target.
#include "ascend/kernels/enqueue.h"

#include "ascend/kernels/checker.h"
#include "ascend/stand_in/stand_in.h"
#include "backends/ascend/chip.h"

namespace treadle::checker {

void Enqueue(const char* name, int cores, void* stream,
             const std::function<void()>& kernel) {
  const int error = stand_in::Enqueue(stream, [=] {
    const Report report = RunChecked(
        {ascend::kVectorBufferBytes, &StandInRequireLive}, cores, kernel);
    if (!report.fault.empty()) {
      StandInFault("%s: %s", name, report.fault.c_str());
    }
  });
  if (error != 0) StandInSetLastError(error);
}

}  // namespace treadle::checker
