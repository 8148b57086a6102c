// Rows of any dtype, read and written a pack at a time.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_ROWS_H_
#define TREADLE_BACKENDS_CPU_NATIVE_ROWS_H_

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>
#include <type_traits>

#include "backends/cpu/native/formats.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// A place in a row: a whole pack, or the part of one that ends the row. The
// missing lanes of a part read as 0 and are not written.
struct Whole {
  static constexpr int64_t count = kPack;
  int64_t index;
};
// The second of two whole packs, whose line may have been prefetched already.
struct Second : Whole {};
struct Part {
  int64_t index, count;
};

template <typename At>
At Shifted(At at, int64_t columns) {
  at.index += columns;
  return at;
}

template <typename Body>
void ForPacks(int64_t width, const Body& body) {
  int64_t i = 0;
  for (; i + kPack <= width; i += kPack) body(Whole{i});
  if (i < width) body(Part{i, width - i});
}

// Calls finish(at, start(at)) for each pack.
template <typename Start, typename Finish>
void ForPacksInStages(int64_t width, const Start& start, const Finish& finish) {
  ForPacks(width, [&](auto at) { finish(at, start(at)); });
}

// Replaces the missing lanes.
template <Format F>
Pack Padded(Whole /*at*/, Pack x, float /*padding*/) {
  return x;
}
template <Format F>
Pack Padded(Part at, Pack x, float padding) {
  return IfLess(Columns<F>(), static_cast<float>(at.count), x, padding);
}

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kPrefetchBytes = 2048;

// The line may lie outside any tensor: a prefetch cannot fault. GCC drops a
// call that does nothing but prefetch, unless it is inlined at once.
template <int kLocality = 3>
[[gnu::always_inline]] inline void PrefetchLine(const void* address,
                                                int64_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(
                         reinterpret_cast<intptr_t>(address) + bytes_ahead),
                     0, kLocality);
}

// Evenly spaced rows, of which loads and stores reach the first. Choose a row
// outside the loop over its packs: GCC may not move the multiplication out.
template <Format F>
class Rows {
 public:
  // One row that stays in the cache, such as a weight.
  explicit Rows(const Vector& row)
      : data_(static_cast<char*>(row.data)),
        step_(row.step),
        dtype_(row.dtype),
        stored_(FormatOf(row)) {}

  // `stride` is in elements. Rows that `stream` are written around the cache,
  // if they are aligned.
  Rows(const Vector& first, int64_t stride, int64_t width, bool stream = false)
      : Rows(first) {
    if (data_ == nullptr) return;
    stride_ = stride * size();
    // Narrow rows with gaps between them look some whole rows ahead.
    const auto bytes = static_cast<uint64_t>(width * size());
    const bool has_gaps = stride != width && stride != 0;
    ahead_ = has_gaps && bytes <= 2 * kPrefetchBytes
                 ? stride_ * ((kPrefetchBytes >> std::bit_width(bytes)) + 1)
                 : kPrefetchBytes;
    streams_ = stream &&
               (reinterpret_cast<intptr_t>(data_) | stride_) % kCacheLine == 0;
  }

  Rows(const Rows& other) : Rows(other, other.data_) {}
  Rows& operator=(const Rows&) = delete;

  explicit operator bool() const { return data_ != nullptr; }

  Rows operator[](int64_t row) const { return {*this, data_ + row * stride_}; }

  Pack Load(Whole at) const {
    const char* address = AddressOf(at.index);
    if constexpr (F != Format::kAny) {
      return Widen<F>(address);
    } else {
      if (Is(Format::kFloat32)) return Widen<Format::kFloat32>(address);
      if (Is(Format::kBFloat16)) return Widen<Format::kBFloat16, F>(address);
      if (Is(Format::kFloat16)) return Widen<Format::kFloat16>(address);
      return Gather(address, dtype_, step_, kPack);
    }
  }

  Pack Load(Part at) const {
    if constexpr (F != Format::kAny) {
      alignas(64) char buffer[sizeof(Pack)];
      if (F == Format::kFloat32) {
        CopyIn(buffer, AddressOf(at.index), at.count * size());
      } else {
        Write(buffer, ReadFirst(AddressOf(at.index), at.count * size()));
      }
      return Widen<F>(buffer);
    } else {
      return Arranged<F>(
          Gather(AddressOf(at.index), dtype(), step(), at.count));
    }
  }

  // Loads what is not yet in the cache, and asks for what will follow it.
  template <typename At>
  Pack Fetch(At at) const {
    Prefetch(at, ahead_);
    return Load(at);
  }

