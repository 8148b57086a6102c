// One member of an operator's arguments, with the rules that need no code.
#ifndef TREADLE_CORE_FIELD_H_
#define TREADLE_CORE_FIELD_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/tensor.h"

namespace treadle {

// A set of dtypes, a bit for each.
using TypeSet = uint32_t;
constexpr TypeSet Only(DataType dtype) { return 1U << static_cast<int>(dtype); }
inline constexpr TypeSet kFloats = Only(DataType::kFloat32) |
                                   Only(DataType::kFloat16) |
                                   Only(DataType::kBFloat16);
inline constexpr TypeSet kIndices =
    Only(DataType::kInt32) | Only(DataType::kInt64);

inline constexpr int kMaxTensorFields = 20;

struct Field {
  treadle_field info;
  TypeSet types = kFloats;
  std::string_view like = {};
  std::string_view may_be = {};
  bool has_holes = false;
  // `like` and `may_be` as positions among the operator's tensors.
  int like_index = -1;
  uint32_t may_be_mask = 0;

  constexpr Field Optional() const {
    Field f = *this;
    f.info.is_optional = 1;
    return f;
  }
  constexpr Field Of(TypeSet allowed) const {
    Field f = *this;
    f.types = allowed;
    return f;
  }
  constexpr Field Of(DataType dtype) const { return Of(Only(dtype)); }
  // It has the shape of that member, where both are given.
  constexpr Field Like(std::string_view name) const {
    Field f = *this;
    f.like = name;
    return f;
  }
  // This output may be exactly one of these inputs, named between spaces.
  constexpr Field MayBe(std::string_view names) const {
    Field f = *this;
    f.may_be = names;
    return f;
  }
  // Only some elements of this output are written.
  constexpr Field InPart() const {
    Field f = *this;
    f.info.is_written_in_part = 1;
    return f;
  }
  // It is an optional copy, on the CPU, of that int32 member.
  constexpr Field HostCopyOf(std::string_view name) const {
    Field f = Optional().Of(DataType::kInt32).Like(name);
    f.info.is_host_copy = 1;
    return f;
  }
  // This list may hold null entries.
  constexpr Field WithHoles() const {
    Field f = *this;
    f.has_holes = true;
    return f;
  }

  constexpr bool HoldsTensors() const {
    return info.type == TREADLE_FIELD_TENSOR ||
           info.type == TREADLE_FIELD_TENSOR_LIST;
  }

  template <typename Value>
  Value In(const void* args) const {
    return *reinterpret_cast<const Value*>(static_cast<const char*>(args) +
                                           info.offset);
  }
};

// These judge an operator's description while it is compiled.

constexpr int CountOf(std::span<const Field> fields, treadle_field_type type) {
  int count = 0;
  for (const Field& field : fields) count += field.info.type == type ? 1 : 0;
  return count;
}

constexpr bool CoversInOrder(std::span<const Field> fields, size_t args_size) {
  size_t offset = 8;
  for (const Field& field : fields) {
    if (field.info.offset != offset) return false;
    offset += 8;
  }
  return offset == args_size;
}

// Whether each of `names` is another member of the same type as `owner`.
constexpr bool AreSiblings(std::span<const Field> fields, const Field& owner,
                           std::string_view names) {
  while (!names.empty()) {
    const std::string_view name = names.substr(0, names.find(' '));
    bool found = false;
    for (const Field& field : fields) {
      found = found || (&field != &owner && field.info.name == name &&
                        field.info.type == owner.info.type);
    }
    if (!found) return false;
    names.remove_prefix(name.size() + (name.size() < names.size() ? 1 : 0));
  }
  return true;
}

constexpr bool EveryLikeResolves(std::span<const Field> fields) {
  for (const Field& field : fields) {
    if (field.like.empty()) continue;
    if (!field.HoldsTensors() ||
        field.like.find(' ') != std::string_view::npos ||
        !AreSiblings(fields, field, field.like))
      return false;
  }
  return true;
}

constexpr bool EveryMayBeResolves(std::span<const Field> fields) {
  for (const Field& field : fields) {
    if (field.may_be.empty()) continue;
    if (field.info.type != TREADLE_FIELD_TENSOR || field.info.is_written == 0 ||
        !AreSiblings(fields, field, field.may_be))
      return false;
  }
  return true;
}

// An older caller leaves an appended tensor null.
constexpr bool AppendedAreOptional(std::span<const Field> fields,
                                   size_t first_members) {
  if (first_members > fields.size()) return false;
  for (const Field& field : fields.subspan(first_members)) {
    if (field.HoldsTensors() && field.info.is_optional == 0) return false;
  }
  return true;
}

}  // namespace treadle

#endif  // TREADLE_CORE_FIELD_H_
