// Names a family of operators by the types of their arguments.
#ifndef TREADLE_OPS_OP_LIST_H_
#define TREADLE_OPS_OP_LIST_H_

namespace treadle {

template <typename... Args>
struct OpList {};

// False for the operators whose sums take another order than those of
// `attention`, or an order that padding changes.
template <typename Args>
inline constexpr bool kCanBeBatchInvariant = true;

}  // namespace treadle

#endif  // TREADLE_OPS_OP_LIST_H_
