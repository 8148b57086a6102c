// Carries out the 910's intrinsics that our kernels reach, with their masks and
// their narrow counts and strides. It is our reading of the vendor's manuals:
// it shows which elements a template touches, and not how a device rounds.
#ifndef TREADLE_TESTS_ASCEND_KERNELS_INTRINSICS_910_H_
#define TREADLE_TESTS_ASCEND_KERNELS_INTRINSICS_910_H_

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdfloat>

#include "ascend/kernels/checker.h"

namespace treadle::machine {

inline constexpr int kBufferBytes = 192 * 1024;
inline constexpr int kLanes = 64;  // Of 32 bits, in one repeat.

inline char* VectorBuffer() {
  alignas(32) static char buffer[kBufferBytes];
  return buffer;
}

// Either the leading lanes of each repeat, or a count over all repeats.
struct Mask {
  bool counts;
  uint64_t bits;
};
inline Mask mask;

// The templates name their own scratch area by a bare offset.
template <typename T>
T* Resolve(T* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address % 32 != 0) checker::Fail("misaligned operand of an intrinsic");
  return address < kBufferBytes ? reinterpret_cast<T*>(VectorBuffer() + address)
                                : pointer;
}

// Strides are in blocks of 32 bytes.
template <typename T>
class Lanes {
 public:
  Lanes(T* data, int block_stride, int repeat_stride)
      : data_(Resolve(data)),
        block_stride_(block_stride),
        repeat_stride_(repeat_stride) {}

  T& operator()(int repeat, unsigned lane) const {
    constexpr unsigned kBlock = 32 / sizeof(T);
    return data_[(repeat * repeat_stride_ + lane / kBlock * block_stride_) *
                     kBlock +
                 lane % kBlock];
  }

 private:
  T* data_;
  int block_stride_, repeat_stride_;
};

inline int Repeats(uint8_t given) {
  return mask.counts ? (mask.bits + kLanes - 1) / kLanes : given;
}

inline int ActiveLanes(int repeat) {
  return mask.counts ? std::min<int>(mask.bits - repeat * kLanes, kLanes)
                     : std::countr_one(mask.bits);
}

template <typename Function, typename To, typename... From>
void Map(Function function, uint8_t repeats, Lanes<To> out, Lanes<From>... in) {
  for (int repeat = 0; repeat < Repeats(repeats); ++repeat) {
    for (int lane = 0, end = ActiveLanes(repeat); lane < end; ++lane) {
      out(repeat, lane) = static_cast<To>(function(in(repeat, lane)...));
    }
  }
}

// One value for each repeat, by a tree.
template <typename Function>
void Reduce(Function function, uint8_t repeats, float* out, int out_stride,
            Lanes<float> in) {
  for (int repeat = 0; repeat < Repeats(repeats); ++repeat) {
    float values[kLanes];
    const int count = ActiveLanes(repeat);
    for (int lane = 0; lane < count; ++lane) values[lane] = in(repeat, lane);
    for (int step = 1; step < count; step *= 2) {
      for (int lane = 0; lane + step < count; lane += 2 * step) {
        values[lane] = function(values[lane], values[lane + step]);
      }
    }
    out[repeat * out_stride] = values[0];
  }
}

template <typename T>
T Larger(T a, T b) {
  return std::isnan(b) || a < b ? b : a;
}

// In the vector buffer a burst takes whole blocks, and a gap counts blocks.
inline void CopyBursts(void* to, int64_t to_stride, const void* from,
                       int64_t from_stride, int bursts, int64_t bytes) {
  for (int i = 0; i < bursts; ++i) {
    std::memcpy(static_cast<char*>(to) + i * to_stride,
                static_cast<const char*>(from) + i * from_stride, bytes);
  }
}
inline int64_t BufferStride(int64_t bytes, int64_t gap) {
  return ((bytes + 31) / 32 + gap) * 32;
}

}  // namespace treadle::machine

