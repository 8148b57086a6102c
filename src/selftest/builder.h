// What the files under families/ use to turn a case into a call.
#ifndef TREADLE_SELFTEST_BUILDER_H_
#define TREADLE_SELFTEST_BUILDER_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "selftest/call.h"
#include "selftest/cases.h"

namespace treadle::selftest {

// Understands these options itself:
//   any_dtypes             each tensor has a random float dtype
//   in_place, crossed      see OutputOver
//   large, small           activations of about 300 and 0.001
//   nan, infinity          in some rows of the activations
//   subnormal              activations about the dtype's smallest normal
class Builder {
 public:
  Builder(const Case& c, Call* call);

  const Shape& shape() const { return case_.shape; }
  Call& call() { return *call_; }
  Random& random() { return random_; }
  bool Has(std::string_view option) const;
  // Whether the operator's name contains the text.
  bool Is(std::string_view text) const;

  // The case's dtype, or f32 if it has the option.
  DataType Dtype(std::string_view f32_option = "");
  DataType IndexType() const { return Has("int32") ? kI32 : kI64; }
  Fill Uniform(double low, double high);
  // Whole numbers in [0, limit). The option out_of_range spoils some.
  Fill Indices(int64_t limit);
  // Values within +-size, but for the options above.
  Fill Activations(const View& view, double size);

  // A new buffer in the case's layout. Only a view that may repeat gets zero
  // strides.
  View Place(DataType dtype, const Shape& shape, bool may_repeat = false);
  View PlaceDense(DataType dtype, const Shape& shape);
  // Slices of one buffer's last axis.
  std::vector<View> PlaceFused(DataType dtype, const Shape& leading,
                               const Shape& widths);

  Array& Activation(std::string_view field, const Shape& shape, DataType dtype,
                    double size = 2);
  // The fill's values must not depend on their place: they may be repeated.
  Array& Input(std::string_view field, const Shape& shape, DataType dtype,
               Fill fill);
  // A weight, which is f32 with the option f32_weight.
  Array& Weight(std::string_view field, const Shape& shape, double size = 2);
  Array& Output(std::string_view field, const Shape& shape, DataType dtype);
  // An output of the input's shape. With in_place it is the input itself; with
  // crossed too, it is the less usual input `other`, if there is one.
  Array& OutputOver(std::string_view field, const View& input, DataType dtype,
                    const View* other = nullptr);
  void Set(std::string_view field, double value) { call_->Set(field, value); }
  // Sets the flag that has the option's name.
  void SetFlag(std::string_view option) { Set(option, Has(option) ? 1 : 0); }

 private:
  const Case& case_;
  Call* call_;
  std::vector<std::string> options_;
  Random random_;
};

// Operators that share their shapes, options and formulas.
struct Family {
  // These operators run on every boundary shape in every dtype, and on the
  // large shapes.
  std::string_view main_ops;
  // These share kernels with the main ones, and run once on each boundary
  // shape.
  std::string_view other_ops;
  void (*describe)(Builder&);
  void (*solve)(Call&);
  // Sets of options, between commas. Any mix of their words must be valid.
  std::string_view option_sets;
  // These shapes run with every layout and set of options. The first two are
  // small.
  std::vector<Shape> typical;
  std::vector<Shape> boundaries;
  std::vector<Shape> large;
  Shape (*random_shape)(Random&);
  // Too costly to cross with dtypes and options: each operator runs these as
  // they are, under its own name.
  std::vector<Case> chosen = {};
};

// Entries of Family::chosen.
Case Chosen(Shape shape, DataType dtype, std::string options,
            Layout layout = Layout::kDense);
Case Quick(Shape shape, DataType dtype, std::string options);

// A family of operators over rows, with the shapes that all such families
// share.
Family RowFamily(std::string_view main_ops, std::string_view other_ops,
                 void (*describe)(Builder&), void (*solve)(Call&),
                 std::string_view option_sets);

// Small extents, now and then 0.
Shape RandomExtents(Random& random, int64_t rank);
// Mostly near a multiple of a vector's length.
int64_t RandomWidth(Random& random, int64_t limit);

// Each file under families/ defines one, and so joins the case list.
struct FamilyRegistration {
  explicit FamilyRegistration(void (*add)(std::vector<Family>& families));
};

}  // namespace treadle::selftest

#endif  // TREADLE_SELFTEST_BUILDER_H_
