#include "ascend/stand_in/view.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <utility>

#include "ascend/stand_in/stand_in.h"

namespace treadle::stand_in {
namespace {

// A half's bits, moved to those of a float, are too small by this factor.
constexpr float kHalfScale = 0x1p112F;

float FromHalf(uint32_t bits) {
  const uint32_t sign = (bits & 0x8000) << 16;
  const uint32_t rest = (bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) {
    return std::bit_cast<float>(sign | 0x7f800000 | rest);
  }
  return std::bit_cast<float>(sign | rest) * kHalfScale;
}

uint16_t ToHalf(float value) {
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::fabs(value);
  if (std::isnan(value)) return 0x7e00;
  if (size >= 65520) return sign | 0x7c00;
  const int exponent = size < 0x1p-14F ? -14 : std::ilogb(size);
  const auto units = std::lrint(std::ldexp(size, 10 - exponent));
  return sign | (((exponent + 14) << 10) + units);
}

uint16_t ToBFloat(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

template <typename T>
T& At(const View& view, int64_t offset) {
  return reinterpret_cast<T*>(view.data)[offset];
}

double Read(const View& view, int64_t offset) {
  switch (view.type) {
    case kF32:
      return At<float>(view, offset);
    case kF16:
      return FromHalf(At<uint16_t>(view, offset));
    case kBF16:
      return std::bit_cast<float>(uint32_t{At<uint16_t>(view, offset)} << 16);
    case kI8:
      return At<int8_t>(view, offset);
    case kI16:
      return At<int16_t>(view, offset);
    case kI32:
      return At<int32_t>(view, offset);
    case kI64:
      return static_cast<double>(At<int64_t>(view, offset));
    default:
      return At<uint8_t>(view, offset);
  }
}

void Write(const View& view, int64_t offset, double value) {
  const auto single = static_cast<float>(value);
  switch (view.type) {
    case kF32:
      At<float>(view, offset) = single;
      break;
    case kF16:
      At<uint16_t>(view, offset) = ToHalf(single);
      break;
    case kBF16:
      At<uint16_t>(view, offset) = ToBFloat(single);
      break;
    case kI8:
      At<int8_t>(view, offset) = static_cast<int8_t>(value);
      break;
    case kI16:
      At<int16_t>(view, offset) = static_cast<int16_t>(value);
      break;
    case kI32:
      At<int32_t>(view, offset) = static_cast<int32_t>(value);
      break;
    case kI64:
      At<int64_t>(view, offset) =
          static_cast<int64_t>(std::clamp(value, -0x1p62, 0x1p62));
      break;
    default:
      At<uint8_t>(view, offset) = value != 0 ? 1 : 0;
  }
}

// Calls visit(index, offset) in row-major order.
template <typename Visit>
void ForEach(const Shape& shape, const Shape& strides, Visit visit) {
  Shape position(shape.size());
  int64_t offset = 0;
  for (int64_t index = 0, count = CountOf(shape); index < count; ++index) {
    visit(index, offset);
    for (size_t axis = shape.size(); axis-- > 0;) {
      offset += strides[axis];
      if (++position[axis] < shape[axis]) break;
      offset -= strides[axis] * shape[axis];
      position[axis] = 0;
    }
  }
}

}  // namespace

int64_t BytesOf(int type) {
  if (type == kF32 || type == kI32) return 4;
  if (type == kF16 || type == kBF16 || type == kI16) return 2;
  if (type == kI64) return 8;
  return type == kBool || type == kI8 ? 1 : 0;
}

int64_t CountOf(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

Shape DenseStrides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * shape[axis];
  }
  return strides;
}

Shape Broadcast(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return Broadcast(b, a);
  Shape both = a;
  for (size_t axis = 0; axis < b.size(); ++axis) {
    int64_t& extent = both[a.size() - b.size() + axis];
    if (extent != b[axis] && extent != 1 && b[axis] != 1) return {};
    extent = std::max(extent, b[axis]);
  }
  return both;
}

int64_t View::extent(int from_end) const {
  const int axis = static_cast<int>(shape.size()) + from_end;
  return axis >= 0 ? shape[axis] : 1;
}

size_t View::span_bytes() const {
  int64_t span = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    span += (shape[axis] - 1) * strides[axis];
  }
  return span * BytesOf(type);
}

bool View::is_transposed() const {
  if (shape.size() < 2) return false;
  View swapped = *this;
  std::swap(swapped.shape.end()[-1], swapped.shape.end()[-2]);
  std::swap(swapped.strides.end()[-1], swapped.strides.end()[-2]);
  return swapped.is_dense();
}

bool View::Overlaps(const void* first, size_t bytes) const {
  const auto own = reinterpret_cast<uintptr_t>(data);
  const auto other = reinterpret_cast<uintptr_t>(first);
  return bytes > 0 && own < other + bytes && other < own + span_bytes();
}

Values View::LoadAs(const Shape& broadcast) const {
  Shape steps(broadcast.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1) {
      steps[broadcast.size() - shape.size() + axis] = strides[axis];
    }
  }
  Values values(CountOf(broadcast));
  ForEach(broadcast, steps, [&](int64_t index, int64_t offset) {
    values[index] = Read(*this, offset);
  });
  return values;
}

void View::Store(const Values& values) const {
  ForEach(shape, strides, [&](int64_t index, int64_t offset) {
    Write(*this, offset, values[index]);
  });
}

Values GatherRows(const View& matrix, const View& indices) {
  Values rows;
  for (double index : indices.Load()) {
    if (index < 0 || index >= static_cast<double>(matrix.shape[0])) {
      StandInFault("row %g is read outside its table", index);
      index = 0;
    }
    const int64_t offset = static_cast<int64_t>(index) * matrix.shape[1];
    for (int64_t i = 0; i < matrix.shape[1]; ++i)
      rows.push_back(Read(matrix, offset + i));
  }
  return rows;
}

Values Rotated(const Values& heads, const Values& cos, const Values& sin,
               int64_t tokens, int64_t head_size, bool interleaved) {
  const int64_t channels = std::ssize(cos) / tokens;
  const int64_t token_size = std::ssize(heads) / tokens;
  const int64_t distance = interleaved ? 1 : channels / 2;
  Values result = heads;
  for (int64_t i = 0; i < std::ssize(heads); ++i) {
    const int64_t channel = i % head_size;
    if (channel >= channels) continue;
    const bool is_first = channel / distance % 2 == 0;
    const double other = is_first ? -heads[i + distance] : heads[i - distance];
    const int64_t angle = i / token_size * channels + channel;
    result[i] = heads[i] * cos[angle] + other * sin[angle];
  }
  return result;
}

}  // namespace treadle::stand_in
