#include "selftest/builder.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace treadle::selftest {
namespace {

// How to lay out one tensor.
struct Arrangement {
  std::vector<int> order;  // The axes, from the outermost in memory.
  Shape signs;             // Multiply the strides: 1, -1 or 0.
  int64_t step = 1;
  int64_t gap = 0;  // After each axis.
  int64_t skip = 0;
};

void Scramble(Random& random, bool may_repeat, Arrangement& a) {
  // Most keep an inner stride of 1, so that they reach the tuned kernels.
  const int64_t free_axes = std::ssize(a.order) - (random.OneIn(4) ? 0 : 1);
  for (int64_t axis = 0; axis < free_axes; ++axis) {
    if (random.OneIn(2)) {
      std::swap(a.order[axis], a.order[random.Between(0, axis)]);
    }
    if (random.OneIn(5)) a.signs[axis] = -1;
    if (may_repeat && random.OneIn(6)) a.signs[axis] = 0;
  }
  if (random.OneIn(8)) a.step = random.Between(2, 3);
  if (random.OneIn(2)) a.gap = random.OneIn(2) ? 16 : random.Between(1, 9);
  if (random.OneIn(4)) a.skip = random.Between(1, 15);
}

Arrangement Arrange(Layout layout, size_t rank, bool may_repeat,
                    Random& random) {
  Arrangement a{std::vector<int>(rank), Shape(rank, 1)};
  std::iota(a.order.begin(), a.order.end(), 0);
  if (layout == Layout::kPadded) a.gap = 16;
  if (layout == Layout::kRagged) a.gap = 3;
  if (layout == Layout::kUnaligned) a.skip = 1;
  if (layout == Layout::kStepped) a.step = 2;
  if (layout == Layout::kBackwards) a.signs.assign(rank, -1);
  if (layout == Layout::kRandom) Scramble(random, may_repeat, a);
  if (rank < 2) return a;
  if (layout == Layout::kPermuted) {
    std::reverse(a.order.begin(), a.order.end() - 1);
  }
  if (layout == Layout::kReversed) std::fill_n(a.signs.begin(), rank - 1, -1);
  if (layout == Layout::kBroadcast && may_repeat) a.signs[0] = 0;
  if (layout == Layout::kTransposed) {
    std::swap(a.order[rank - 1], a.order[rank - 2]);
  }
  return a;
}

Shape RandomRows(Random& random) {
  const int64_t rank = random.Between(0, random.OneIn(4) ? 7 : 3);
  const Shape leading = RandomExtents(random, rank);
  return Join(leading, {RandomWidth(random, 9000 / (Product(leading) + 1))});
}

}  // namespace

Builder::Builder(const Case& c, Call* call)
    : case_(c), call_(call), options_(Split(c.options, ' ')), random_(c.seed) {}

bool Builder::Has(std::string_view option) const {
  return std::find(options_.begin(), options_.end(), option) != options_.end();
}

bool Builder::Is(std::string_view text) const {
  return case_.op.find(text) != std::string::npos;
}

DataType Builder::Dtype(std::string_view f32_option) {
  if (Has("any_dtypes")) return random_.Among(kFloatTypes);
  return Has(f32_option) ? kF32 : case_.dtype;
}

Fill Builder::Uniform(double low, double high) {
  const double step = (high - low) * 0x1p-53;
  return [seed = random_.Next(), low, step](int64_t i) {
    const auto steps = static_cast<int64_t>(Hash(seed, i) >> 11);
    return low + step * static_cast<double>(steps);
  };
}

Fill Builder::Indices(int64_t limit) {
  const bool spoil = Has("out_of_range");
  // The last would seem in range to a kernel that truncates it to 32 bits.
  const int64_t far = Has("int32") ? INT32_MAX : int64_t{1} << 32;
  return [seed = random_.Next(), limit, spoil, far](int64_t i) {
    const int64_t wrong[] = {-1, limit, far};
    if (spoil && i % 2 == 0)
      return static_cast<double>(wrong[(seed % 3 + i) % 3]);
    // The ends of the range come up more often.
    const auto drawn = static_cast<int64_t>(Hash(seed, i) % (limit + 2)) - 1;
    return static_cast<double>(std::clamp<int64_t>(drawn, 0, limit - 1));
  };
}

Fill Builder::Activations(const View& view, double size) {
  if (Has("large")) size = 300;
  if (Has("small")) size = 1e-3;
  if (Has("subnormal"))
    size = PowerOfTwo(FormatOf(view.dtype).min_exponent + 1);
  Fill ordinary = Uniform(-size, size);
  std::vector<double> specials;
  if (Has("nan")) specials = {kNaN, -kNaN};
  if (Has("infinity")) {
    specials.push_back(kInfinity);
    specials.push_back(-kInfinity);
    call_->has_infinities = true;
  }
  if (specials.empty()) return ordinary;
  const uint64_t period = specials.size() * (2 * view.width() + 1);
  return [seed = random_.Next(), ordinary, specials, period](int64_t i) {
    const uint64_t drawn = Hash(seed, i) % period;
    return drawn < specials.size() ? specials[drawn] : ordinary(i);
  };
}

