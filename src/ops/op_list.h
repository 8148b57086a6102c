// Names a family of operators by the types of their arguments.
#ifndef TREADLE_OPS_OP_LIST_H_
#define TREADLE_OPS_OP_LIST_H_

namespace treadle {

template <typename... Args>
struct OpList {};

}  // namespace treadle

#endif  // TREADLE_OPS_OP_LIST_H_