namespace pto {

namespace model = ::treadle::machine;

inline void set_mask_count() { model::mask.counts = true; }
inline void set_mask_norm() { model::mask.counts = false; }
inline void set_vector_mask(uint64_t /*high*/, uint64_t low) {
  model::mask.bits = low;
}
inline void pipe_barrier(int /*pipe*/) {}
inline void set_ctrl(uint64_t /*bits*/) {}

#define TREADLE_BINARY_INTRINSIC(name, function)                    \
  template <typename T>                                             \
  void name(T* out, T* a, T* b, uint8_t repeats, uint8_t out_block, \
            uint8_t a_block, uint8_t b_block, uint8_t out_step,     \
            uint8_t a_step, uint8_t b_step) {                       \
    model::Map([](T x, T y) { return function; }, repeats,          \
               model::Lanes(out, out_block, out_step),              \
               model::Lanes(a, a_block, a_step),                    \
               model::Lanes(b, b_block, b_step));                   \
  }
#define TREADLE_SCALAR_INTRINSIC(name, function)                      \
  template <typename T>                                               \
  void name(T* out, T* a, std::type_identity_t<T> y, uint8_t repeats, \
            uint16_t out_block, uint16_t a_block, uint8_t out_step,   \
            uint8_t a_step) {                                         \
    model::Map([y](T x) { return function; }, repeats,                \
               model::Lanes(out, out_block, out_step),                \
               model::Lanes(a, a_block, a_step));                     \
  }
#define TREADLE_UNARY_INTRINSIC(name, function)                    \
  template <typename To, typename From>                            \
  void name(To* out, From* a, uint8_t repeats, uint16_t out_block, \
            uint16_t a_block, uint8_t out_step, uint8_t a_step) {  \
    model::Map([](From x) { return function; }, repeats,           \
               model::Lanes(out, out_block, out_step),             \
               model::Lanes(a, a_block, a_step));                  \
  }
#define TREADLE_REDUCING_INTRINSIC(name, function)                    \
  template <typename T>                                               \
  void name(T* out, T* a, uint8_t repeats, uint16_t out_step,         \
            uint16_t a_block, uint16_t a_step, int /*values_only*/) { \
    model::Reduce(function, repeats, out, out_step,                   \
                  model::Lanes(a, a_block, a_step));                  \
  }
#define TREADLE_TRANSFER_INTRINSICS(size)                                     \
  inline void copy_gm_to_ubuf_align_##size(                                   \
      void* to, void* from, int /*stream*/, uint16_t bursts, uint32_t bytes,  \
      int /*left*/, int /*right*/, uint32_t from_gap, uint32_t to_gap) {      \
    model::CopyBursts(model::Resolve(to), model::BufferStride(bytes, to_gap), \
                      from, int64_t{bytes} + from_gap, bursts, bytes);        \
  }                                                                           \
  inline void copy_ubuf_to_gm_align_##size(                                   \
      void* to, void* from, int /*stream*/, uint16_t bursts, uint32_t bytes,  \
      int /*left*/, int /*right*/, uint32_t from_gap, uint32_t to_gap) {      \
    model::CopyBursts(to, int64_t{bytes} + to_gap, model::Resolve(from),      \
                      model::BufferStride(bytes, from_gap), bursts, bytes);   \
  }

TREADLE_BINARY_INTRINSIC(vadd, x + y)
TREADLE_BINARY_INTRINSIC(vsub, x - y)
TREADLE_BINARY_INTRINSIC(vmul, x* y)
TREADLE_BINARY_INTRINSIC(vdiv, x / y)
TREADLE_BINARY_INTRINSIC(vmax, model::Larger(x, y))
TREADLE_SCALAR_INTRINSIC(vadds, x + y)
TREADLE_SCALAR_INTRINSIC(vmuls, x* y)
// These two drop a NaN, which PTO's simulator keeps, so a kernel that depends
// on either fails a test.
TREADLE_SCALAR_INTRINSIC(vmaxs, x > y ? x : y)
TREADLE_SCALAR_INTRINSIC(vmins, x < y ? x : y)
TREADLE_UNARY_INTRINSIC(vabs, std::abs(x))
TREADLE_UNARY_INTRINSIC(vexp, std::exp(x))
TREADLE_UNARY_INTRINSIC(vsqrt, std::sqrt(x))
TREADLE_UNARY_INTRINSIC(vconv_f162f32, x)
TREADLE_UNARY_INTRINSIC(vconv_bf162f32, x)
TREADLE_UNARY_INTRINSIC(vconv_f322f16r, x)
TREADLE_UNARY_INTRINSIC(vconv_f322bf16r, x)
TREADLE_REDUCING_INTRINSIC(vcadd, std::plus())
TREADLE_REDUCING_INTRINSIC(vcmax, model::Larger<float>)
TREADLE_TRANSFER_INTRINSICS(b16)
TREADLE_TRANSFER_INTRINSICS(b32)

template <typename T, typename Value>
void vector_dup(T* out, Value value, uint8_t repeats, uint16_t block,
                uint16_t /*unused*/, uint8_t step, uint8_t /*unused*/) {
  model::Map([value] { return value; }, repeats,
             model::Lanes(out, block, step));
}

// Spreads each of eight values a repeat over a block, whatever the mask.
template <typename T>
void vbrcb(T* out, T* values, uint16_t block, uint16_t step, uint8_t repeats) {
  const model::Lanes to(out, block, step), from(values, 1, 1);
  for (int repeat = 0; repeat < repeats; ++repeat) {
    for (int lane = 0; lane < model::kLanes; ++lane) {
      to(repeat, lane) = from(repeat, lane / 8);
    }
  }
}

template <typename T>
void vgather(T* out, uint32_t* offsets, uintptr_t base, uint16_t step,
             uint8_t repeats) {
  model::Map([base](uint32_t at) { return *reinterpret_cast<T*>(base + at); },
             repeats, model::Lanes(out, 1, step), model::Lanes(offsets, 1, 8));
}

inline void pto_copy_ubuf_to_ubuf(void* to, void* from, uint16_t bursts,
                                  uint16_t blocks, uint16_t from_gap,
                                  uint16_t to_gap) {
  model::CopyBursts(model::Resolve(to), 32 * (blocks + to_gap),
                    model::Resolve(from), 32 * (blocks + from_gap), bursts,
                    32 * blocks);
}

}  // namespace pto

#endif  // TREADLE_TESTS_ASCEND_KERNELS_INTRINSICS_910_H_
