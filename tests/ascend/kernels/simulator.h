// A vector core on PTO's CPU simulator.
#ifndef TREADLE_TESTS_ASCEND_KERNELS_SIMULATOR_H_
#define TREADLE_TESTS_ASCEND_KERNELS_SIMULATOR_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
// PTO needs the headers above.
#include <pto/pto-inst.hpp>

namespace treadle::machine {

static_assert(!std::is_same_v<bfloat16_t, half>);

// The larger chip's. The checker holds a kernel to its own target's limit.
inline constexpr int kBufferBytes = 256 * 1024;

inline pto::NPUMemoryModel& Memory() {
  pto::NPUMemoryModel& memory = pto::NPUMemoryModel::Instance();
  if (!memory.IsInitialized()) memory.Initialize(pto::NPUArch::A5);
  return memory;
}

inline char* VectorBuffer() { return Memory().GetUBBase(); }

inline void Reset() {}

template <typename Tile>
void Assign(Tile& tile, int64_t offset) {
  pto::TASSIGN(tile, offset);
}

// Unlike a device, the simulator first clears all that the tile's type spans,
// which would both hide faults and damage neighbours. So it loads elsewhere.
template <typename Tile, typename Global>
void Load(Tile& tile, Global& global) {
  Tile elsewhere = tile;
  pto::TASSIGN(elsewhere, reinterpret_cast<uintptr_t>(Memory().GetL1Base()));
  pto::TLOAD(elsewhere, global);
  for (unsigned row = 0; row < tile.GetValidRow(); ++row) {
    std::copy_n(elsewhere.data() + row * Tile::Cols, tile.GetValidCol(),
                tile.data() + row * Tile::Cols);
  }
}

}  // namespace treadle::machine

#endif  // TREADLE_TESTS_ASCEND_KERNELS_SIMULATOR_H_
