// Rows of any dtype, read and written a pack at a time.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_ROWS_H_
#define TREADLE_BACKENDS_CPU_NATIVE_ROWS_H_

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>
#include <cstdlib>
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
void ForPacks(int64_t begin, int64_t end, const Body& body) {
  for (; begin + kPack <= end; begin += kPack) body(Whole{begin});
  if (begin < end) body(Part{begin, end - begin});
}

template <typename Body>
void ForPacks(int64_t width, const Body& body) {
  ForPacks(0, width, body);
}

// Calls finish(at, start(at)) for each pack, and starts the next before it
// finishes one. The processor cannot look past one long chain of operations.
template <typename Start, typename Finish>
void ForPacksInStages(int64_t width, const Start& start, const Finish& finish) {
  const int64_t whole = width / kPack * kPack;
  if constexpr (kIsa != Isa::kAvx512) {
    Pack started = 0.0F;
    for (int64_t i = 0; i <= whole; i += kPack) {
      const Pack earlier = started;
      if (i < whole) [[likely]]
        started = start(Whole{i});
      if (i > 0) [[likely]]
        finish(Whole{i - kPack}, earlier);
    }
  } else if (whole > 0) {
    // Without those tests GCC hoists the constants, for which only this set has
    // the registers.
    Pack started = start(Whole{0});
    for (int64_t i = kPack; i < whole; i += kPack) {
      const Pack earlier = started;
      started = start(Whole{i});
      finish(Whole{i - kPack}, earlier);
    }
    finish(Whole{whole - kPack}, started);
  }
  if (whole < width) {
    const Part last{whole, width - whole};
    finish(last, start(last));
  }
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

// The prefetch distance for a kernel that reads `runs` streams of memory at
// once.
constexpr int64_t PrefetchBytes(int runs) {
  return runs == 1 ? 8192 : runs == 2 ? 4096 : 2048;
}

// How a kernel goes through some rows.
struct Access {
  int runs = 2;          // Streams of memory that it reads at once.
  bool streams = false;  // Whether to use non-temporal stores, if possible.
  // Whether to round to bf16 by ToPairs, which flushes subnormal values.
  bool flushes = false;
  int64_t partner = 0;  // The bytes to other rows that are read alongside.
};

// The line may lie outside any tensor: a prefetch cannot fault. GCC drops a
// call that does nothing but prefetch, unless it is inlined at once.
template <int kLocality = 3>
[[gnu::always_inline]] inline void PrefetchLine(const void* address,
                                                int64_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(
                         reinterpret_cast<intptr_t>(address) + bytes_ahead),
                     0, kLocality);
}

// Evenly spaced rows. Loads and stores go to the first; operator[] selects
// another. Do that outside the loop over its packs: GCC may not move the
// multiplication out.
template <Format F>
class Rows {
 public:
  // One row that stays in the cache, such as a weight.
  explicit Rows(const Vector& row)
      : data_(static_cast<char*>(row.data)),
        step_(row.step),
        dtype_(row.dtype),
        stored_(FormatOf(row)) {}

  // `stride` is in elements.
  Rows(const Vector& first, int64_t stride, int64_t width, Access access = {})
      : Rows(first) {
    if (data_ == nullptr) return;
    stride_ = stride * size();
    ahead_ = PrefetchBytes(access.runs);
    // Rows with gaps between them prefetch whole rows ahead, unless they are
    // wide.
    const int64_t bytes = width * size();
    if (access.partner != 0 && std::abs(access.partner) == bytes &&
        stride == 2 * width && bytes <= 16384) {
      // The halves of the same rows are prefetched in memory's order, a pack by
      // each in turn. As two streams they are a sixth slower.
      pace_ = 2;
      ahead_ = PrefetchBytes(2) + (access.partner > 0 ? bytes : kPack * size());
    } else if (stride != width && stride != 0 && bytes <= 32768) {
      ahead_ = stride_ * ((ahead_ >> std::bit_width<uint64_t>(bytes)) + 1);
    }
    flushes_ = access.flushes;
    if (!access.streams) return;
    const intptr_t places = reinterpret_cast<intptr_t>(data_) | stride_;
    if (places % kCacheLine == 0) {
      stores_ = Stores::kStreamed;
    } else if (places % 2 == 0 && bytes >= 16 * kCacheLine) {
      stores_ = Stores::kShifted;
    }
  }

  Rows(const Rows& other) : Rows(other, other.data_) {}
  Rows& operator=(const Rows&) = delete;

  explicit operator bool() const { return data_ != nullptr; }

  int64_t size() const { return dtype() == DataType::kFloat32 ? 4 : 2; }

  // In elements, or 0 if a row's elements are not adjacent.
  int64_t stride() const { return step() == 1 ? stride_ / size() : 0; }

  Rows operator[](int64_t row) const { return {*this, data_ + row * stride_}; }

  Rows From(int64_t column) const { return {*this, AddressOf(column)}; }
  Rows Offset(int64_t elements) const {
    return {*this, data_ + elements * size()};
  }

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

  // The bits of a pack of 16-bit elements.
  Vec LoadBits(Whole at) const { return Read<Vec>(AddressOf(at.index)); }
  Vec LoadBits(Part at) const {
    return ReadFirst(AddressOf(at.index), 2 * at.count);
  }

  void StoreBits(Whole at, Vec bits) const { Write(AddressOf(at.index), bits); }

  // Loads a pack that comes from memory, and prefetches ahead of it.
  template <typename At>
  Pack Fetch(At at) const {
    LookAhead(at);
    return Load(at);
  }

