// Copies, arithmetic and matrix products.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <utility>

#include "ascend/stand_in/plan.h"

namespace treadle::stand_in {
namespace {

using Function = std::function<double(double, double)>;

int PlanUnary(Plan& p, Handle self, Handle result, const Function& function,
              double operand) {
  const View a = p.In(self), out = p.Out(result);
  p.Require(out.Matches(a), "an output like its input");
  return p.Finish([=] {
    Values values = a.Load();
    for (double& value : values) value = function(value, operand);
    out.Store(values);
  });
}

int PlanFloatFunction(Plan& p, Handle self, Handle result,
                      double (*function)(double)) {
  p.Require(p.In(self).is_float(), "a float dtype");
  return PlanUnary(
      p, self, result, [=](double value, double) { return function(value); },
      0);
}

int PlanComparison(Plan& p, Handle self, Handle scalar, Handle result,
                   const Function& function) {
  const View a = p.In(self), out = p.Out(result);
  const double operand = p.Number(scalar);
  p.Require(out.type == kBool && out.shape == a.shape, "a mask like its input");
  return p.Finish([=] {
    Values values = a.Load();
    for (double& value : values) value = function(value, operand);
    out.Store(values);
  });
}

// Mixed dtypes are promoted by rules that differ between the chips.
int PlanBinary(Plan& p, Handle self, Handle other, Handle result,
               const Function& function, bool compares = false) {
  const View a = p.In(self), b = p.In(other), out = p.Out(result);
  p.Require(a.type == b.type && out.type == (compares ? kBool : a.type),
            "one dtype");
  p.Require(Broadcast(a.shape, b.shape) == out.shape, "shapes that broadcast");
  return p.Finish([=] {
    Values values = a.LoadAs(out.shape);
    const Values others = b.LoadAs(out.shape);
    std::ranges::transform(values, others, values.begin(), function);
    out.Store(values);
  });
}

// Whether the view is a box within its storage, once that is cut into whole
// rows at each stride. A broadcast axis does not count.
bool IsSliceOfItsStorage(const View& view) {
  int64_t outer = view.storage_bytes / BytesOf(view.type);
  int64_t offset = (view.data - view.storage) / BytesOf(view.type);
  bool is_outermost = true;
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    const int64_t stride = view.strides[axis];
    if (view.shape[axis] == 1 || stride == 0) continue;
    if ((!is_outermost && outer % stride != 0) ||
        offset / stride + view.shape[axis] > outer / stride) {
      return false;
    }
    offset %= stride;
    outer = stride;
    is_outermost = false;
  }
  return true;
}

int general_copies = 0;

// Moves each element's bytes, which a double would not always keep.
void CopyBits(const View& to, const View& from, size_t axis = 0,
              int64_t to_offset = 0, int64_t from_offset = 0) {
  const int64_t bytes = BytesOf(to.type);
  if (axis == to.shape.size()) {
    std::memmove(to.data + to_offset * bytes, from.data + from_offset * bytes,
                 bytes);
    return;
  }
  for (int64_t i = 0; i < to.shape[axis]; ++i) {
    CopyBits(to, from, axis + 1, to_offset + i * to.strides[axis],
             from_offset + i * from.strides[axis]);
  }
}

// An axis, counted from the front, and the elements that follow each entry.
struct Axis {
  Axis(Plan& p, const View& dense, int64_t dim) {
    const int64_t rank = std::ssize(dense.shape);
    p.Require(dim >= -rank && dim < rank, "an axis of its input");
    index = (dim % rank + rank) % rank;
    extent = dense.shape[index];
    inner = dense.strides[index];
  }

  Shape With(Shape shape, int64_t entries) const {
    shape[index] = entries;
    return shape;
  }
  Shape Reduced(Shape shape, bool keep) const {
    if (keep || shape.size() == 1) return With(shape, 1);
    shape.erase(shape.begin() + index);
    return shape;
  }

