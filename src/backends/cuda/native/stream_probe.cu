// The yardstick: 16-byte loads and stores, and nothing else.
#include "backends/cuda/native/access.cuh"

namespace treadle::cuda {
namespace {

constexpr int kSources = 4;
constexpr int kDestinations = 3;

struct Params {
  const uint4* sources[kSources];
  uint4* destinations[kDestinations];
  int64_t count;
};

template <int kEach, int kRead>
__global__ void ProbeKernel(const __grid_constant__ Params p) {
  const int64_t first = int64_t{blockIdx.x} * blockDim.x * kEach + threadIdx.x;
  WaitForEarlierKernels();
  uint4 pieces[kEach][kRead] = {};
  TREADLE_UNROLLED (k, kEach) {
    TREADLE_UNROLLED (s, kRead) {
      if (first + k * blockDim.x < p.count)
        pieces[k][s] = p.sources[s][first + k * blockDim.x];
    }
  }
  TREADLE_UNROLLED (k, kEach) {
    uint4 x = {};
    for (const uint4& piece : pieces[k])
      x = {x.x ^ piece.x, x.y ^ piece.y, x.z ^ piece.z, x.w ^ piece.w};
    for (uint4* destination : p.destinations) {
      if (destination != nullptr && first + k * blockDim.x < p.count)
        destination[first + k * blockDim.x] = x;
    }
    // With no destination, this keeps the loads.
    if (x.x + x.y + x.z + x.w == 0x9e3779b9U) __nanosleep(1);
  }
}

struct StreamProbe : AlwaysTuned {
  static treadle_status Run(const Context& context, const StreamProbeArgs& a) {
    Params p{
        {}, {}, ElementCount(*a.source0) * SizeOf(TypeOf(*a.source0)) / 16};
    int read = 0;
    for (const treadle_tensor* source :
         {a.source0, a.source1, a.source2, a.source3}) {
      if (source != nullptr)
        p.sources[read++] = static_cast<const uint4*>(source->data);
    }
    int written = 0;
    for (const treadle_tensor* destination :
         {a.destination0, a.destination1, a.destination2}) {
      if (destination != nullptr)
        p.destinations[written++] = static_cast<uint4*>(destination->data);
    }
    const int each = Knob("K_PROBE_EACH", 1);
    const int threads = Knob("K_PROBE_THREADS", 256);
    void (*const kernels[][kSources])(Params) = {
        {ProbeKernel<1, 1>, ProbeKernel<1, 2>, ProbeKernel<1, 3>,
         ProbeKernel<1, 4>},
        {ProbeKernel<2, 1>, ProbeKernel<2, 2>, ProbeKernel<2, 3>,
         ProbeKernel<2, 4>}};
    return Launch(kernels[each - 1][read - 1],
                  {CeilDiv(p.count, threads * each), dim3(threads)}, context,
                  DeviceOf(*a.source0), p);
  }
};
const Registration<StreamProbe, OpList<StreamProbeArgs>> kStreamProbe;

}  // namespace
}  // namespace treadle::cuda
