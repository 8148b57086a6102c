// linear, gemm and their gradients. A shape is [batch..., m, n, k].
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

// TF32 may truncate each factor to ten fraction bits.
constexpr double kTf32Error = 0x1p-9;

struct Sizes {
  explicit Sizes(const Shape& shape)
      : batch(Leading(shape, 3)),
        m(shape[batch.size()]),
        n(shape[batch.size() + 1]),
        k(shape.back()) {}

  Shape batch;
  int64_t m, n, k;
};

Shape MatrixShape(const Shape& batch, int64_t rows, int64_t columns,
                  bool transposed) {
  return Join(batch, transposed ? Shape{columns, rows} : Shape{rows, columns});
}

// What a forward call adds, or the gradients that a backward call writes.
void DescribeRest(Builder& b, const Array& left, const Array& right,
                  const Shape& out) {
  b.SetFlag("allow_tf32");
  if (!b.Is("backward")) {
    if (b.Has("bias")) b.Weight("bias", {out.back()});
    b.Output("out", out, b.Dtype("f32_out"));
    return;
  }
  b.Activation("grad_out", out, b.Dtype(), 1);
  const bool only_right = b.Has("no_left_grad");
  if (!only_right) b.Output("grad_" + left.field, left.shape, b.Dtype());
  if (only_right || !b.Has("no_right_grad")) {
    b.Output("grad_" + right.field, right.shape, b.Dtype("f32_out"));
  }
  if (b.Has("bias")) b.Output("grad_bias", {out.back()}, b.Dtype("f32_out"));
}

void DescribeLinear(Builder& b) {
  const Sizes s(b.shape());
  const Shape rows = b.Has("vector") ? Shape{} : Join(s.batch, {s.m});
  const Array& x = b.Activation("x", Join(rows, {s.k}), b.Dtype(), 1);
  DescribeRest(b, x, b.Weight("weight", {s.n, s.k}, 1), Join(rows, {s.n}));
}

void DescribeGemm(Builder& b) {
  b.call().has_constant_weights = b.Has("constant");
  const Sizes s(b.shape());
  Shape a_batch = s.batch;
  if (b.Has("shared_a") && !b.Has("shared_b") && !a_batch.empty()) {
    a_batch.back() = 1;
  }
  const Array& left = b.Activation(
      "a", MatrixShape(a_batch, s.m, s.k, b.Has("trans_a")), b.Dtype(), 1);
  const Array& right =
      b.Weight("b",
               MatrixShape(b.Has("shared_b") ? Shape{} : s.batch, s.k, s.n,
                           b.Has("trans_b")),
               1);
  const Shape out = Join(s.batch, {s.m, s.n});
  DescribeRest(b, left, right, out);
  b.SetFlag("trans_a");
  b.SetFlag("trans_b");
  b.Set("alpha", b.Has("alpha") ? -0.3 : 1);
  if (!b.Has("c")) return;
  b.Set("beta", b.Has("zero_beta") ? 0 : b.Has("alpha") ? 0.7 : 1);
  Shape c = out;
  if (b.Has("row_c")) c = {s.n};
  if (b.Has("column_c")) c = {s.m, 1};
  if (b.Is("backward")) {
    b.Output("grad_c", c, b.Dtype("f32_out"));
    return;
  }
  const View view = b.Has("in_place") ? View(b.call()["out"])
                                      : b.Place(b.Dtype("f32_out"), c, true);
  b.call().Add("c", view, b.Has("zero_beta") ? Fill() : b.Uniform(-2, 2));
}

// The row-major index in `shape` of what broadcasts to `index` in `full`.
int64_t SourceIndex(const Shape& shape, const Shape& full, int64_t index) {
  int64_t source = 0;
  int64_t stride = 1;
  for (size_t back = 1; back <= shape.size(); ++back) {
    const int64_t extent = shape[shape.size() - back];
    const int64_t full_extent = full[full.size() - back];
    source += index % full_extent % extent * stride;
    index /= full_extent;
    stride *= extent;
  }
  return source;
}

// One factor of a batch of products, as [rows, columns] after its transpose.
struct Factor {
  const Array& array;
  Shape batch;
  int64_t rows, columns;
  bool transposed;

  std::vector<double> Matrix(int64_t entry, bool flip = false) const {
    const Row stored =
        Row(array.values).subspan(entry * rows * columns, rows * columns);
    if (transposed == flip) return {stored.begin(), stored.end()};
    return transposed ? Transposed(stored, columns, rows)
                      : Transposed(stored, rows, columns);
  }

  void Accumulate(int64_t entry, const Values& gradient,
                  std::vector<Sum>& sums) const {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        const int64_t at = transposed ? j * rows + i : i * columns + j;
        sums[entry * rows * columns + at].Add(gradient[i * columns + j]);
      }
    }
  }
};