  int64_t index, extent, inner;
};

// Combines the elements that differ only along the axes that `kept` has as 1.
Values Reduce(const View& a, const Shape& kept, double start,
              const Function& combine) {
  const Values values = a.Load();
  const Shape strides = DenseStrides(kept);
  Values results(CountOf(kept), start);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    int64_t target = 0;
    for (size_t axis = 0; axis < kept.size(); ++axis) {
      target += i / a.strides[axis] % kept[axis] * strides[axis];
    }
    results[target] = combine(results[target], values[i]);
  }
  return results;
}

// CANN does not say that a maximum is NaN if a value is, so here it is not.
double Larger(double a, double b) { return std::fmax(a, b); }

Shape WithMatrix(Shape shape, int64_t rows, int64_t columns) {
  shape.resize(std::max<size_t>(shape.size(), 2) - 2);
  shape.insert(shape.end(), {rows, columns});
  return shape;
}

// To 11 bits, which leaves f16 and bf16 as they are.
void RoundToHf32(Values& values) {
  for (double& value : values) {
    int exponent = 0;
    const double fraction = std::frexp(value, &exponent);
    value = std::ldexp(std::round(std::ldexp(fraction, 11)), exponent - 11);
  }
}

int PlanProduct(Plan& p, Handle self, Handle other, Handle addend,
                Handle result, int8_t cube_math) {
  const View a = p.StridedIn(self), b = p.StridedIn(other), out = p.Out(result);
  const View bias = addend != nullptr ? p.In(addend) : View{};
  const int64_t m = a.extent(-2), k = a.extent(-1), n = b.extent(-1);
  for (const View& factor : {a, b}) {
    p.Require(factor.shape.size() >= 2 && factor.shape.size() <= 6 &&
                  (factor.is_dense() || factor.is_transposed()),
              "dense or transposed matrices with up to 4 batch axes");
    p.Require(factor.is_float() && factor.type == out.type, "one float dtype");
  }
  p.Require(
      b.extent(-2) == k && Broadcast(WithMatrix(a.shape, m, n),
                                     WithMatrix(b.shape, m, n)) == out.shape,
      "shapes that multiply");
  p.Require(
      addend == nullptr || (bias.shape == Shape{n} && bias.type == out.type &&
                            out.shape.size() == 2),
      "a bias, since any other addend meets a rounded product");
  p.Require(cube_math == 0 || cube_math == 1, "a known precision");
  return p.Finish([=] {
    Values left = a.LoadAs(WithMatrix(out.shape, m, k));
    Values right = b.LoadAs(WithMatrix(out.shape, k, n));
    if (cube_math == 1) {
      RoundToHf32(left);
      RoundToHf32(right);
    }
    Values sums =
        addend != nullptr ? bias.LoadAs(out.shape) : Values(out.count());
    for (int64_t row = 0; row < out.count() / n; ++row) {
      for (int64_t i = 0; i < k; ++i) {
        const double* source = &right[(row / m * k + i) * n];
        for (int64_t j = 0; j < n; ++j) {
          sums[row * n + j] += left[row * k + i] * source[j];
        }
      }
    }
    // CANN does not promise that Addmm repeats its bits.
    static int runs = 0;
    if (addend != nullptr && ++runs % 2 == 0) {
      for (double& sum : sums) sum *= 1 + 0x1p-23;
    }
    out.Store(sums);
  });
}

}  // namespace

STAND_IN_API int StandInTakeGeneralCopies() {
  const auto lock = Lock();
  return std::exchange(general_copies, 0);
}

STAND_IN_OPERATOR(InplaceCopy, Handle self, Handle source) {
  STAND_IN_PLAN(p);
  const View to = p.StridedOut(self), from = p.StridedIn(source);
  p.Require(Broadcast(to.shape, from.shape) == to.shape,
            "shapes that broadcast");
  return p.Finish([=] {
    if (!from.is_dense() && !IsSliceOfItsStorage(from)) ++general_copies;
    if (to.Matches(from)) return CopyBits(to, from);
    to.Store(from.LoadAs(to.shape));
  });
}

STAND_IN_OPERATOR(Flip, Handle self, Handle dims, Handle result) {
  STAND_IN_PLAN(p);
  View reversed = p.In(self);
  const View out = p.Out(result);
  p.Require(out.Matches(reversed), "an output like its input");
  for (const int64_t axis : p.Integers(dims)) {
    int64_t& stride = reversed.strides.at(axis);
    reversed.data += (reversed.shape[axis] - 1) * stride * BytesOf(out.type);
    stride = -stride;
  }
  return p.Finish([=] { out.Store(reversed.Load()); });
}

