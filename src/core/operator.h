// Describes an operator: its members, the rules that need no code, and its
// check.
#ifndef TREADLE_CORE_OPERATOR_H_
#define TREADLE_CORE_OPERATOR_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <vector>

#include "core/tensor.h"

namespace treadle {

class Checker;

// A set of dtypes, a bit for each.
using TypeSet = uint32_t;
constexpr TypeSet Only(DataType dtype) { return 1U << static_cast<int>(dtype); }
inline constexpr TypeSet kF32 = Only(DataType::kFloat32);
inline constexpr TypeSet kFloats =
    kF32 | Only(DataType::kFloat16) | Only(DataType::kBFloat16);
inline constexpr TypeSet kIndices =
    Only(DataType::kInt32) | Only(DataType::kInt64);

inline constexpr int kMaxTensorFields = 16;

struct Field {
  treadle_field info;
  TypeSet types = kFloats;
  const char* like = nullptr;
  const char* may_be = "";
  bool has_holes = false;
  // `like` and `may_be` as positions among the operator's tensors.
  int like_index = -1;
  uint32_t may_be_mask = 0;

  Field Optional() const {
    Field f = *this;
    f.info.is_optional = 1;
    return f;
  }
  Field Of(TypeSet allowed) const {
    Field f = *this;
    f.types = allowed;
    return f;
  }
  // It has the shape of that member, where both are given.
  Field Like(const char* name) const {
    Field f = *this;
    f.like = name;
    return f;
  }
  // This output may be exactly one of these inputs, named between spaces.
  Field MayBe(const char* names) const {
    Field f = *this;
    f.may_be = names;
    return f;
  }
  // This list may hold null entries.
  Field WithHoles() const {
    Field f = *this;
    f.has_holes = true;
    return f;
  }

  template <typename Value>
  Value In(const void* args) const {
    return *reinterpret_cast<const Value*>(static_cast<const char*>(args) +
                                           info.offset);
  }
};

}  // namespace treadle

struct treadle_operator {
  using Check = bool (*)(treadle::Checker& checker, const void* args);

  // Adds itself to the operators. Only while the library is being loaded.
  treadle_operator(const char* name, size_t first_size, Check check,
                   std::initializer_list<treadle::Field> fields);

  const char* name;
  size_t first_size;  // Of its arguments, when they were first released.
  size_t args_size;
  Check check;
  size_t index = 0;  // In treadle::Operators().
  std::vector<treadle::Field> fields;
  std::vector<treadle::Field> tensors;
  std::vector<treadle::Field> lists;
  treadle::Field list_length;
};

namespace treadle {

// In the order of their names.
const std::vector<treadle_operator*>& Operators();

}  // namespace treadle

#endif  // TREADLE_CORE_OPERATOR_H_
