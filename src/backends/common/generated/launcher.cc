#include "backends/common/generated/launcher.h"

#include <algorithm>
#include <cstring>
#include <initializer_list>

#include "backends/common/generated/device.h"
#include "core/rows.h"

namespace treadle::generated {
namespace {

constexpr int64_t kVectorBytes = 16;

template <typename T>
T Member(const void* args, size_t offset) {
  T value;
  std::memcpy(static_cast<void*>(&value),
              static_cast<const char*>(args) + offset, sizeof(T));
  return value;
}

const treadle_tensor* TensorAt(const void* args, const TensorMember& member) {
  return static_cast<const treadle_tensor*>(
      Member<const void*>(args, member.offset));
}

// A call's tensors as rows, with the axes merged that can be.
class Call {
 public:
  Call(const Kernel& kernel, const void* args)
      : kernel_(kernel),
        args_(args),
        first_(*TensorAt(args, kernel.tensors[0])) {
    const treadle_tensor* shaped[kMaxTensors] = {};
    for (size_t i = 0; i < kernel.tensors.size(); ++i) {
      const treadle_tensor* tensor = TensorAt(args, kernel.tensors[i]);
      if (kernel.tensors[i].is_vector) {
        static_cast<Vector&>(operands_[i]) = VectorOf(tensor);
      } else {
        shaped[i] = tensor;
      }
    }
    static_assert(kMaxTensors == 4);
    const std::initializer_list<Binding> bindings = {
        {shaped[0], &operands_[0]},
        {shaped[1], &operands_[1]},
        {shaped[2], &operands_[2]},
        {shaped[3], &operands_[3]}};
    if (kernel.is_elementwise) {
      width_ = BindElements(first_, bindings, &rows_);
      if (HasUnitSteps(/*but_vectors=*/true)) return;
      std::fill_n(operands_, kMaxTensors, Operand{});
    }
    width_ = Extent(first_, -1);
    BindRows(first_, first_.rank - 1, bindings, &rows_);
  }

  int32_t device_index() const { return first_.device_index; }

  // Returns null, and sets `reason`, if no variant serves the call.
  const Variant* Choose(const char** reason) const {
    const bool is_aligned = IsAligned();
    // Each reason comes of a closer match than those after it.
    const char* failure = nullptr;
    const char* other_chip = nullptr;
    const char* low_rank = nullptr;
    const char* strided = nullptr;
    for (const Variant& variant : kernel_.variants) {
      if (width_ > variant.max_width || (variant.is_aligned && !is_aligned) ||
          !HasDtypesOf(variant)) {
        continue;
      }
      if (!HasUnitSteps(variant.has_vector_steps)) {
        strided = "the generated code needs a last stride of 1";
      } else if (variant.rank <= rows_.rank) {
        low_rank =
            "too many of its axes do not merge: no variant has that rank";
      } else if (!RunsOn(variant.architecture, device_index())) {
        other_chip = "no variant was generated for this device's architecture";
      } else if (variant.failure != nullptr) {
        failure = variant.failure;
      } else {
        return &variant;
      }
    }
    *reason = "no variant was generated for these dtypes";
    for (const char* closer : {strided, low_rank, other_chip, failure}) {
      if (closer != nullptr) *reason = closer;
    }
    return nullptr;
  }

  // A variant of a higher rank gets leading axes of one entry.
  int64_t ExtentOf(const Variant& variant, int axis) const {
    if (axis == variant.rank - 1) return width_;
    const int own = OwnAxis(variant, axis);
    return own < 0 ? 1 : rows_.extents[own];
  }

  Value ValueOf(const Variant& variant, const Parameter& parameter,
                int64_t first_program) const {
    if (parameter.role == Role::kReal) {
      const size_t offset = kernel_.real_offsets[parameter.member];
      return {.real = static_cast<float>(Member<double>(args_, offset))};
    }
    const Operand& operand = operands_[parameter.member];
    switch (parameter.role) {
      case Role::kPointer:
        // Nothing is read of an absent vector, but null may not be an address.
        return {.pointer = operand ? operand.data : first_.data};
      case Role::kExtent:
        return {.integer = ExtentOf(variant, parameter.axis)};
      case Role::kStride: {
        const int own = OwnAxis(variant, parameter.axis);
        return {.integer = own < 0 ? 0 : operand.strides[own]};
      }
      case Role::kStep:
        return {.integer = operand.step};
      case Role::kLength:
        return {.integer = operand ? width_ : 0};
      default:
        return {.integer = first_program};
    }
  }

