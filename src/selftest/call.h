// One call of any operator, described on the host: its tensors' layouts and
// contents, its scalars, and what it must write.
#ifndef TREADLE_SELFTEST_CALL_H_
#define TREADLE_SELFTEST_CALL_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "selftest/approx.h"
#include "selftest/numbers.h"

namespace treadle::selftest {

using Shape = std::vector<int64_t>;
// The value of the element with a row-major index.
using Fill = std::function<double(int64_t)>;

int64_t Product(const Shape& shape);
Shape DenseStrides(const Shape& shape);
Shape Join(Shape first, const Shape& second);
// The shape less its last `count` axes.
Shape Leading(const Shape& shape, size_t count = 1);
std::string ToString(const Shape& shape);

// A place in one of a call's buffers, counted in elements.
struct View {
  DataType dtype = kF32;
  Shape shape;
  Shape strides;
  int64_t offset = 0;
  size_t buffer = 0;

  int64_t count() const { return Product(shape); }
  int64_t width() const { return shape.back(); }
  int64_t rows() const { return Product(Leading(shape)); }
};

class Call;

// A tensor argument, or an entry of a list of them.
struct Array : View {
  std::string field;
  Fill fill;             // Without one the elements hold NaN.
  bool is_null = false;  // A null entry of a list.
  // If set, runs once the earlier arrays have their values, before the fill.
  std::function<void(const Call&)> prepare;
  // Row-major, from Call::Materialize and from the oracle.
  std::vector<double> values;
  std::vector<Approx> expected;
};

// Calls visit(row-major index, byte offset in the buffer) for each element.
template <typename Visit>
void ForEachElement(const View& view, Visit visit) {
  const int64_t count = view.count();
  const int64_t size = SizeOf(view.dtype);
  const int64_t width = view.shape.empty() ? 1 : view.width();
  const int64_t step = view.shape.empty() ? 0 : view.strides.back() * size;
  for (int64_t first = 0; first < count; first += width) {
    int64_t offset = view.offset;
    int64_t row = first / width;
    for (int axis = static_cast<int>(view.shape.size()) - 2; axis >= 0;
         --axis) {
      offset += row % view.shape[axis] * view.strides[axis];
      row /= view.shape[axis];
    }
    for (int64_t i = 0; i < width; ++i) {
      visit(first + i, offset * size + i * step);
    }
  }
}

// A view's values in row-major order.
std::vector<double> ReadElements(const std::byte* buffer, const View& view);

class Call {
 public:
  // The untouchable bytes before and after each buffer.
  static constexpr size_t kGuardBytes = 256;

  explicit Call(std::string op);
  Call(Call&&) noexcept;
  ~Call();

  // A view of a new buffer, whose lowest element is `skip` past an aligned
  // address.
  View Allocate(DataType dtype, const Shape& shape, const Shape& strides,
                int64_t skip = 0);
  // Adding to a field again makes a list.
  Array& Add(std::string_view field, const View& view, Fill fill = nullptr);
  // Gives the operator's member host_<field> the values of that int32 vector.
  // Only Ascend gets it, so that the other devices are shown to need none.
  void CopyToHost(std::string_view field);
  // A scalar that is not set is 0.
  void Set(std::string_view field, double value);

  // Fills the arrays in the order of their addition, so that a fill may read
  // the values of an earlier array.
  void Materialize();

  const std::string& op() const { return op_; }
  const std::vector<std::unique_ptr<Array>>& arrays() const { return arrays_; }
  std::vector<Array*> List(std::string_view field) const;
  Array* Find(std::string_view field) const;
  Array& operator[](std::string_view field) const { return *Find(field); }
  // The array that such a member repeats, or null.
  Array* OriginalOf(std::string_view host_field) const;
  double Scalar(std::string_view field) const;
  bool Flag(std::string_view field) const { return Scalar(field) != 0; }
  // Records an output's right values, if the call has that output.
  void Expect(std::string_view field, std::vector<Approx> values) const;

  // All buffers and guards, as they are before the call.
  const std::vector<std::byte>& image() const { return image_; }
  size_t BufferStart(const View& view) const { return starts_[view.buffer]; }

  // An index in it is out of range: an error on the CPU, NaN on a device.
  bool out_of_range = false;
  // For the context's weights_are_constant.
  bool has_constant_weights = false;
  // Bad offsets give an element several writers, so its bits may vary.
  bool has_races = false;
  // Formulas differ in whether an infinity gives NaN or another infinity.
  bool has_infinities = false;

 private:
  std::string op_;
  std::vector<std::unique_ptr<Array>> arrays_;
  std::vector<std::pair<std::string, double>> scalars_;
  std::vector<std::string> copied_to_host_;
  std::vector<size_t> starts_ = {kGuardBytes};  // The last is the image's size.
  std::vector<std::byte> image_;
};

}  // namespace treadle::selftest

#endif  // TREADLE_SELFTEST_CALL_H_