STAND_IN_OPERATOR(InplaceFillScalar, Handle self, Handle scalar) {
  STAND_IN_PLAN(p);
  const View out = p.Out(self);
  const double value = p.Number(scalar);
  return p.Finish([=] {
    View{out.data, out.type, {1}, {1}}.Store({value});
    // Each pass doubles the filled bytes.
    const size_t bytes = out.span_bytes();
    for (size_t done = BytesOf(out.type); done < bytes; done *= 2) {
      std::memcpy(out.data + done, out.data, std::min(done, bytes - done));
    }
  });
}

STAND_IN_OPERATOR(InplaceMaskedFillScalar, Handle self, Handle where,
                  Handle scalar) {
  STAND_IN_PLAN(p);
  const View out = p.Out(self), mask = p.In(where);
  const double value = p.Number(scalar);
  p.Require(mask.type == kBool && Broadcast(out.shape, mask.shape) == out.shape,
            "a mask that broadcasts");
  return p.Finish([=] {
    Values values = out.Load();
    std::ranges::transform(
        values, mask.LoadAs(out.shape), values.begin(),
        [=](double old, double set) { return set != 0 ? value : old; });
    out.Store(values);
  });
}

STAND_IN_OPERATOR(InplaceTriu, Handle self, int64_t diagonal) {
  STAND_IN_PLAN(p);
  const View out = p.Out(self);
  p.Require(out.shape.size() == 2, "a matrix");
  return p.Finish([=] {
    const int64_t columns = out.shape[1], bytes = BytesOf(out.type);
    for (int64_t row = 0; row < out.shape[0]; ++row) {
      std::memset(out.data + row * columns * bytes, 0,
                  std::clamp<int64_t>(row + diagonal, 0, columns) * bytes);
    }
  });
}

STAND_IN_OPERATOR(IndexSelect, Handle self, int64_t dim, Handle index,
                  Handle result) {
  STAND_IN_PLAN(p);
  const View table = p.In(self), rows = p.In(index), out = p.Out(result);
  const Axis axis(p, table, dim);
  p.Require(rows.shape.size() == 1 && (rows.type == kI32 || rows.type == kI64),
            "a vector of indices");
  p.Require(out.type == table.type &&
                out.shape == axis.With(table.shape, rows.count()),
            "an output with an entry for each index");
  return p.Finish([=] {
    View matrix = table;
    matrix.shape = {axis.extent, axis.inner};
    const int64_t size = axis.extent * axis.inner;
    Values values;
    for (int64_t first = 0; first < table.count(); first += size) {
      matrix.data = table.data + first * BytesOf(table.type);
      const Values selected = GatherRows(matrix, rows);
      values.insert(values.end(), selected.begin(), selected.end());
    }
    out.Store(values);
  });
}

STAND_IN_OPERATOR(Arange, Handle start, Handle end, Handle step,
                  Handle result) {
  STAND_IN_PLAN(p);
  const View out = p.Out(result);
  const double first = p.Number(start), stride = p.Number(step);
  const double count = std::ceil((p.Number(end) - first) / stride);
  p.Require(out.is_float() || out.type == kI32 || out.type == kI64,
            "floats, int32 or int64");
  p.Require(out.shape.size() == 1 && count == static_cast<double>(out.count()),
            "a vector with an element for each step");
  return p.Finish([=] {
    Values values(out.count());
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = first + static_cast<double>(i) * stride;
    }
    out.Store(values);
  });
}

STAND_IN_OPERATOR(InplaceAdd, Handle self, Handle other, Handle alpha) {
  STAND_IN_PLAN(p);
  const View out = p.Out(self), addend = p.In(other);
  const double factor = p.Number(alpha);
  p.Require(addend.type == out.type, "one dtype");
  p.Require(Broadcast(out.shape, addend.shape) == out.shape,
            "shapes that broadcast");
  return p.Finish([=] {
    Values values = out.Load();
    std::ranges::transform(values, addend.LoadAs(out.shape), values.begin(),
                           [=](double a, double b) { return a + factor * b; });
    out.Store(values);
  });
}