Factor GemmFactor(const Array& array, bool transposed) {
  const int64_t rows = array.shape[array.shape.size() - 2];
  return {array, Leading(array.shape, 2), transposed ? array.width() : rows,
          transposed ? rows : array.width(), transposed};
}

// Either operator as a gemm.
struct Problem {
  Problem(const Call& call, const Shape& out)
      : is_linear(call.op().starts_with("linear")),
        a(is_linear ? Factor{call["x"],
                             {},
                             call["x"].rows(),
                             call["x"].width(),
                             false}
                    : GemmFactor(call["a"], call.Flag("trans_a"))),
        b(is_linear ? GemmFactor(call["weight"], true)
                    : GemmFactor(call["b"], call.Flag("trans_b"))),
        batch(is_linear ? Shape{} : Leading(out, 2)),
        alpha(Constant(is_linear ? 1 : call.Scalar("alpha"))),
        beta(Constant(call.Scalar("beta"))),
        term_error(call.Flag("allow_tf32") ? kTf32Error : 0) {}

  bool is_linear;
  Factor a, b;
  Shape batch;
  Approx alpha, beta;
  double term_error;
};

void SolveProduct(Call& call) {
  const Shape& shape = call["out"].shape;
  const Problem p(call, shape);
  const Array* c = p.beta.value != 0 ? call.Find("c") : nullptr;
  const Array* bias = call.Find("bias");
  Values out;
  for (int64_t entry = 0; entry < Product(p.batch); ++entry) {
    for (const Approx product :
         Multiply(Exactly(p.a.Matrix(SourceIndex(p.a.batch, p.batch, entry))),
                  p.b.Matrix(SourceIndex(p.b.batch, p.batch, entry)), p.a.rows,
                  p.b.columns, p.a.columns, p.term_error)) {
      const int64_t i = std::ssize(out);
      Sum sum;
      sum.Add(p.alpha * product);
      if (c != nullptr) {
        sum.Add(p.beta * c->values[SourceIndex(c->shape, shape, i)]);
      }
      if (bias != nullptr) sum.Add(bias->values[i % p.b.columns]);
      out.push_back(sum.Total());
    }
  }
  call.Expect("out", std::move(out));
}

void ExpectScaled(const Call& call, std::string_view field, Approx factor,
                  const std::vector<Sum>& sums) {
  Values totals = Totals(sums);
  for (Approx& total : totals) total = factor * total;
  call.Expect(field, std::move(totals));
}

// The gradient of a term that was broadcast to the result.
void ExpectReduced(const Call& call, std::string_view field, Approx factor) {
  const Array* gradient = call.Find(field);
  if (gradient == nullptr) return;
  const Array& upstream = call["grad_out"];
  std::vector<Sum> sums(gradient->count());
  for (int64_t i = 0; i < std::ssize(upstream.values); ++i) {
    sums[SourceIndex(gradient->shape, upstream.shape, i)].Add(
        upstream.values[i]);
  }
  ExpectScaled(call, field, factor, sums);
}

void SolveProductBackward(Call& call) {
  Array& grad_out = call["grad_out"];
  const Problem p(call, grad_out.shape);
  const int64_t m = p.a.rows;
  const int64_t k = p.a.columns;
  const int64_t n = p.b.columns;
  std::vector<Sum> grad_a(p.a.array.count());
  std::vector<Sum> grad_b(p.b.array.count());
  for (int64_t entry = 0; entry < Product(p.batch); ++entry) {
    const Row upstream = RowOf(grad_out.values, entry, m * n);
    const int64_t a = SourceIndex(p.a.batch, p.batch, entry);
    const int64_t b = SourceIndex(p.b.batch, p.batch, entry);
    p.a.Accumulate(
        a,
        Multiply(Exactly(upstream), p.b.Matrix(b, true), m, k, n, p.term_error),
        grad_a);
    p.b.Accumulate(
        b,
        Multiply(Exactly(p.a.Matrix(a, true)), upstream, k, n, m, p.term_error),
        grad_b);
  }
  ExpectScaled(call, "grad_" + p.a.array.field, p.alpha, grad_a);
  ExpectScaled(call, "grad_" + p.b.array.field, p.alpha, grad_b);
  ExpectReduced(call, "grad_c", p.beta);
  ExpectReduced(call, "grad_bias", 1);
}

Shape RandomProduct(Random& random) {
  const Shape batch =
      RandomExtents(random, random.Between(0, random.OneIn(8) ? 6 : 2));
  const int64_t limit = 200 / (Product(batch) + 1);
  return Join(batch, {random.Between(0, random.OneIn(2) ? 9 : 30),
                      RandomWidth(random, limit),
                      random.OneIn(20) ? 0 : RandomWidth(random, 4 * limit)});
}

