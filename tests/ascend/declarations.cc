// Compiles only if our declarations of the runtime agree with CANN's headers.
#include <acl/acl_rt.h>
#include <acl/error_codes/rt_error_codes.h>
#include <torch_npu/csrc/inductor/mlir/hacl_rt.h>

#include <cstddef>
#include <type_traits>

#include "backends/ascend/acl_api.h"
#include "backends/ascend/ninetoothed/rt_api.h"

namespace treadle::ascend {
namespace {

template <typename T>
struct AsDeclared {
  using Type =
      std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>;
};
template <>
struct AsDeclared<const rtDevBinary_t*> {
  using Type = const RtBinary*;
};
// We always pass null for it.
template <>
struct AsDeclared<rtSmDesc_t*> {
  using Type = void*;
};

template <typename Function>
struct InOurTypes;

template <typename Result, typename... Params>
struct InOurTypes<Result(Params...)> {
  using Type =
      typename AsDeclared<Result>::Type(typename AsDeclared<Params>::Type...);
};

#define TREADLE_CHECK_DECLARATION(name, ...) \
  static_assert(                             \
      std::is_same_v<InOurTypes<decltype(::name)>::Type, __VA_ARGS__>, #name);
TREADLE_ACL_FUNCTIONS(TREADLE_CHECK_DECLARATION)
TREADLE_RT_FUNCTIONS(TREADLE_CHECK_DECLARATION)

// As the bridge to ATB is given it in the tests.
TREADLE_CHECK_DECLARATION(aclrtCtxGetCurrentDefaultStream, int(void**))

static_assert(kAclAlreadyInitialized == ACL_ERROR_REPEAT_INITIALIZE);
static_assert(kAclOutOfMemory == ACL_ERROR_RT_MEMORY_ALLOCATION);
static_assert(kAclVectorCoreCount == ACL_DEV_ATTR_VECTOR_CORE_NUM);
static_assert(kAclHugePagesFirst == ACL_MEM_MALLOC_HUGE_FIRST);
static_assert(kAclHostToDevice == ACL_MEMCPY_HOST_TO_DEVICE);
static_assert(kAclDeviceToHost == ACL_MEMCPY_DEVICE_TO_HOST);
static_assert(kAclPlainFormat == ACL_FORMAT_ND);
static_assert(kAclUndefinedType == ACL_DT_UNDEFINED);
static_assert(kAclFloat32 == ACL_FLOAT);
static_assert(kAclFloat16 == ACL_FLOAT16);
static_assert(kAclInt8 == ACL_INT8);
static_assert(kAclInt16 == ACL_INT16);
static_assert(kAclInt32 == ACL_INT32);
static_assert(kAclInt64 == ACL_INT64);
static_assert(kAclBool == ACL_BOOL);
static_assert(kAclBFloat16 == ACL_BF16);

static_assert(kRtVectorKernelMagic == RT_DEV_BINARY_MAGIC_ELF_AIVEC);
static_assert(kRtNotSupported == ACL_ERROR_RT_FEATURE_NOT_SUPPORT);
static_assert(sizeof(RtBinary) == sizeof(rtDevBinary_t));
static_assert(offsetof(RtBinary, version) == offsetof(rtDevBinary_t, version));
static_assert(offsetof(RtBinary, data) == offsetof(rtDevBinary_t, data));
static_assert(offsetof(RtBinary, length) == offsetof(rtDevBinary_t, length));

}  // namespace
}  // namespace treadle::ascend
