// The rules that hold for the tensors of every operator.
#include <algorithm>
#include <cinttypes>
#include <cstdint>
#include <string>
#include <vector>

#include "core/check.h"
#include "core/registry.h"
#include "core/sized.h"
#include "core/text.h"

namespace treadle {
namespace {

// Far above any memory, and low enough that kernels' offsets cannot overflow.
constexpr int64_t kLargestCount = int64_t{1} << 57;

std::string TypesText(TypeSet types) {
  std::vector<std::string> names;
  for (int dtype = 0; SizeOf(static_cast<DataType>(dtype)) > 0; ++dtype) {
    if ((types >> dtype & 1U) != 0)
      names.emplace_back(NameOf(static_cast<DataType>(dtype)));
  }
  return Join(names, " or ");
}

}  // namespace

std::string Checker::Argument::Name() const {
  std::string name = field->info.name;
  if (entry >= 0) name.append("[").append(std::to_string(entry)).append("]");
  return name;
}

inline bool Checker::CheckHeader(const Argument& argument) {
  const treadle_tensor& t = *argument.tensor;
  if (t.struct_size != sizeof(t)) [[unlikely]] {
    treadle_tensor copy;
    if (ReadSized(op_.name, argument.Name().c_str(), &t, &copy) != TREADLE_OK)
      return false;
  }
  if (t.rank < 0 || t.rank > kMaxRank) {
    return Fail("%s has rank %d, expected 0 to %d", argument.Name().c_str(),
                t.rank, kMaxRank);
  }
  if (SizeOf(TypeOf(t)) == 0 ||
      (argument.field->types & Only(TypeOf(t))) == 0) {
    status_ = TREADLE_INVALID_TYPE;
    return Fail("%s has dtype %s, expected %s", argument.Name().c_str(),
                NameOf(TypeOf(t)), TypesText(argument.field->types).c_str());
  }
  if (t.device_type < 0 || t.device_type >= kDeviceTypes ||
      t.device_index < 0) {
    return Fail(
        "%s is on device type %d, index %d, expected a cpu, cuda or ascend "
        "device",
        argument.Name().c_str(), t.device_type, t.device_index);
  }
  if (argument.field->info.is_host_copy != 0) {
    return t.device_type == TREADLE_DEVICE_CPU ||
           Fail("%s is on device %s:%d, expected the cpu",
                argument.Name().c_str(),
                treadle_device_type_name(t.device_type), t.device_index);
  }
  if (device_owner_ == nullptr) {
    device_owner_ = argument.field->info.name;
    device_ = DeviceOf(t);
  } else if (DeviceOf(t).type != device_.type ||
             t.device_index != device_.index) {
    return Fail("%s is on device %s:%d, expected %s:%d as %s is",
                argument.Name().c_str(),
                treadle_device_type_name(t.device_type), t.device_index,
                treadle_device_type_name(static_cast<int32_t>(device_.type)),
                device_.index, device_owner_);
  }
  return true;
}

inline bool Checker::CheckTensor(Argument& argument) {
  if (!CheckHeader(argument)) return false;
  const treadle_tensor& t = *argument.tensor;
  int64_t count = 1;  // Of the axes that are not empty.
  int64_t below = 0;
  int64_t above = 0;
  bool empty = false;
  bool nested = true;  // Each stride clears the axes after it.
  for (int axis = t.rank - 1; axis >= 0; --axis) {
    const int64_t extent = t.shape[axis];
    if (extent <= 1) {
      if (extent < 0) {
        return Fail("%s has shape %s, expected no negative extent",
                    argument.Name().c_str(), ShapeText(t).c_str());
      }
      empty = empty || extent == 0;
      continue;
    }
    int64_t reach = 0;
    if (__builtin_mul_overflow(count, extent, &count) ||
        __builtin_mul_overflow(extent - 1, t.strides[axis], &reach) ||
        count > kLargestCount || reach > kLargestCount - above ||
        reach < -kLargestCount - below) {
      return Fail("%s has shape %s and stride %" PRId64
                  " on axis %d, expected sizes that fit in memory",
                  argument.Name().c_str(), ShapeText(t).c_str(),
                  t.strides[axis], axis);
    }
    nested = nested && t.strides[axis] > above - below;
    if (reach < 0) {
      below += reach;
    } else {
      above += reach;
    }
  }
  const bool written = argument.field->info.is_written != 0;
  has_output_ = has_output_ || written;
  if (empty) return true;
  has_output_element_ = has_output_element_ || written;

  const int64_t size = SizeOf(TypeOf(t));
  const auto address = reinterpret_cast<uintptr_t>(t.data);
  if (address == 0) {
    return Fail("%s has shape %s and null data, expected memory",
                argument.Name().c_str(), ShapeText(t).c_str());
  }
  if ((address & (size - 1)) != 0) {
    return Fail(
        "%s has data at %p, expected a multiple of its element's %" PRId64
        " bytes",
        argument.Name().c_str(), t.data, size);
  }
  argument.range = {address + below * size, address + (above + 1) * size};
  if (argument.range.begin > address || argument.range.end <= address) {
    return Fail(
        "%s has strides that leave the address space, expected sizes that fit "
        "in memory",
        argument.Name().c_str());
  }
  return !written || nested || !OverlapsItself(t) ||
         Fail(
             "%s has strides that overlap its own elements, expected a place "
             "for each",
             argument.Name().c_str());
}

// A device's values cannot be compared without waiting for it.
bool Checker::CheckHostCopy(const Argument& copy, const Argument& original) {
  if (original.tensor == nullptr) {
    return Fail("%s is given without %s, expected both", copy.Name().c_str(),
                original.Name().c_str());
  }
  if (original.tensor->device_type != TREADLE_DEVICE_CPU) return true;
  for (int64_t i = 0; i < ElementCount(*copy.tensor); ++i) {
    const auto value_in = [i](const treadle_tensor& t) {
      return static_cast<const int32_t*>(t.data)[OffsetOf(t, i)];
    };
    if (value_in(*copy.tensor) != value_in(*original.tensor)) {
      return Fail("%s holds %d at index %" PRId64 ", expected %d as %s does",
                  copy.Name().c_str(), value_in(*copy.tensor), i,
                  value_in(*original.tensor), original.Name().c_str());
    }
  }
  return true;
}

inline bool Checker::CheckLikes(std::span<const Argument> arguments) {
  for (const Argument& argument : arguments) {
    if (argument.tensor == nullptr || argument.field->like_index < 0) continue;
    const Argument& like = arguments[argument.field->like_index];
    if (like.tensor != nullptr && !SameShape(*argument.tensor, *like.tensor)) {
      return Fail("%s has shape %s, expected %s as %s has",
                  argument.Name().c_str(), ShapeText(*argument.tensor).c_str(),
                  ShapeText(*like.tensor).c_str(), like.Name().c_str());
    }
    if (argument.field->info.is_host_copy != 0 &&
        !CheckHostCopy(argument, like))
      return false;
  }
  return true;
}

// For two tensors whose ranges intersect.
bool Checker::CheckPair(const Argument& output, const Argument& other,
                        bool may_be) {
  if (may_be && IsSameView(*output.tensor, *other.tensor)) return true;
  return Interleave(*output.tensor, *other.tensor) ||
         Fail("%s overlaps %s, expected %sseparate memory",
              output.Name().c_str(), other.Name().c_str(),
              may_be ? "exactly the same view or " : "");
}

bool Checker::CheckLists(const void* args, std::span<const Argument> members) {
  // Bounds the memory that a garbage count could make us reserve.
  constexpr int64_t kLongestList = 1 << 24;
  const auto count = op_.list_length.In<int64_t>(args);
  if (count < 0 || count > kLongestList) {
    return Fail("%s is %" PRId64 ", expected 0 to %" PRId64,
                op_.list_length.info.name, count, kLongestList);
  }
  has_output_ = true;
  if (count == 0) return true;
  std::vector<Argument> all(members.begin(), members.end());
  all.reserve(members.size() + count * op_.lists.size());
  for (int64_t i = 0; i < count; ++i) {
    for (const Field& field : op_.lists) {
      const auto* list = field.In<const treadle_tensor* const*>(args);
      Argument& entry = all.emplace_back(
          Argument{&field, list != nullptr ? list[i] : nullptr, i, {}});
      if (entry.tensor != nullptr) {
        if (!CheckTensor(entry)) return false;
      } else if (list == nullptr ? field.info.is_optional == 0
                                 : !field.has_holes) {
        return Fail("%s is null, expected a tensor", entry.Name().c_str());
      }
    }
    if (!CheckLikes(std::span(all).last(op_.lists.size()))) return false;
  }
  // Sorted by address, a tensor can meet only those that start inside it.
  std::erase_if(all,
                [](const Argument& a) { return a.range.begin == a.range.end; });
  std::sort(all.begin(), all.end(), [](const Argument& a, const Argument& b) {
    return a.range.begin < b.range.begin;
  });
  for (auto first = all.begin(); first != all.end(); ++first) {
    for (auto second = first + 1;
         second != all.end() && second->range.begin < first->range.end;
         ++second) {
      if (first->field->info.is_written != 0
              ? !CheckPair(*first, *second, false)
              : second->field->info.is_written != 0 &&
                    !CheckPair(*second, *first, false)) {
        return false;
      }
    }
  }
  return true;
}

inline bool Checker::CheckAll(const void* args) {
  // Left uninitialised: clearing all of it would cost more than the checks.
  alignas(Argument) char storage[kMaxTensorFields * sizeof(Argument)];
  const std::span members(reinterpret_cast<Argument*>(storage),
                          op_.tensors.size());
  for (size_t i = 0; i < members.size(); ++i) {
    const Field& field = op_.tensors[i];
    Argument& member = *new (&members[i]) Argument{
        &field, field.In<const treadle_tensor*>(args), -1, {}};
    if (member.tensor != nullptr) {
      if (!CheckTensor(member)) return false;
    } else if (field.info.is_optional == 0) {
      return Fail("%s is null, expected a tensor", field.info.name);
    }
  }
  if (!op_.lists.empty() && !CheckLists(args, members)) return false;
  if (!CheckLikes(members) || !op_.check(*this, args)) return false;
  for (const Argument& output : members) {
    if (output.field->info.is_written == 0 || output.tensor == nullptr)
      continue;
    for (size_t i = 0; i < members.size(); ++i) {
      if (&members[i] != &output && output.range.Intersects(members[i].range) &&
          !CheckPair(output, members[i],
                     (output.field->may_be_mask >> i & 1U) != 0)) {
        return false;
      }
    }
  }
  return true;
}

treadle_status Checker::Run(const void* args) {
  return CheckAll(args) ? TREADLE_OK : status_;
}

}  // namespace treadle
