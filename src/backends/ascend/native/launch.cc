#include "backends/ascend/native/launch.h"

#include "backends/ascend/library.h"
#include "backends/ascend/runtime.h"

namespace treadle::ascend::native {
namespace {

constexpr size_t kMaxArgsBytes = 4096;
constexpr int kAclThreadLevel = 0;

template <typename Args>
using Launcher = void(const Args*, void* stream);

#define TREADLE_DECLARE_LAUNCHER(name) \
  Launcher<name##Args>* launch##name = nullptr;
#define TREADLE_BIND_LAUNCHER(name) \
  library.Bind("TreadleLaunch" #name, &launch##name);

struct Kernels {
  Kernels(){TREADLE_ASCEND_KERNELS(TREADLE_BIND_LAUNCHER)}

  Library library {
    "libtreadle_ascend_kernels.so"
  };
  TREADLE_ASCEND_KERNELS(TREADLE_DECLARE_LAUNCHER)
};

// Never destroyed: a call may still be running when the process exits.
const Kernels& TheKernels() {
  static const auto* const kernels = new Kernels;
  return *kernels;
}

// A launch returns nothing, and leaves its failure as the thread's last error.
int TakeLastError() {
  static auto* const take =
      reinterpret_cast<int (*)(int)>(FindRuntimeSymbol("aclrtGetLastError"));
  return take != nullptr ? take(kAclThreadLevel) : 0;
}

template <typename Args>
treadle_status Start(Launcher<Args>* launcher, const Context& context,
                     Device device, const Args& args) {
  static_assert(sizeof(Args) <= kMaxArgsBytes);
  if (args.layout.cores == 0) return TREADLE_OK;
  const DeviceGuard guard(device.index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  TakeLastError();  // Of an earlier call, which has reported it.
  launcher(&args, context.stream);
  return CheckAcl(TakeLastError(), "the launch of a kernel");
}

}  // namespace

const char* KernelProvider::Unavailable() {
  if (const char* missing = RuntimeUnavailable()) return missing;
  const std::string& error = TheKernels().library.error();
  return error.empty() ? nullptr : error.c_str();
}

#define TREADLE_DEFINE_LAUNCH(name)                                 \
  treadle_status Launch(const Context& context, Device device,      \
                        const name##Args& args) {                   \
    return Start(TheKernels().launch##name, context, device, args); \
  }
TREADLE_ASCEND_KERNELS(TREADLE_DEFINE_LAUNCH)

}  // namespace treadle::ascend::native
