// The little of CANN's header that the bridge to ATB needs.
#ifndef TREADLE_TESTS_ASCEND_STAND_IN_ATB_INCLUDE_ACL_ACL_H_
#define TREADLE_TESTS_ASCEND_STAND_IN_ATB_INCLUDE_ACL_ACL_H_

enum aclDataType : int { ACL_FLOAT = 0, ACL_INT32 = 3 };
enum aclFormat : int { ACL_FORMAT_NCHW = 0, ACL_FORMAT_ND = 2 };
using aclrtStream = void*;

extern "C" int aclrtCtxGetCurrentDefaultStream(aclrtStream* stream);

#endif  // TREADLE_TESTS_ASCEND_STAND_IN_ATB_INCLUDE_ACL_ACL_H_
