// Starts kernels, which live in a library of their own: it needs CANN's runtime
// to load, and this module must load without it.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_LAUNCH_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_LAUNCH_H_

#include "backends/ascend/native/kernels/args.h"
#include "backends/common/provider.h"

namespace treadle::ascend::native {

struct KernelProvider : NativeProvider {
  static constexpr bool kIsBatchInvariant = false;
  static const char* Unavailable();
};

// Each does nothing if the layout has no cores.
#define TREADLE_DECLARE_LAUNCH(name)                           \
  treadle_status Launch(const Context& context, Device device, \
                        const name##Args& args);
TREADLE_ASCEND_KERNELS(TREADLE_DECLARE_LAUNCH)
#undef TREADLE_DECLARE_LAUNCH

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_LAUNCH_H_
