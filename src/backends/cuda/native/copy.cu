// copy. A conversion is a ScaledSum with nothing to scale or to sum.
#include <cstdint>

#include "backends/common/device_steps.h"
#include "backends/cuda/native/rows.cuh"
#include "ops/copy.h"

namespace treadle::cuda {
namespace {

struct Params : CopyProblem {
  PackGrid grid;
};

// A thread copies one unit, in which the strides and steps are counted.
template <typename Unit>
__global__ void CopyKernel(const __grid_constant__ Params p, Overlap overlap) {
  int64_t row;
  int64_t column;
  if (!p.grid.Find(row, column)) return;
  const auto [x_at, out_at] = RowOffsets(p.rows, row, p.x, p.out);
  WaitAndLaunchNext(overlap);
  static_cast<Unit*>(p.out.data)[out_at + column * p.out.step] =
      static_cast<const Unit*>(p.x.data)[x_at + column * p.x.step];
}

// Joins dense elements into units of up to 16 bytes, and returns their size.
int64_t JoinElements(CopyProblem& p) {
  const int64_t size = SizeOf(p.x.dtype);
  if (!p.is_dense()) return size;
  int64_t bytes = sizeof(uint4) | p.width * size;
  for (const Operand* operand : {&p.x, &p.out}) {
    bytes |= reinterpret_cast<intptr_t>(operand->data);
    for (int axis = 0; axis < p.rows.rank; ++axis)
      bytes |= operand->strides[axis] * size;
  }
  const int64_t unit = bytes & -bytes, count = unit / size;
  p.width /= count;
  for (Operand* operand : {&p.x, &p.out}) {
    for (int64_t& stride : operand->strides) stride /= count;
  }
  return unit;
}

struct Copier : AlwaysTuned {
  static treadle_status Run(const Context& context, const CopyArgs& a) {
    if (a.x->dtype != a.out->dtype)
      return RunScaledSum(context, {.x = Tensor(*a.x), .out = Tensor(*a.out)});
    CopyProblem p = Lower(a);
    const int64_t unit = JoinElements(p);
    const PackGrid grid(p.rows.count, p.width);
    return Launch(unit == 16  ? CopyKernel<uint4>
                  : unit == 8 ? CopyKernel<uint64_t>
                  : unit == 4 ? CopyKernel<uint32_t>
                  : unit == 2 ? CopyKernel<uint16_t>
                              : CopyKernel<uint8_t>,
                  grid.ToLaunch(p.device), context, p.device, Params{p, grid});
  }
};
const Registration<Copier, CopyOps> kCopy;

}  // namespace
}  // namespace treadle::cuda
