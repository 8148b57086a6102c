// A gate and its value, or their gradients, whose columns alternate in one
// tensor. Whole rows of it move, and gathers part or merge the two operands in
// the vector buffer.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_ALTERNATION_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_ALTERNATION_H_

#include "backends/ascend/native/kernels/core.h"

namespace treadle::ascend::native {

// The tensor's tile has twice the pitch of an operand's, so element i of the
// operands, padding included, is element 2i or 2i + 1 there. An operand's tile
// must therefore fit half a tile of the buffer.
class Alternation {
 public:
  AICORE explicit Alternation(Core& core) : core_(core) {}

  // Takes four tiles of the buffer, and must come before any other call. Write
  // will merge the two given buffers, which lie side by side.
  AICORE void Prepare(const GatedArgs& args, Buffer grad_gate,
                      Buffer grad_value) {
    both_ = core_.AllocateTile();
    scratch_ = core_.AllocateTile();
    gate_picks_ = core_.AllocateHalfTile();
    value_picks_ = core_.AllocateHalfTile();
    merging_picks_ = core_.AllocateTile();
    sources_ = Min(grad_gate, grad_value);
    source_distance_ = (grad_gate + grad_value - 2 * sources_) / 4;

    const int count = args.tiling.height * args.tiling.pitch;
    const int gate = args.inputs == Pairing::kValueFirst ? 1 : 0;
    const int value = 1 - gate;
    const Buffer first =
        args.gradients == Pairing::kValueFirst ? grad_value : grad_gate;
    const int even = (first - sources_) / 4, odd = source_distance_ - even;
    const Picks lists[] = {{gate_picks_, count, gate, gate + 2, 4},
                           {value_picks_, count, value, value + 2, 4},
                           {merging_picks_, 2 * count, even, odd, 1}};
    for (const Picks& picks : lists) Begin(picks);
    Core::AwaitScalars();
    for (const Picks& picks : lists) Extend(picks);
  }

  AICORE void Read(const Region& tile, Buffer gate, Buffer value,
                   const Strip& from) {
    const Region both = Doubled(tile);
    core_.Read(both, both_, from);
    tile.Gather(gate, both_, both.span(), gate_picks_, scratch_);
    tile.Gather(value, both_, both.span(), value_picks_, scratch_);
  }

  AICORE void Write(const Region& tile, const Strip& to) {
    const Region both = Doubled(tile);
    both.Gather(both_, sources_, source_distance_ + tile.span(), merging_picks_,
                scratch_);
    core_.Write(both, to, both_);
  }

 private:
  // A gather's indices: even, odd, even + step, odd + step and so on.
  struct Picks {
    Buffer buffer;
    int count;
    int even, odd, step;
  };

  // Scalar writes are slow, so they fill only one block of 32 bytes.
  static constexpr int kBlock = 8;

  AICORE static Region Doubled(const Region& tile) {
    return Region(tile.rows(), 2 * tile.columns(), 2 * tile.pitch());
  }

  AICORE static void Begin(const Picks& picks) {
    auto block = TileAt<FlatTile<int32_t>>(picks.buffer, 1, kBlock);
    for (int i = 0; i < kBlock; i += 2) {
      block.SetValue(i, picks.even + i / 2 * picks.step);
      block.SetValue(i + 1, picks.odd + i / 2 * picks.step);
    }
  }

  AICORE static void Extend(const Picks& picks) {
    for (int done = kBlock; done < picks.count; done *= 2) {
      Region(Min(done, picks.count - done))
          .ShiftIntegers(picks.buffer + 4 * done, picks.buffer,
                         done / 2 * picks.step);
    }
  }

  Core& core_;
  Buffer both_ = 0, scratch_ = 0;
  Buffer gate_picks_ = 0, value_picks_ = 0, merging_picks_ = 0;
  Buffer sources_ = 0;
  int source_distance_ = 0;
};

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_ALTERNATION_H_
