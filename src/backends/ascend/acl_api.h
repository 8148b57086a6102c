// What Treadle calls in libascendcl, declared here so that it builds without
// CANN. An enumeration is passed as an int.
#ifndef TREADLE_BACKENDS_ASCEND_ACL_API_H_
#define TREADLE_BACKENDS_ASCEND_ACL_API_H_

#include <cstddef>
#include <cstdint>

// Each entry is a function's name and type.
#define TREADLE_ACL_FUNCTIONS(X)                      \
  X(aclInit, int(const char*))                        \
  X(aclGetRecentErrMsg, const char*())                \
  X(aclrtGetSocName, const char*())                   \
  X(aclrtGetDeviceCount, int(uint32_t*))              \
  X(aclrtGetDeviceInfo, int(uint32_t, int, int64_t*)) \
  X(aclrtGetDevice, int(int32_t*))                    \
  X(aclrtSetDevice, int(int32_t))                     \
  X(aclrtSynchronizeDevice, int())                    \
  X(aclrtCreateStream, int(void**))                   \
  X(aclrtDestroyStream, int(void*))                   \
  X(aclrtSynchronizeStream, int(void*))               \
  X(aclrtMalloc, int(void**, size_t, int))            \
  X(aclrtFree, int(void*))                            \
  X(aclrtMemcpy, int(void*, size_t, const void*, size_t, int))

namespace treadle::ascend {

inline constexpr int kAclAlreadyInitialized = 100002;
inline constexpr int kAclOutOfMemory = 207001;
inline constexpr int kAclVectorCoreCount = 201;
inline constexpr int kAclHugePagesFirst = 0;
inline constexpr int kAclHostToDevice = 1;
inline constexpr int kAclDeviceToHost = 2;
inline constexpr int kAclPlainFormat = 2;

inline constexpr int kAclUndefinedType = -1;
inline constexpr int kAclFloat32 = 0;
inline constexpr int kAclFloat16 = 1;
inline constexpr int kAclInt8 = 2;
inline constexpr int kAclInt32 = 3;
inline constexpr int kAclInt16 = 6;
inline constexpr int kAclInt64 = 9;
inline constexpr int kAclBool = 12;
inline constexpr int kAclBFloat16 = 27;

template <typename Function>
using Pointer = Function*;

#define TREADLE_DECLARE_POINTER(name, ...) Pointer<__VA_ARGS__> name = nullptr;

struct AclApi {
  TREADLE_ACL_FUNCTIONS(TREADLE_DECLARE_POINTER)
};

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACL_API_H_