STAND_IN_OPERATOR(Add, Handle self, Handle other, Handle alpha, Handle out) {
  STAND_IN_PLAN(p);
  const double factor = p.Number(alpha);
  return PlanBinary(p, self, other, out,
                    [=](double a, double b) { return a + factor * b; });
}

STAND_IN_OPERATOR(Mul, Handle self, Handle other, Handle out) {
  STAND_IN_PLAN(p);
  return PlanBinary(p, self, other, out, std::multiplies());
}

STAND_IN_OPERATOR(Div, Handle self, Handle other, Handle out) {
  STAND_IN_PLAN(p);
  return PlanBinary(p, self, other, out, std::divides());
}

STAND_IN_OPERATOR(NeTensor, Handle self, Handle other, Handle out) {
  STAND_IN_PLAN(p);
  return PlanBinary(p, self, other, out, std::not_equal_to(),
                    /*compares=*/true);
}

STAND_IN_OPERATOR(EqTensor, Handle self, Handle other, Handle out) {
  STAND_IN_PLAN(p);
  return PlanBinary(p, self, other, out, std::equal_to(), /*compares=*/true);
}

STAND_IN_OPERATOR(GtTensor, Handle self, Handle other, Handle out) {
  STAND_IN_PLAN(p);
  return PlanBinary(p, self, other, out, std::greater(), /*compares=*/true);
}

STAND_IN_OPERATOR(LogicalOr, Handle self, Handle other, Handle out) {
  STAND_IN_PLAN(p);
  return PlanBinary(p, self, other, out, std::logical_or(), /*compares=*/true);
}

STAND_IN_OPERATOR(Maximum, Handle self, Handle other, Handle out) {
  STAND_IN_PLAN(p);
  return PlanBinary(p, self, other, out, Larger);
}

STAND_IN_OPERATOR(EqScalar, Handle self, Handle other, Handle out) {
  STAND_IN_PLAN(p);
  return PlanComparison(p, self, other, out, std::equal_to());
}

STAND_IN_OPERATOR(GtScalar, Handle self, Handle other, Handle out) {
  STAND_IN_PLAN(p);
  return PlanComparison(p, self, other, out, std::greater());
}

STAND_IN_OPERATOR(Exp, Handle self, Handle out) {
  STAND_IN_PLAN(p);
  return PlanFloatFunction(p, self, out, [](double x) { return std::exp(x); });
}

STAND_IN_OPERATOR(Log, Handle self, Handle out) {
  STAND_IN_PLAN(p);
  return PlanFloatFunction(p, self, out, [](double x) { return std::log(x); });
}

STAND_IN_OPERATOR(Tanh, Handle self, Handle out) {
  STAND_IN_PLAN(p);
  return PlanFloatFunction(p, self, out, [](double x) { return std::tanh(x); });
}

STAND_IN_OPERATOR(Sigmoid, Handle self, Handle out) {
  STAND_IN_PLAN(p);
  return PlanFloatFunction(p, self, out,
                           [](double x) { return 1 / (1 + std::exp(-x)); });
}

STAND_IN_OPERATOR(SWhere, Handle condition, Handle self, Handle other,
                  Handle result) {
  STAND_IN_PLAN(p);
  const View mask = p.In(condition), a = p.In(self), b = p.In(other);
  const View out = p.Out(result);
  p.Require(mask.type == kBool && a.type == out.type && b.type == out.type,
            "a mask, and values of one dtype");
  const Shape of_values = Broadcast(a.shape, b.shape);
  p.Require(!of_values.empty() && Broadcast(mask.shape, of_values) == out.shape,
            "shapes that broadcast");
  return p.Finish([=] {
    const Values is_set = mask.LoadAs(out.shape), chosen = a.LoadAs(out.shape);
    Values values = b.LoadAs(out.shape);
    for (size_t i = 0; i < values.size(); ++i) {
      if (is_set[i] != 0) values[i] = chosen[i];
    }
    out.Store(values);
  });
}

STAND_IN_OPERATOR(Adds, Handle self, Handle other, Handle alpha, Handle out) {
  STAND_IN_PLAN(p);
  return PlanUnary(p, self, out, std::plus(),
                   p.Number(other) * p.Number(alpha));
}

