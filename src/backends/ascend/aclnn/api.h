// What Treadle calls in CANN's operator libraries, declared here so that it
// builds without them. Their tensors, scalars and executors are opaque.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_API_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_API_H_

#include <cstdint>
#include <mutex>
#include <string>

#include "backends/ascend/acl_api.h"

namespace treadle::ascend {

struct AclTensor;
struct AclScalar;
struct AclIntArray;
struct AclTensorList;
struct AclExecutor;

#define TREADLE_NNOPBASE_FUNCTIONS(X)                                       \
  X(aclCreateTensor,                                                        \
    AclTensor*(const int64_t*, uint64_t, int, const int64_t*, int64_t, int, \
               const int64_t*, uint64_t, void*))                            \
  X(aclCreateScalar, AclScalar*(void*, int))                                \
  X(aclCreateIntArray, AclIntArray*(const int64_t*, uint64_t))              \
  X(aclCreateTensorList, AclTensorList*(const AclTensor* const*, uint64_t)) \
  X(aclDestroyTensorList, int(const AclTensorList*))                        \
  X(aclDestroyTensor, int(const AclTensor*))                                \
  X(aclDestroyScalar, int(const AclScalar*))                                \
  X(aclDestroyIntArray, int(const AclIntArray*))                            \
  X(aclSetAclOpExecutorRepeatable, int(AclExecutor*))                       \
  X(aclDestroyAclOpExecutor, int(AclExecutor*))

struct NnopbaseApi {
  TREADLE_NNOPBASE_FUNCTIONS(TREADLE_DECLARE_POINTER)
};

// Null if CANN's operator libraries have loaded, or else the reason, which is
// never freed. Call the rest of this file only after it has returned null.
const char* AclnnUnavailable();

const NnopbaseApi& Nnopbase();

// Ends a message on an operator that CANN cannot find.
std::string OperatorPackageAdvice();

// Whether an aclnn result says that CANN has found no kernel for the operator.
constexpr bool IsMissingKernel(int result) {
  constexpr int kKernelNotFound = 561003;
  constexpr int kKernelPackageNotFound = 561112;
  return result == kKernelNotFound || result == kKernelPackageNotFound;
}

// An operator's two functions, which are null if this CANN lacks them.
class OperatorSymbols {
 public:
  using Launch = int(void* workspace, uint64_t size, AclExecutor*,
                     void* stream);

  constexpr explicit OperatorSymbols(const char* name) : name_(name) {}

  const char* name() const { return name_; }
  void* plan() const;
  Launch* launch() const;

 private:
  void Resolve() const;

  const char* name_;
  mutable std::once_flag resolved_;
  mutable void* plan_ = nullptr;
  mutable void* launch_ = nullptr;
};

// `Params` are those of <name>GetWorkspaceSize, less the size and the executor.
template <typename... Params>
struct AclnnOperator : OperatorSymbols {
  using Plan = int(Params..., uint64_t*, AclExecutor**);
  using OperatorSymbols::OperatorSymbols;
};

namespace aclnn {

using T = const AclTensor*;
using S = const AclScalar*;
using Ints = const AclIntArray*;
using List = const AclTensorList*;

#define TREADLE_ACLNN_OPERATOR(name, ...) \
  inline constinit const AclnnOperator<__VA_ARGS__> k##name("aclnn" #name)

TREADLE_ACLNN_OPERATOR(Add, T, T, S, T);
TREADLE_ACLNN_OPERATOR(AddRmsNorm, T, T, T, double, T, T, T);
TREADLE_ACLNN_OPERATOR(Addmm, T, T, T, S, S, T, int8_t);
TREADLE_ACLNN_OPERATOR(Adds, T, S, S, T);
TREADLE_ACLNN_OPERATOR(ApplyAdamWV2, T, T, T, T, T, T, float, float, float,
                       float, float, bool, bool);
TREADLE_ACLNN_OPERATOR(ApplyRotaryPosEmbV2, T, T, T, T, int64_t, const char*);
TREADLE_ACLNN_OPERATOR(Clamp, T, S, S, T);
TREADLE_ACLNN_OPERATOR(Div, T, T, T);
TREADLE_ACLNN_OPERATOR(Flip, T, Ints, T);
TREADLE_ACLNN_OPERATOR(GemmaRmsNorm, T, T, double, T, T);
TREADLE_ACLNN_OPERATOR(IndexSelect, T, int64_t, T, T);
TREADLE_ACLNN_OPERATOR(InplaceCopy, T, T);
TREADLE_ACLNN_OPERATOR(InplaceFillScalar, T, S);
TREADLE_ACLNN_OPERATOR(InplaceMaskedFillScalar, T, T, S);
TREADLE_ACLNN_OPERATOR(InplaceTriu, T, int64_t);
TREADLE_ACLNN_OPERATOR(Matmul, T, T, T, int8_t);
TREADLE_ACLNN_OPERATOR(Mul, T, T, T);
TREADLE_ACLNN_OPERATOR(Muls, T, S, T);
TREADLE_ACLNN_OPERATOR(NeTensor, T, T, T);
TREADLE_ACLNN_OPERATOR(ReduceSum, T, Ints, bool, int, T);
TREADLE_ACLNN_OPERATOR(RmsNorm, T, T, double, T, T);
TREADLE_ACLNN_OPERATOR(RmsNormGrad, T, T, T, T, T, T);
TREADLE_ACLNN_OPERATOR(RopeWithSinCosCache, T, T, T, T, Ints, int64_t, bool, T,
                       T);
TREADLE_ACLNN_OPERATOR(SWhere, T, T, T, T);
TREADLE_ACLNN_OPERATOR(Softmax, T, int64_t, T);
TREADLE_ACLNN_OPERATOR(SoftmaxBackward, T, T, int64_t, T);
TREADLE_ACLNN_OPERATOR(SwiGlu, T, int64_t, T);
TREADLE_ACLNN_OPERATOR(SwiGluGrad, T, T, int64_t, T);

}  // namespace aclnn
}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_API_H_
