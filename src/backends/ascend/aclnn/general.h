// CANN's general operators, of which several families build their steps.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_GENERAL_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_GENERAL_H_

#include <cstdint>

#include "backends/ascend/aclnn/api.h"

namespace treadle::ascend::aclnn {

TREADLE_ACLNN_OPERATOR(Amax, T, Ints, bool, T);
TREADLE_ACLNN_OPERATOR(Arange, S, S, S, T);
TREADLE_ACLNN_OPERATOR(EqScalar, T, S, T);
TREADLE_ACLNN_OPERATOR(EqTensor, T, T, T);
TREADLE_ACLNN_OPERATOR(Exp, T, T);
TREADLE_ACLNN_OPERATOR(GtScalar, T, S, T);
TREADLE_ACLNN_OPERATOR(GtTensor, T, T, T);
TREADLE_ACLNN_OPERATOR(InplaceAdd, T, T, S);
TREADLE_ACLNN_OPERATOR(Log, T, T);
TREADLE_ACLNN_OPERATOR(LogicalOr, T, T, T);
TREADLE_ACLNN_OPERATOR(MaxDim, T, int64_t, bool, T, T);
TREADLE_ACLNN_OPERATOR(Maximum, T, T, T);
TREADLE_ACLNN_OPERATOR(Sigmoid, T, T);
TREADLE_ACLNN_OPERATOR(Tanh, T, T);

}  // namespace treadle::ascend::aclnn

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_GENERAL_H_
