// What Hopper's kernels of quantised weights share: the maps of their factors,
// and the way from a cluster's sums to the result.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_QUANTIZED_PRODUCT_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_QUANTIZED_PRODUCT_CUH_

#include <cstdint>

#include "backends/cuda/hopper/copy.cuh"
#include "backends/cuda/native/partials.cuh"
#include "backends/cuda/native/profile.cuh"
#include "backends/cuda/native/quantized_weight.cuh"

namespace treadle::cuda::hopper {

struct MappedProduct : QuantizedProduct {
  explicit MappedProduct(const QuantizedProduct& p)
      : QuantizedProduct(p),
        has_packed_out(p.out.dtype == p.dtype &&
                       Profile(p.columns).Add(p.out, {p.out_stride}).packed()) {
  }

  // A box has one line of each of its rows.
  treadle_status Map(int rows_of_x, int rows_of_weight) {
    const auto map = [](void* data, cuuint64_t count, cuuint64_t bytes,
                        cuuint64_t stride_bytes, int box, CUtensorMap* to) {
      const MapAxis axes[] = {{bytes / 2, 2, kPanelColumns},
                              {count, stride_bytes, box}};
      return EncodeMap(data, axes, to);
    };
    const DeviceGuard guard(device.index);
    TREADLE_RETURN_IF_ERROR(guard.status());
    TREADLE_RETURN_IF_ERROR(
        map(x, rows, 2 * depth, 2 * x_stride, rows_of_x, &x_map));
    return map(codes, columns, row_bytes, codes_stride, rows_of_weight,
               &codes_map);
  }

  bool has_packed_out;  // Whether four results are one aligned word of 64 bits.
  CUtensorMap x_map = {}, codes_map = {};
};

TREADLE_DEVICE void SyncFirstWarps(int warps) {
  asm volatile("bar.sync 1, %0;" ::"r"(warps * kWarp) : "memory");
}

// For each block's first warps; the others must have ended or be about to.
// Unlike SyncCluster(), it orders the accesses to shared memory.
TREADLE_DEVICE void SyncParts(int parts, int warps) {
  if (parts == 1) return SyncFirstWarps(warps);
#if CUDART_VERSION >= 12080
  // The barrier's own fences would wait for global memory too.
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
          : "memory");
#else
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

TREADLE_DEVICE float4 LoadFromBlock(const float* own, int rank) {
  float4 sums;
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [there]; }"
      : "=f"(sums.x), "=f"(sums.y), "=f"(sums.z), "=f"(sums.w)
      : "r"(SharedAddress(own)), "r"(rank)
      : "memory");
  return sums;
}

// Neighbouring columns of the result, with their bias.
template <DataType kDtype>
class FourColumns {
 public:
  TREADLE_DEVICE FourColumns(const MappedProduct& p, int first)
      : p_(p), first_(first) {
    if (!p.bias) return;
    bias_ = {BiasOf(p, first), BiasOf(p, first + 1), BiasOf(p, first + 2),
             BiasOf(p, first + 3)};
  }

  TREADLE_DEVICE void Store(int row, float4 sums) const {
    sums = Plus(sums, bias_);
    if (p_.has_packed_out) {
      *reinterpret_cast<uint2*>(static_cast<uint16_t*>(p_.out.data) +
                                row * p_.out_stride +
                                first_) = {NarrowPair(sums.x, sums.y, kDtype),
                                           NarrowPair(sums.z, sums.w, kDtype)};
      return;
    }
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      StoreResult(p_, p_.out.dtype, row, first_ + i, sums.x);
      sums = {sums.y, sums.z, sums.w};
    }
  }

 private:
  const MappedProduct& p_;
  const int first_;
  float4 bias_ = {-0.0F, -0.0F, -0.0F, -0.0F};
};

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_QUANTIZED_PRODUCT_CUH_
