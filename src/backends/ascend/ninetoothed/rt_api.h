// What Treadle calls in libruntime, declared here so that it builds without
// CANN.
#ifndef TREADLE_BACKENDS_ASCEND_NINETOOTHED_RT_API_H_
#define TREADLE_BACKENDS_ASCEND_NINETOOTHED_RT_API_H_

#include <cstdint>

// Each entry is a function's name and type.
#define TREADLE_RT_FUNCTIONS(X)                                  \
  X(rtDevBinaryRegister, int(const RtBinary*, void**))           \
  X(rtFunctionRegister,                                          \
    int(void*, const void*, const char*, const void*, uint32_t)) \
  X(rtGetC2cCtrlAddr, int(uint64_t*, uint32_t*))                 \
  X(rtKernelLaunch, int(const void*, uint32_t, void*, uint32_t, void*, void*))

namespace treadle::ascend {

inline constexpr uint32_t kRtVectorKernelMagic = 0x41415246;
inline constexpr int kRtNotSupported = 207000;

struct RtBinary {
  uint32_t magic;
  uint32_t version;
  const void* data;
  uint64_t length;
};

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_NINETOOTHED_RT_API_H_