  template <int kLocality = 3, typename At>
  [[gnu::always_inline]] void Prefetch(At at, int64_t bytes_ahead = 0) const {
    if (std::is_same_v<At, Second> && kPack * 2 < kCacheLine &&
        (F == Format::kBFloat16 || F == Format::kFloat16)) {
      return;
    }
    PrefetchLine<kLocality>(AddressOf(at.index), bytes_ahead);
    if (sizeof(Pack) > kCacheLine &&
        (F == Format::kAny || F == Format::kFloat32)) {
      PrefetchLine<kLocality>(AddressOf(at.index), bytes_ahead + kCacheLine);
    }
  }

  // Readies a place that is about to be stored to.
  template <typename At>
  [[gnu::always_inline]] void Prepare(At at) const {
    if (!streams_) Prefetch(at);
  }

  template <std::derived_from<Whole> At>
  void Store(At at, Pack x) const {
    char* address = AddressOf(at.index);
    if (step() != 1) [[unlikely]] {
      return Scatter(address, dtype_, step_, kPack, x.a, x.b);
    }
    const Pack bytes =
        F == Format::kAny ? NarrowInOrder(dtype_, x) : Narrow<F>(x);
    if (streams_) {
      Stream(address, bytes.a);
      if (size() == 4) Stream(address + sizeof(Vec), bytes.b);
    } else {
      Prefetch(at, ahead_);
      Write(address, bytes.a);
      if (size() == 4) Write(address + sizeof(Vec), bytes.b);
    }
  }

  void Store(Part at, Pack x) const {
    if constexpr (F != Format::kAny && kIsa == Isa::kAvx512) {
      alignas(64) char buffer[sizeof(Pack)];
      const Pack bytes = Narrow<F>(x);
      Write(buffer, bytes.a);
      Write(buffer + sizeof(Vec), bytes.b);
      CopyOut(AddressOf(at.index), buffer, at.count * size());
    } else {
      x = InOrder<F>(x);
      Scatter(AddressOf(at.index), dtype(), step(), at.count, x.a, x.b);
    }
  }

  // The values as these rows would hold them.
  Pack Round(Pack x) const { return RoundTo(dtype(), x); }
  Pack RoundBounded(Pack x) const { return RoundBoundedTo(dtype(), x); }

 private:
  // Copying member by member lets the compiler keep them in registers.
  Rows(const Rows& other, char* data)
      : data_(data),
        step_(other.step_),
        dtype_(other.dtype_),
        stored_(other.stored_),
        stride_(other.stride_),
        ahead_(other.ahead_),
        streams_(other.streams_) {}

  bool Is(Format format) const {
    return __builtin_expect(stored_ == format, 1);
  }
  DataType dtype() const {
    if (F == Format::kAny) return dtype_;
    if (F == Format::kFloat32) return DataType::kFloat32;
    return F == Format::kFloat16 ? DataType::kFloat16 : DataType::kBFloat16;
  }
  int64_t size() const { return dtype() == DataType::kFloat32 ? 4 : 2; }
  int64_t step() const { return F == Format::kAny ? step_ : 1; }
  char* AddressOf(int64_t column) const {
    return data_ + column * (step() * size());
  }

  char* data_;
  int64_t step_;
  DataType dtype_;
  Format stored_;
  int64_t stride_ = 0;  // In bytes, as is ahead_.
  int64_t ahead_ = 0;
  bool streams_ = false;
};

using AnyRows = Rows<Format::kAny>;

[[gnu::noinline]] inline void CopyRow(const Vector& from, const Vector& to,
                                      int64_t width) {
  if (width == 0) return;
  if (from.dtype == to.dtype && from.step == 1 && to.step == 1) {
    std::memmove(to.data, from.data, width * SizeOf(to.dtype));
    return;
  }
  const AnyRows source(from);
  const AnyRows target(to);
  ForPacks(width, [&](auto at) {
    target.Store(at, Quieted<Format::kAny>(source.Load(at)));
  });
}

// Widens a row into whole packs in the arrangement of F, padded with zeros.
template <Format F>
[[gnu::noinline, gnu::flatten]] void WidenRow(const Vector& row, int64_t width,
                                              float* packs) {
  const AnyRows source(row);
  ForPacks(width, [&](auto at) {
    WritePack(packs + at.index, Arranged<F>(source.Load(at)));
  });
}

template <Format F>
[[gnu::noinline, gnu::flatten]] void NarrowRow(const float* packs,
                                               const Vector& row,
                                               int64_t width) {
  const AnyRows target(row);
  ForPacks(width, [&](auto at) {
    target.Store(at, InOrder<F>(ReadPack(packs + at.index)));
  });
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_ROWS_H_