  template <typename At>
  [[gnu::always_inline]] void LookAhead(At at) const {
    at.index *= pace_;
    Prefetch(at, ahead_);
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

  template <std::derived_from<Whole> At>
  void Store(At at, Pack x) const {
    char* address = AddressOf(at.index);
    if (step() != 1) [[unlikely]] {
      return Scatter(address, dtype_, step_, kPack, x.a, x.b);
    }
    const Pack bytes = Narrowed(x);
    if (stores_ == Stores::kStreamed) {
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
      const Pack bytes = Narrowed(x);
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
  template <Format>
  friend class RowWriter;

  // Only a RowWriter can stream rows that do not start on cache lines.
  enum class Stores { kCached, kStreamed, kShifted };

  // Copying member by member lets the compiler keep them in registers.
  Rows(const Rows& other, char* data)
      : data_(data),
        step_(other.step_),
        dtype_(other.dtype_),
        stored_(other.stored_),
        stride_(other.stride_),
        ahead_(other.ahead_),
        pace_(other.pace_),
        stores_(other.stores_),
        flushes_(other.flushes_) {}

  Pack Narrowed(Pack x) const {
#ifdef TREADLE_ISA_AVX512
    if (F == Format::kBFloat16) {
      const Vec bits = __builtin_expect(flushes_, 1)
                           ? ToInterleavedPairs(x.a, x.b)
                           : Narrow<F>(x).a;
      return {bits, bits};
    }
#endif
    return F == Format::kAny ? NarrowInOrder(dtype_, x) : Narrow<F>(x);
  }

  bool Is(Format format) const {
    return __builtin_expect(stored_ == format, 1);
  }
  DataType dtype() const {
    if (F == Format::kAny) return dtype_;
    if (F == Format::kFloat32) return DataType::kFloat32;
    return F == Format::kFloat16 ? DataType::kFloat16 : DataType::kBFloat16;
  }
  int64_t step() const { return F == Format::kAny ? step_ : 1; }
  char* AddressOf(int64_t column) const {
    return data_ + column * (step() * size());
  }

  mutable char* data_;  // Mutable for the reason that Pack gives.
  int64_t step_;
  DataType dtype_;
  Format stored_;
  int64_t stride_ = 0;  // In bytes, as is ahead_.
  int64_t ahead_ = 0;
  int64_t pace_ = 1;  // The elements prefetched for each that is read.
  Stores stores_ = Stores::kCached;
  bool flushes_ = false;
};

using AnyRows = Rows<Format::kAny>;

// Stores all the packs of a row, from first to last. Under AVX-512 it streams
// an unaligned row too, forming each cache line from two vectors.
template <Format F>
class RowWriter {
 public:
  RowWriter(const Rows<F>& row, int64_t width) : row_(row), width_(width) {}

  template <typename At>
  void Store(At at, Pack x) const {
#ifdef TREADLE_ISA_AVX512
    if (F != Format::kAny && row_.stores_ == Rows<F>::Stores::kShifted)
        [[unlikely]] {
      char* const address = row_.AddressOf(at.index);
      const int64_t left = (width_ - at.index) * row_.size();
      const Pack bytes = row_.Narrowed(x);
      Shift(address, bytes.a, at.index == 0, left);
      if (F == Format::kFloat32 && left > kCacheLine) {
        Shift(address + kCacheLine, bytes.b, false, left - kCacheLine);
      }
      return;
    }
#endif
    row_.Store(at, x);
  }

 private:
#ifdef TREADLE_ISA_AVX512
  // The row has `left` bytes from `address` on.
  void Shift(char* address, Vec bytes, bool first, int64_t left) const {
    const int64_t into = reinterpret_cast<intptr_t>(address) & (kCacheLine - 1);
    char* const line = address - into;
    const auto sources = Read<Raw>(&kBitMasks.counting[32 - into / 2]);
    const Raw joined =
        _mm512_permutex2var_epi16(As<Raw>(previous_), sources, As<Raw>(bytes));
    previous_ = bytes;
    if (!first && left > kCacheLine) [[likely]]
      return Stream(line, As<Vec>(joined));
    // The lines at the two ends are shared with other rows, and are cached.
    if (first) PrefetchLine(address, left - 1);
    const uint64_t own =
        FirstBytes(into + left) & ~FirstBytes(first ? into : 0);
    _mm512_mask_storeu_epi8(line, own, joined);
    if (left <= kCacheLine && into + left > kCacheLine) {
      _mm512_mask_storeu_epi8(
          line + kCacheLine, FirstBytes(into + left - kCacheLine),
          _mm512_permutexvar_epi16(sources, As<Raw>(bytes)));
    }
  }
#endif

  Rows<F> row_;
  [[maybe_unused]] int64_t width_;
  [[maybe_unused]] mutable Vec previous_ = {};
};

// Copies a row's bytes, and prefetches those of a later row. Only a row
// that starts on a cache line is streamed.
[[gnu::flatten]] inline void CopyBytes(const char* from, const char* later,
                                       char* to, int64_t bytes, bool streams) {
  constexpr int64_t kSize = sizeof(Vec);
  streams &= reinterpret_cast<intptr_t>(to) % kCacheLine == 0;
  int64_t i = 0;
  for (; i + kCacheLine <= bytes; i += kCacheLine) {
    PrefetchLine(later, i);
#pragma GCC unroll 4
    for (int64_t j = 0; j < kCacheLine; j += kSize) {
      const Vec value = Read<Vec>(from + i + j);
      if (streams) {
        Stream(to + i + j, value);
      } else {
        Write(to + i + j, value);
      }
    }
  }
  if (i < bytes) std::memcpy(to + i, from + i, bytes - i);
}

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
