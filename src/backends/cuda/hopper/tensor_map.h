// Describes 16-bit tensors to the copy engine (TMA).
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_TENSOR_MAP_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_TENSOR_MAP_H_

#include <cuda.h>

#include <span>

#include "treadle/base.h"

namespace treadle::cuda::hopper {

inline constexpr int kPanelColumns = 64;  // What one swizzle pattern spans.
inline constexpr int kWarpRows = 16;      // Of a product's sums.
inline constexpr int kUnitElements = 8, kUnitBytes = 16;

struct MapAxis {
  cuuint64_t extent;
  cuuint64_t stride_bytes;  // The first axis is dense.
  int box;                  // What one copy moves.
};

// For at most five axes. What lies beyond them is read as zeros. The tensor's
// device must be current.
treadle_status EncodeMap(void* data, std::span<const MapAxis> axes,
                         CUtensorMap* map);

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_TENSOR_MAP_H_
