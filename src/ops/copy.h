// copy, lowered to rows that are as long as they can be.
#ifndef TREADLE_OPS_COPY_H_
#define TREADLE_OPS_COPY_H_

#include <cstdint>

#include "core/rows.h"
#include "ops/op_list.h"
#include "treadle/ops/copy.h"

namespace treadle {

struct CopyProblem {
  bool is_dense() const { return x.step == 1 && out.step == 1; }

  Device device;
  RowShape rows;
  int64_t width = 0;
  Operand x, out;
};

inline CopyProblem Lower(const CopyArgs& a) {
  CopyProblem p;
  p.device = DeviceOf(*a.x);
  p.width = BindElements(*a.out, {{a.x, &p.x}, {a.out, &p.out}}, &p.rows);
  return p;
}

using CopyOps = OpList<CopyArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_COPY_H_
