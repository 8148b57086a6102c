// Chooses a kernel's Access from its operands.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_PROFILE_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_PROFILE_CUH_

#include <cstdint>
#include <initializer_list>

#include "backends/cuda/native/access.cuh"

namespace treadle::cuda {

// The Access types, beyond packed 16-bit, mixed and general, that a kernel is
// compiled for. Each costs build time and size.
enum Extras {
  kNoExtras = 0,
  kUnaligned = 1,
  kQuads = 2,
  kAllF32 = 4,
  kHalfQuads = 8,
  kDoubledUnaligned = 16  // For ChooseTeams: four packs of unaligned rows too.
};

// Finds the fastest Access that serves a call's operands.
class Profile {
 public:
  // Widths past 2^30 need 64-bit columns, unless the kernel brings its own.
  explicit Profile(int64_t width, bool any_width = false)
      : packed_(width % kPack == 0),
        has_quads_(width % 4 == 0),
        wide_(width > 2 * kPack * kWarp),
        dense_(any_width || width < (int64_t{1} << 30)) {}

  Profile& Add(const Vector& tensor,
               std::initializer_list<int64_t> strides = {}) {
    if (!tensor) return *this;
    dtype_ = !seen_ || dtype_ == tensor.dtype ? tensor.dtype : kAnyFloat;
    seen_ = true;
    dense_ = dense_ && tensor.step == 1;
    auto places = reinterpret_cast<uintptr_t>(tensor.data);
    for (const int64_t stride : strides)
      places |= stride * SizeOf(tensor.dtype);
    packed_ = packed_ && places % 16 == 0;
    has_quads_ = has_quads_ && places % 8 == 0;
    return *this;
  }

  Profile& Add(const RowShape& rows,
               std::initializer_list<const Operand*> operands) {
    for (const Operand* operand : operands) {
      for (int axis = 0; axis < rows.rank; ++axis)
        Add(*operand, {operand->strides[axis]});
    }
    return *this;
  }

  template <typename Strided>
  Profile& AddHeads(std::initializer_list<const Strided*> operands) {
    for (const Strided* heads : operands) {
      Add(*heads,
          {heads->batch_stride, heads->token_stride, heads->head_stride});
    }
    return *this;
  }

  Profile& RequireDense(bool condition) {
    dense_ = dense_ && condition;
    return *this;
  }

  Profile& RequireForPacks(bool condition) {
    packed_ = packed_ && condition;
    return *this;
  }

  bool dense() const { return dense_; }
  bool packed() const { return packed_ && dense_; }
  DataType dtype() const { return dtype_; }  // kAnyFloat unless all agree.

  // Calls body(access).
  template <int kExtras, typename Body>
  auto Choose(Body body) const {
    if (packed()) return ChoosePacked<kExtras>(body);
    if constexpr ((kExtras & kHalfQuads) != 0) {
      if (dense_ && has_quads_ && dtype_ == kBF16)
        return body(Access<kBF16, Layout::kQuads>());
      if (dense_ && has_quads_ && dtype_ == kF16)
        return body(Access<kF16, Layout::kQuads>());
    }
    if constexpr ((kExtras & kUnaligned) != 0) {
      if (dense_ && dtype_ == kBF16)
        return body(Access<kBF16, Layout::kSingles>());
      if (dense_ && dtype_ == kF16)
        return body(Access<kF16, Layout::kSingles>());
    }
    return body(GeneralAccess());
  }

  template <int kExtras, typename Body>
  auto ChoosePacked(Body body) const {
    if (dtype_ == kBF16) return body(Access<kBF16, Layout::kPacks>());
    if (dtype_ == kF16) return body(Access<kF16, Layout::kPacks>());
    // Narrow rows would leave lanes idle, and heads must sum as qk_norm_rotary
    // does.
    if constexpr ((kExtras & kAllF32) != 0) {
      if (dtype_ == kF32) {
        return wide_ ? body(Access<kF32, Layout::kQuads>())
                     : body(Access<kF32, Layout::kPacks>());
      }
    }
    if constexpr ((kExtras & kQuads) != 0) {
      if (wide_) return body(QuadAccess());
    }
    return body(MixedAccess());
  }

 private:
  DataType dtype_ = kAnyFloat;
  bool seen_ = false;
  bool packed_;
  bool has_quads_;  // As packed_, for four 16-bit values.
  bool wide_;
  bool dense_;
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_PROFILE_CUH_
