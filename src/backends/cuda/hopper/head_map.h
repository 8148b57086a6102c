// Describes a tensor of heads to the copy engine (TMA), so that a tile is cut
// off at the end of its own sequence.
//
// The engine cuts only at the ends of a map's axes, which the host fixes. So
// the token axis has kTokenAxis entries, and a tile names its tokens by their
// distance from that axis' end. One more axis, of 16-byte steps, moves that end
// to the end of the sequence. The last axis takes the kTokenAxis tokens off the
// address again, by wrapping around 2^64.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_HEAD_MAP_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_HEAD_MAP_H_

#include <cstdint>
#include <initializer_list>

#include "backends/cuda/hopper/tensor_map.h"
#include "ops/heads.h"

namespace treadle::cuda::hopper {

inline constexpr int kTokenAxis = 1 << 30;

struct HeadShape {
  int64_t batch, tokens, heads, width;
};

// A sequence's head, as a map's coordinates.
struct HeadPlace {
  int end_token, end_unit;
};

struct HeadMap {
  CUtensorMap map;
  // In units of 16 bytes.
  int batch_stride, token_stride, head_stride;

  TREADLE_HOST_DEVICE HeadPlace Place(int sequence, int head,
                                      int end_token) const {
    return {end_token, sequence * batch_stride + head * head_stride +
                           end_token * token_stride};
  }
};

struct HeadsOfShape {
  const Heads& heads;
  HeadShape shape;
};

// Null if all have this 16-bit dtype and can be mapped, and otherwise the
// reason.
const char* WhyNotMapped(DataType dtype,
                         std::initializer_list<HeadsOfShape> operands);

// Each copy through the map moves `rows` tokens by `columns` columns.
treadle_status MapHeads(const Heads& heads, const HeadShape& shape, int rows,
                        int columns, HeadMap* map);

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_HEAD_MAP_H_