View Builder::Place(DataType dtype, const Shape& shape, bool may_repeat) {
  const Arrangement a = Arrange(case_.layout, shape.size(),
                                may_repeat && !Has("in_place"), random_);
  Shape strides(shape.size());
  int64_t stride = a.step;
  for (size_t place = shape.size(); place-- > 0;) {
    const int axis = a.order[place];
    strides[axis] = stride * a.signs[axis];
    stride = stride * std::max<int64_t>(shape[axis], 1) + a.gap;
  }
  return call_->Allocate(dtype, shape, strides, a.skip);
}

View Builder::PlaceDense(DataType dtype, const Shape& shape) {
  return call_->Allocate(dtype, shape, DenseStrides(shape));
}

std::vector<View> Builder::PlaceFused(DataType dtype, const Shape& leading,
                                      const Shape& widths) {
  const int64_t total = std::reduce(widths.begin(), widths.end());
  View slice = PlaceDense(dtype, Join(leading, {total}));
  std::vector<View> slices;
  for (const int64_t width : widths) {
    slice.shape.back() = width;
    slices.push_back(slice);
    slice.offset += width;
  }
  return slices;
}

Array& Builder::Activation(std::string_view field, const Shape& shape,
                           DataType dtype, double size) {
  const View view = Place(dtype, shape, true);
  return call_->Add(field, view, Activations(view, size));
}

Array& Builder::Input(std::string_view field, const Shape& shape,
                      DataType dtype, Fill fill) {
  return call_->Add(field, Place(dtype, shape, true), std::move(fill));
}

Array& Builder::Weight(std::string_view field, const Shape& shape,
                       double size) {
  const DataType dtype = Dtype("f32_weight");
  return Input(field, shape, dtype, Uniform(-size, size));
}

Array& Builder::Output(std::string_view field, const Shape& shape,
                       DataType dtype) {
  return call_->Add(field, Place(dtype, shape));
}

Array& Builder::OutputOver(std::string_view field, const View& input,
                           DataType dtype, const View* other) {
  if (!Has("in_place")) return Output(field, input.shape, dtype);
  return call_->Add(field, Has("crossed") && other != nullptr ? *other : input);
}

Case Chosen(Shape shape, DataType dtype, std::string options, Layout layout) {
  return {"", std::move(shape), dtype, layout, std::move(options)};
}

Case Quick(Shape shape, DataType dtype, std::string options) {
  return {"",  std::move(shape), dtype, Layout::kDense, std::move(options),
          true};
}

Family RowFamily(std::string_view main_ops, std::string_view other_ops,
                 void (*describe)(Builder&), void (*solve)(Call&),
                 std::string_view option_sets) {
  Family family{
      main_ops,
      other_ops,
      describe,
      solve,
      option_sets,
      {{2, 3, 128}, {3, 37}, {2, 2, 1152}},
      {{64},
       {0, 256},
       {2, 0, 8},
       {3, 0},
       {2, 3, 2, 32},
       {2, 1, 3, 2, 16},
       {2, 2, 1, 2, 2, 24},
       {2, 1, 2, 1, 2, 2, 9},
       {2, 2, 2, 1, 2, 2, 2, 8},
       {1, 4096},
       {257, 40}},
      {{66000, 8}, {4500, 128}, {1100, 1024}, {280, 4096}, {3, 131072}},
      RandomRows};
  for (const int64_t width :
       {1,    7,    8,    64,   128,   256,   257,  512,  576,
        769,  896,  1024, 1032, 2048,  2056,  2560, 3584, 4096,
        4097, 5120, 7168, 8192, 16384, 32768, 40000}) {
    const int64_t rows = width <= 256 ? 19 : width <= 1032 ? 5 : 2;
    family.boundaries.push_back({rows, width});
  }
  return family;
}

Shape RandomExtents(Random& random, int64_t rank) {
  Shape extents;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t limit = rank > 3 ? 2 : 12 / rank;
    extents.push_back(random.OneIn(40) ? 0 : random.Between(1, limit));
  }
  return extents;
}

int64_t RandomWidth(Random& random, int64_t limit) {
  const int64_t width = random.Between(1, (limit >> random.Between(0, 5)) + 1);
  if (random.OneIn(3)) return width;
  const int64_t multiple = int64_t{8} << random.Between(0, 3);
  return (width + multiple - 1) / multiple * multiple +
         (random.OneIn(4) ? random.Between(-1, 1) : 0);
}

}  // namespace treadle::selftest