 private:
  int OwnAxis(const Variant& variant, int axis) const {
    return axis - (variant.rank - 1 - rows_.rank);
  }

  bool HasUnitSteps(bool but_vectors) const {
    for (size_t i = 0; i < kernel_.tensors.size(); ++i) {
      if (but_vectors && kernel_.tensors[i].is_vector) continue;
      if (operands_[i].step != 1) return false;
    }
    return true;
  }

  bool HasDtypesOf(const Variant& variant) const {
    for (size_t i = 0; i < kMaxTensors; ++i) {
      if (operands_[i] && operands_[i].dtype != variant.dtypes[i]) return false;
    }
    return true;
  }

  bool IsAligned() const {
    for (const Operand& operand : operands_) {
      if (!operand) continue;
      int64_t elements = width_;
      for (int axis = 0; axis < rows_.rank; ++axis) {
        elements |= operand.strides[axis];
      }
      if (reinterpret_cast<uintptr_t>(operand.data) % kVectorBytes != 0 ||
          elements % (kVectorBytes / SizeOf(operand.dtype)) != 0) {
        return false;
      }
    }
    return true;
  }

  const Kernel& kernel_;
  const void* args_;
  const treadle_tensor& first_;
  RowShape rows_;
  int64_t width_ = 0;
  Operand operands_[kMaxTensors];
};

bool Takes(const Kernel& kernel, size_t offset) {
  return std::ranges::count(kernel.tensors, offset, &TensorMember::offset) +
             std::ranges::count(kernel.real_offsets, offset) >
         0;
}

}  // namespace

Launcher::Launcher(const Kernel& kernel, const void* defaults)
    : kernel_(kernel) {
  const treadle_operator* op = treadle_operator_find(kernel.op);
  for (size_t i = 0; const auto* field = treadle_operator_field(op, i); ++i) {
    if (Takes(kernel, field->offset)) continue;
    unserved_.push_back(
        {field->offset, Member<uint64_t>(defaults, field->offset),
         std::string("the generated kernel has no ") + field->name});
  }
}

Answer Launcher::Accepts(const void* args) const {
  for (const Unserved& field : unserved_) {
    if (Member<uint64_t>(args, field.offset) != field.default_bits) {
      return Refuse(field.reason.c_str());
    }
  }
  const treadle_tensor& first = *TensorAt(args, kernel_.tensors[0]);
  for (const TensorMember& member : kernel_.tensors) {
    const treadle_tensor* tensor = TensorAt(args, member);
    if (!member.is_vector &&
        (tensor == nullptr || !SameShape(*tensor, first))) {
      return Refuse("the generated kernel needs all its tensors, in one shape");
    }
  }
  if (ElementCount(first) == 0) return Tuned();
  const char* reason = nullptr;
  const Variant* variant = Call(kernel_, args).Choose(&reason);
  if (variant == nullptr) return Refuse(reason);
  return variant->is_aligned
             ? Tuned()
             : Slow("its variant for this call makes no use of alignment");
}

treadle_status Launcher::Run(const Context& context, const void* args) const {
  const Call call(kernel_, args);
  const char* reason = nullptr;
  const Variant* variant = call.Choose(&reason);
  if (variant == nullptr) {
    return treadle_fail(TREADLE_UNSUPPORTED, "%s: %s", kernel_.op, reason);
  }
  int64_t extents[kMaxRank];
  for (int axis = 0; axis < variant->rank; ++axis) {
    extents[axis] = call.ExtentOf(*variant, axis);
  }
  const int64_t programs = variant->count_programs(extents);
  for (int64_t first = 0; first < programs; first += MaxPrograms()) {
    Value values[kMaxParameters];
    size_t count = 0;
    for (const Parameter& parameter : variant->parameters) {
      values[count++] = call.ValueOf(*variant, parameter, first);
    }
    TREADLE_RETURN_IF_ERROR(Launch(context, call.device_index(), *variant,
                                   {values, count},
                                   std::min(programs - first, MaxPrograms())));
  }
  return TREADLE_OK;
}

const char* KernelUnavailable(const Kernel& kernel) {
  const bool has_image =
      std::ranges::count(kernel.variants, nullptr, &Variant::failure) > 0;
  return has_image ? DeviceUnavailable() : kernel.variants.front().failure;
}

}  // namespace treadle::generated