Family ProductFamily(std::string_view op, void (*describe)(Builder&),
                     std::string_view option_sets) {
  const bool backward = op.ends_with("backward");
  return {backward ? "" : op,
          backward ? op : "",
          describe,
          backward ? SolveProductBackward : SolveProduct,
          option_sets,
          {{2, 3, 16, 32}, {5, 7, 13}, {2, 2, 17, 24, 40}, {1, 40, 264}},
          {{0, 8, 8},      {3, 0, 8},         {3, 8, 0},
           {40, 24, 0},    {0, 3, 8, 8},      {1, 1, 1},
           {1, 67, 1024},  {2, 33, 576},      {3, 130, 128},
           {4, 17, 2560},  {5, 64, 769},      {6, 9, 4096},
           {7, 48, 896},   {8, 72, 512},      {9, 35, 256},
           {1, 5, 4097},   {8, 3, 14336},     {1, 1030, 64},
           {16, 16, 4104}, {17, 33, 7},       {33, 1, 65},
           {64, 64, 64},   {13, 530, 24},     {300, 10, 33},
           {31, 47, 530},  {3, 2, 1, 24, 64}, {2, 1, 2, 1, 2, 2, 3, 8, 16}},
          {{1, 2100, 1024}, {8, 1100, 512}, {200, 270, 300}, {66000, 1, 2, 2}},
          RandomProduct};
}

// Over several tiles of the kernels for Hopper, and with ragged edges.
std::vector<Case> TiledGemms() {
  return {
      Quick({300, 264, 72}, kBF16, "trans_b c in_place"),
      Quick({136, 40, 80}, kF16, "trans_a c bias alpha"),
      Chosen({270, 520, 136}, kF16, "bias"),
      Chosen({264, 264, 100}, kBF16, "trans_a alpha", Layout::kPadded),
      Chosen({130, 296, 70}, kBF16, "trans_b", Layout::kTransposed),
      Chosen({2, 70, 72, 64}, kF16, "shared_b trans_b c row_c bias"),
      // A block takes several tiles.
      Quick({17200, 8, 8}, kBF16, "c bias"),
      Chosen({8, 34000, 8}, kF16, "trans_b c alpha"),
      // The inner axis is split.
      Quick({20, 24, 2504}, kBF16, "trans_b c bias alpha in_place"),
      Chosen({136, 16, 3000}, kF16, "trans_a"),
      Chosen({9, 264, 2400}, kBF16, "bias"),
      // Few rows, in tiles of each width.
      Quick({100, 264, 5000}, kBF16, "trans_b"),
      Chosen({70, 2520, 200}, kF16, "trans_b c bias"),
      Chosen({11, 7000, 72}, kBF16, "trans_b bias"),
      Quick({12, 10008, 904}, kBF16, "trans_b c in_place"),
      // The weight is in shared memory before the input is there.
      Quick({1, 100, 3208}, kBF16, "trans_b c in_place constant"),
      Quick({8, 7001, 24}, kF16, "trans_b c bias alpha constant"),
  };
}

void AddProductFamilies(std::vector<Family>& families) {
  families.push_back(ProductFamily(
      "linear", DescribeLinear,
      "bias,vector,vector bias,f32_out,f32_out bias,f32_weight bias,allow_tf32,"
      "any_dtypes bias,large,nan,infinity,subnormal"));
  families.back().chosen = {
      // Each tile of the CUDA kernel for up to 64 rows.
      Quick({23, 37, 1096}, kBF16, "bias"), Quick({49, 600, 72}, kF16, ""),
      Chosen({60, 550, 1032}, kBF16, "f32_out bias"),
      // Up to 8 rows, where a block takes part of a tile: in several turns, in
      // several steps, and in both.
      Quick({6, 4301, 1032}, kBF16, "bias"), Quick({8, 1203, 4104}, kF16, ""),
      Chosen({2, 4301, 5128}, kBF16, "bias")};
  families.push_back(ProductFamily(
      "gemm", DescribeGemm,
      "trans_a,trans_b,trans_a trans_b,bias,alpha,c,c alpha bias,c in_place,"
      "c zero_beta,c zero_beta in_place,c row_c,c column_c alpha,shared_a,"
      "shared_b,shared_b trans_b bias c,f32_out,f32_out c in_place trans_a,"
      "f32_weight,allow_tf32,any_dtypes c bias,large,nan,infinity,subnormal"));
  families.back().chosen = TiledGemms();
  families.push_back(ProductFamily(
      "linear_backward", DescribeLinear,
      "bias,vector bias,no_left_grad,no_right_grad,f32_out bias,f32_weight,"
      "allow_tf32,any_dtypes bias,nan"));
  families.push_back(ProductFamily(
      "gemm_backward", DescribeGemm,
      "trans_a,trans_b,trans_a trans_b alpha,bias,c,c alpha row_c,c column_c,"
      "c zero_beta,shared_a,shared_a trans_a,shared_b,shared_b trans_b alpha,"
      "no_left_grad,no_right_grad,f32_out c bias,allow_tf32,any_dtypes c bias,"
      "nan"));
}

const FamilyRegistration kProductFamilies(AddProductFamilies);

}  // namespace
}  // namespace treadle::selftest
