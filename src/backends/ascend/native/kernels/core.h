// One vector core: its share of the work, its buffer, and its three pipes.
//
// Loads (MTE2), arithmetic (V) and stores (MTE3) each run from a queue of their
// own. An operand passes through a ring of slots between two of them, so a load
// waits only for a free slot and runs ahead of the arithmetic, and a store runs
// behind it. Each slot has its own flags. No other file sets one.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_CORE_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_CORE_H_

#include "backends/ascend/native/kernels/place.h"

namespace treadle::ascend::native {

class Core {
 public:
  AICORE Core(int index, const Layout& layout, int input_slots)
      : index_(index),
        count_(layout.cores),
        tile_elements_(layout.tile_elements),
        input_slots_(input_slots),
        free_bytes_(layout.buffer_bytes) {
    inputs_ = Allocate(input_slots_ * tile_elements_);
    outputs_ = Allocate(kOutputSlots * tile_elements_);
    for (int slot = 0; slot < input_slots_; ++slot) {
      set_flag(PIPE_V, PIPE_MTE2, Event(slot));
    }
    for (int slot = 0; slot < kOutputSlots; ++slot) {
      set_flag(PIPE_MTE3, PIPE_V, Event(slot));
    }
  }

  // A flag that is left set would mislead the next kernel.
  AICORE void Finish() const {
    for (int slot = 0; slot < input_slots_; ++slot) {
      wait_flag(PIPE_V, PIPE_MTE2, Event(slot));
    }
    for (int slot = 0; slot < kOutputSlots; ++slot) {
      wait_flag(PIPE_MTE3, PIPE_V, Event(slot));
    }
  }

  AICORE int index() const { return index_; }
  AICORE int count() const { return count_; }

  // Assigns items to the cores round-robin, continuing from the previous call.
  // Returns this core's first item; its others follow every count() items.
  AICORE int64_t Deal(int64_t items) {
    const int first = (index_ + count_ - next_core_) % count_;
    next_core_ = (next_core_ + items) % count_;
    return first;
  }

  // Allocates downwards, so that a kernel that exceeds its Footprint gets a
  // negative offset, which the checker reports even for a small tile.
  AICORE Buffer Allocate(int elements) { return free_bytes_ -= 4 * elements; }
  AICORE Buffer AllocateTile() { return Allocate(tile_elements_); }
  AICORE Buffer AllocateHalfTile() { return Allocate(tile_elements_ / 2); }
  AICORE Buffer AllocateColumn() { return Allocate(kMaxTileRows); }

  // Loads and widens. Row i stops after `first_columns + i` columns; what lies
  // beyond that in `out` is undefined.
  AICORE void Read(const Region& region, Buffer out, const Strip& from,
                   int first_columns = kMaxTileElements) {
    const int slot = next_input_;
    next_input_ = (slot + 1) % input_slots_;
    const Buffer staging = inputs_ + 4 * slot * tile_elements_;
    wait_flag(PIPE_V, PIPE_MTE2, Event(slot));
    Transfer<true>(region, staging, from, first_columns);
    set_flag(PIPE_MTE2, PIPE_V, Event(slot));
    wait_flag(PIPE_MTE2, PIPE_V, Event(slot));
    region.Widen(out, staging, from.dtype);
    set_flag(PIPE_V, PIPE_MTE2, Event(slot));
  }

  // Narrows and stores, if the tensor is given.
  AICORE void Write(const Region& region, const Strip& to, Buffer tile) {
    if (!IsGiven(to)) return;
    const int slot = next_output_;
    next_output_ = (slot + 1) % kOutputSlots;
    const Buffer staging = outputs_ + 4 * slot * tile_elements_;
    wait_flag(PIPE_MTE3, PIPE_V, Event(slot));
    region.Narrow(staging, tile, to.dtype);
    set_flag(PIPE_V, PIPE_MTE3, Event(slot));
    wait_flag(PIPE_V, PIPE_MTE3, Event(slot));
    Transfer<false>(region, staging, to, region.columns());
    set_flag(PIPE_MTE3, PIPE_V, Event(slot));
  }

  // Lets later loads read what this core has stored.
  AICORE static void AwaitStores() {
    set_flag(PIPE_MTE3, PIPE_MTE2, Event(0));
    wait_flag(PIPE_MTE3, PIPE_MTE2, Event(0));
  }

  // Lets later arithmetic read what SetValue has written. A kernel may call it
  // once, since nothing tells the scalar pipe that the flag is free again.
  AICORE static void AwaitScalars() {
    set_flag(PIPE_S, PIPE_V, Event(0));
    wait_flag(PIPE_S, PIPE_V, Event(0));
  }

 private:
  // One transfer takes the gap between rows as 32 unsigned bits of bytes.
  static constexpr int64_t kMaxStride = int64_t{1} << 29;

  AICORE static event_t Event(int slot) { return static_cast<event_t>(slot); }

  template <bool kLoad>
  AICORE static void Transfer(const Region& region, Buffer buffer,
                              const Strip& strip, int first_columns) {
    if (strip.dtype == TREADLE_FLOAT32) {
      TransferAs<kLoad, float>(region, buffer, strip, first_columns);
    } else {
      TransferAs<kLoad, uint16_t>(region, buffer, strip, first_columns);
    }
  }

  template <bool kLoad, typename T>
  AICORE static void TransferAs(const Region& region, Buffer buffer,
                                const Strip& strip, int first_columns) {
    if (region.rows() > 1 && first_columns >= region.columns() &&
        strip.stride >= region.columns() && strip.stride < kMaxStride) {
      return TransferRows<kLoad, T>(region, buffer, strip);
    }
    for (int row = 0; row < region.rows(); ++row) {
      const int columns = Min(region.columns(), first_columns + row);
      if (columns <= 0) continue;
      Move<kLoad, FlatTile<T>>(buffer + row * region.pitch() * sizeof(T),
                               Offset(strip, row, 0).address, 1, columns,
                               columns);
    }
  }

  template <bool kLoad, typename T, int kPitch = kMinPitch>
  AICORE static void TransferRows(const Region& region, Buffer buffer,
                                  const Strip& strip) {
    if constexpr (kPitch < kMaxPitch) {
      if (region.pitch() > kPitch) {
        return TransferRows<kLoad, T, 2 * kPitch>(region, buffer, strip);
      }
    }
    Move<kLoad, TileOf<T, kMaxTileElements / kPitch, kPitch>>(
        buffer, strip.address, region.rows(), region.columns(), strip.stride);
  }

  template <bool kLoad, typename Tile>
  AICORE static void Move(Buffer buffer, uint64_t address, int rows,
                          int columns, int64_t stride) {
    using T = typename Tile::DType;
    using Shape = pto::Shape<1, 1, 1, pto::DYNAMIC, pto::DYNAMIC>;
    using Strides = pto::Stride<1, 1, 1, pto::DYNAMIC, 1>;
    pto::GlobalTensor<T, Shape, Strides> global(
        reinterpret_cast<__gm__ T*>(address), Shape(rows, columns),
        Strides(stride));
    auto tile = TileAt<Tile>(buffer, rows, columns);
    if constexpr (kLoad) {
      isa::TLOAD(tile, global);
    } else {
      isa::TSTORE(global, tile);
    }
  }

  int index_, count_;
  int tile_elements_;
  int input_slots_;
  int free_bytes_;
  Buffer inputs_, outputs_;
  int next_core_ = 0, next_input_ = 0, next_output_ = 0;
};

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_CORE_H_
