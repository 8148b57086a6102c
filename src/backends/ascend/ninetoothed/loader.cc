#include "backends/ascend/ninetoothed/loader.h"

#include "backends/ascend/ninetoothed/rt_api.h"
#include "backends/ascend/runtime.h"
#include "core/tensor.h"

namespace treadle::ascend {
namespace {

struct RtApi {
  RtApi() {
#define TREADLE_BIND(name, ...)                                      \
  name = reinterpret_cast<decltype(name)>(FindRuntimeSymbol(#name)); \
  if ((name) == nullptr) missing = "CANN's runtime has no " #name;
    TREADLE_RT_FUNCTIONS(TREADLE_BIND)
#undef TREADLE_BIND
  }

  TREADLE_RT_FUNCTIONS(TREADLE_DECLARE_POINTER)
  const char* missing = nullptr;
};

const RtApi& Rt() {
  static const RtApi kApi;
  return kApi;
}

}  // namespace

const char* LoaderUnavailable() {
  const char* missing = RuntimeUnavailable();
  return missing != nullptr ? missing : Rt().missing;
}

treadle_status LoadedKernel::Register(std::string_view image,
                                      const char* entry) {
  uint32_t length = 0;
  const int result = Rt().rtGetC2cCtrlAddr(&control_address_, &length);
  // A chip may lack it. Only kernels whose cores wait for each other use it.
  if (result != kRtNotSupported) {
    TREADLE_RETURN_IF_ERROR(CheckAcl(result, "rtGetC2cCtrlAddr"));
  }
  if (binary_ == nullptr) {
    const RtBinary binary{kRtVectorKernelMagic, 0, image.data(), image.size()};
    void* handle = nullptr;
    TREADLE_RETURN_IF_ERROR(CheckAcl(Rt().rtDevBinaryRegister(&binary, &handle),
                                     "rtDevBinaryRegister"));
    binary_ = handle;
    unique_name_ =
        "treadle_" + std::to_string(reinterpret_cast<uintptr_t>(this));
  }
  TREADLE_RETURN_IF_ERROR(CheckAcl(
      Rt().rtFunctionRegister(binary_, this, unique_name_.c_str(), entry, 0),
      "rtFunctionRegister"));
  is_registered_ = true;
  return TREADLE_OK;
}

treadle_status LoadedKernel::Launch(uint32_t blocks,
                                    std::span<std::byte> arguments,
                                    void* stream) const {
  return CheckAcl(Rt().rtKernelLaunch(this, blocks, arguments.data(),
                                      arguments.size(), nullptr, stream),
                  "rtKernelLaunch");
}

}  // namespace treadle::ascend
