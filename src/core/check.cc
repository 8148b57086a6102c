// The checks that operators call.
#include "core/check.h"

#include <algorithm>
#include <cinttypes>
#include <cstdarg>
#include <cstdio>
#include <string>
#include <vector>

#include "core/text.h"

namespace treadle {
namespace {

std::string ExtentsText(std::span<const int64_t> leading,
                        std::initializer_list<int64_t> rest) {
  std::vector<std::string> extents;
  for (const int64_t extent : leading)
    extents.push_back(std::to_string(extent));
  for (const int64_t extent : rest) extents.push_back(std::to_string(extent));
  return std::string("[").append(Join(extents)).append("]");
}

}  // namespace

std::string ShapeText(const treadle_tensor& tensor) {
  return ExtentsText(std::span(tensor.shape, tensor.rank), {});
}

bool Checker::Fail(const char* format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof(text), format, arguments);
  va_end(arguments);
  treadle_fail(status_, "%s: %s", op_.name, text);
  return false;
}

bool Checker::FailRank(const char* name, const treadle_tensor& tensor,
                       int least, int most) {
  std::string expected = std::to_string(least);
  if (most != least)
    expected += most == kMaxRank ? " or more" : " to " + std::to_string(most);
  return Fail("%s has shape %s, expected %s axes", name,
              ShapeText(tensor).c_str(), expected.c_str());
}

bool Checker::Shape(const char* name, const treadle_tensor* tensor,
                    std::span<const int64_t> leading,
                    std::initializer_list<int64_t> rest) {
  if (tensor == nullptr) return true;
  bool equal =
      static_cast<size_t>(tensor->rank) == leading.size() + rest.size();
  const int64_t* actual = tensor->shape;
  for (const int64_t extent : leading) equal = equal && *actual++ == extent;
  for (const int64_t extent : rest) equal = equal && *actual++ == extent;
  return equal ||
         Fail("%s has shape %s, expected %s", name, ShapeText(*tensor).c_str(),
              ExtentsText(leading, rest).c_str());
}

bool Checker::SameType(const char* name, const treadle_tensor* tensor,
                       const char* other_name, const treadle_tensor& other) {
  if (tensor == nullptr || tensor->dtype == other.dtype) return true;
  status_ = TREADLE_INVALID_TYPE;
  return Fail("%s has dtype %s, expected %s as %s has", name,
              NameOf(TypeOf(*tensor)), NameOf(TypeOf(other)), other_name);
}

bool Checker::OneElement(const char* name, const treadle_tensor* tensor) {
  return tensor == nullptr || ElementCount(*tensor) == 1 ||
         Fail("%s has shape %s, expected one element", name,
              ShapeText(*tensor).c_str());
}

bool Checker::Together(const char* name, const void* one,
                       const char* other_name, const void* other) {
  return (one == nullptr) == (other == nullptr) ||
         Fail("%s is given without %s, expected both or neither",
              one != nullptr ? name : other_name,
              one != nullptr ? other_name : name);
}

bool Checker::IndicesBelow(const char* name, const treadle_tensor& indices,
                           int64_t limit, const int64_t* exempt) {
  if (indices.device_type != TREADLE_DEVICE_CPU) return true;
  const int64_t count = ElementCount(indices);
  const bool dense = IsDense(indices);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t offset = dense ? i : OffsetOf(indices, i);
    const int64_t value =
        indices.dtype == TREADLE_INT64
            ? static_cast<const int64_t*>(indices.data)[offset]
            : static_cast<const int32_t*>(indices.data)[offset];
    if ((value < 0 || value >= limit) &&
        (exempt == nullptr || value != *exempt)) {
      return Fail("%s holds %" PRId64 " at index %" PRId64
                  ", expected a value in [0, %" PRId64 ")",
                  name, value, i, limit);
    }
  }
  return true;
}

}  // namespace treadle