STAND_IN_OPERATOR(Muls, Handle self, Handle other, Handle out) {
  STAND_IN_PLAN(p);
  return PlanUnary(p, self, out, std::multiplies(), p.Number(other));
}

STAND_IN_OPERATOR(Clamp, Handle self, Handle lowest, Handle highest,
                  Handle out) {
  STAND_IN_PLAN(p);
  const double low = p.Number(lowest);
  return PlanUnary(
      p, self, out,
      [=](double value, double high) {
        return std::min(std::max(value, low), high);
      },
      p.Number(highest));
}

STAND_IN_OPERATOR(ReduceSum, Handle self, Handle dims, bool keep, int type,
                  Handle result) {
  STAND_IN_PLAN(p);
  const View a = p.In(self), out = p.Out(result);
  const Shape axes = p.Integers(dims);
  Shape kept = a.shape;
  for (const int64_t axis : axes) kept.at(axis) = 1;
  p.Require(!axes.empty(), "axes, since none means all");
  p.Require(keep && kept == out.shape && a.type == kF32 && type == kF32 &&
                out.type == kF32,
            "a sum in f32 that keeps its axes");
  return p.Finish([=] { out.Store(Reduce(a, kept, 0, std::plus())); });
}

STAND_IN_OPERATOR(Amax, Handle self, Handle dims, bool keep, Handle result) {
  STAND_IN_PLAN(p);
  const View a = p.In(self), out = p.Out(result);
  const Shape axes = p.Integers(dims);
  Shape kept = a.shape;
  for (const int64_t dim : axes) kept = Axis(p, a, dim).With(kept, 1);
  p.Require(!axes.empty(), "axes, since none means all");
  p.Require(keep && kept == out.shape && a.type == out.type,
            "an output of its input's dtype that keeps the axes");
  return p.Finish([=] {
    out.Store(
        Reduce(a, kept, -std::numeric_limits<double>::infinity(), Larger));
  });
}

STAND_IN_OPERATOR(MaxDim, Handle self, int64_t dim, bool keep, Handle result,
                  Handle indices) {
  STAND_IN_PLAN(p);
  const View a = p.In(self), out = p.Out(result), where = p.Out(indices);
  const Axis axis(p, a, dim);
  p.Require(a.is_float() || a.type == kI64 || a.type == kBool,
            "floats, int64 or a mask");
  p.Require(out.type == a.type && (where.type == kI32 || where.type == kI64),
            "maxima of its input's dtype, and int32 or int64 indices");
  p.Require(
      out.shape == axis.Reduced(a.shape, keep) && where.shape == out.shape,
      "outputs without the axis");
  p.Require(axis.extent <= std::numeric_limits<int32_t>::max(),
            "indices that fit int32");
  return p.Finish([=] {
    const Values values = a.Load();
    Values maxima(out.count()), places(out.count());
    for (int64_t i = 0; i < std::ssize(maxima); ++i) {
      const double* first =
          &values[i / axis.inner * axis.extent * axis.inner + i % axis.inner];
      maxima[i] = *first;
      for (int64_t j = 1; j < axis.extent; ++j) {
        if (Larger(maxima[i], first[j * axis.inner]) == maxima[i]) continue;
        maxima[i] = first[j * axis.inner];
        places[i] = static_cast<double>(j);
      }
    }
    out.Store(maxima);
    where.Store(places);
  });
}

STAND_IN_OPERATOR(Matmul, Handle self, Handle other, Handle out,
                  int8_t cube_math) {
  STAND_IN_PLAN(p);
  return PlanProduct(p, self, other, nullptr, out, cube_math);
}

STAND_IN_OPERATOR(Addmm, Handle bias, Handle a, Handle b, Handle beta,
                  Handle alpha, Handle out, int8_t cube_math) {
  STAND_IN_PLAN(p);
  p.Require(p.Number(beta) == 1 && p.Number(alpha) == 1,
            "factors of 1, since others meet a rounded product");
  return PlanProduct(p, a, b, bias, out, cube_math);
}

}  // namespace treadle::stand_in
