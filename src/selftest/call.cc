#include "selftest/call.h"

#include <algorithm>

namespace treadle::selftest {

int64_t Product(const Shape& shape) {
  int64_t product = 1;
  for (const int64_t extent : shape) product *= extent;
  return product;
}

Shape DenseStrides(const Shape& shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

Shape Join(Shape first, const Shape& second) {
  for (const int64_t extent : second) first.push_back(extent);
  return first;
}

Shape Leading(const Shape& shape, size_t count) {
  return {shape.begin(), shape.end() - static_cast<ptrdiff_t>(count)};
}

std::string ToString(const Shape& shape) {
  std::string text = "[";
  for (const int64_t extent : shape) {
    if (text.size() > 1) text += ',';
    text += std::to_string(extent);
  }
  return text + ']';
}

std::vector<double> ReadElements(const std::byte* buffer, const View& view) {
  std::vector<double> values(view.count());
  WithDtype(view.dtype, [&](auto dtype) {
    ForEachElement(view, [buffer, dtype, to = values.data()](int64_t index,
                                                             int64_t offset) {
      to[index] = Load(buffer + offset, dtype);
    });
  });
  return values;
}

Call::Call(std::string op) : op_(std::move(op)) {}
Call::Call(Call&&) noexcept = default;
Call::~Call() = default;

View Call::Allocate(DataType dtype, const Shape& shape, const Shape& strides,
                    int64_t skip) {
  View view{dtype, shape, strides, skip, starts_.size() - 1};
  int64_t span = skip + 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t reach = std::max<int64_t>(shape[axis] - 1, 0) * strides[axis];
    span += std::abs(reach);
    if (reach < 0) view.offset -= reach;
  }
  const size_t blocks = (span * SizeOf(dtype) - 1) / kGuardBytes + 2;
  starts_.push_back(starts_.back() + blocks * kGuardBytes);
  return view;
}

Array& Call::Add(std::string_view field, const View& view, Fill fill) {
  Array& array = *arrays_.emplace_back(std::make_unique<Array>());
  static_cast<View&>(array) = view;
  array.field = field;
  array.fill = std::move(fill);
  return array;
}

void Call::CopyToHost(std::string_view field) {
  copied_to_host_.emplace_back(field);
}

Array* Call::OriginalOf(std::string_view host_field) const {
  for (const std::string& field : copied_to_host_) {
    if ("host_" + field == host_field) return Find(field);
  }
  return nullptr;
}

void Call::Set(std::string_view field, double value) {
  scalars_.emplace_back(field, value);
}

void Call::Materialize() {
  image_.resize(starts_.back());
  // Every float dtype reads these as NaN. Each buffer has its own pattern, so
  // that a copy from one guard to another shows.
  std::byte* const image = image_.data();
  size_t at = 0;
  for (size_t buffer = 0; buffer < starts_.size(); ++buffer) {
    const uint64_t poison = 0x0001000100010001 * (0x7f81 + buffer % 61);
    for (const size_t end = starts_[buffer]; at < end; at += sizeof(poison)) {
      StoreAs(poison, image + at);
    }
  }
  for (const auto& array : arrays_) {
    if (array->prepare) array->prepare(*this);
    if (!array->fill) continue;
    std::byte* const buffer = image + BufferStart(*array);
    WithDtype(array->dtype, [&](auto dtype) {
      ForEachElement(*array, [buffer, dtype, &fill = array->fill](
                                 int64_t index, int64_t offset) {
        Store(fill(index), dtype, buffer + offset);
      });
    });
    array->values = ReadElements(buffer, *array);
  }
}

std::vector<Array*> Call::List(std::string_view field) const {
  std::vector<Array*> list;
  for (const auto& array : arrays_) {
    if (array->field == field) list.push_back(array.get());
  }
  return list;
}

Array* Call::Find(std::string_view field) const {
  for (const auto& array : arrays_) {
    if (array->field == field) return array.get();
  }
  return nullptr;
}

double Call::Scalar(std::string_view field) const {
  double latest = 0;
  for (const auto& [name, value] : scalars_) {
    if (name == field) latest = value;
  }
  return latest;
}

void Call::Expect(std::string_view field, std::vector<Approx> values) const {
  if (Array* array = Find(field)) array->expected = std::move(values);
}

}  // namespace treadle::selftest
