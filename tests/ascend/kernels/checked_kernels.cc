// The file that the device compiler gets, on checked instructions.
#include "ascend/kernels/checked_isa.h"
#include "ascend/kernels/enqueue.h"

#define TREADLE_VECTOR_CORE
#define TREADLE_LAUNCH(kernel, cores, stream, args)                 \
  treadle::checker::Enqueue(#kernel, cores, stream, [copy = args] { \
    treadle::checked_isa::StartCore();                              \
    kernel(copy);                                                   \
  })

#include "backends/ascend/native/kernels/entry.cc"  // NOLINT
