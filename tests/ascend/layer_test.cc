// A Qwen3 layer's forward pass, backward pass and Adam step, here and on the
// CPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "ascend/arena.h"

namespace treadle {
namespace {

constexpr int64_t kTokens = 9, kHidden = 64, kInner = 96, kHeadSize = 128;
constexpr int64_t kKeyHeads = 2, kGroup = 2, kHeads = kKeyHeads * kGroup;
constexpr int64_t kProjected = (kHeads + 2 * kKeyHeads) * kHeadSize;

using Results = std::map<std::string, std::vector<double>>;

// Some heads of [tokens, heads * head size], with the given leading axes.
Tensor HeadsOf(const Tensor& rows, int64_t first, int64_t outer,
               int64_t inner) {
  return Tensor(rows.Slice(1, first * kHeadSize, 0).data, TypeOf(rows),
                {outer, inner, kTokens, kHeadSize}, DeviceOf(rows))
      .WithStrides({inner * kHeadSize, kHeadSize, rows.strides[0], 1});
}

// The parts of a fused projection, for the rotation and for grouped attention.
struct Qkv {
  explicit Qkv(const Tensor& rows)
      : query(HeadsOf(rows, 0, 1, kHeads)),
        key(HeadsOf(rows, kHeads, 1, kKeyHeads)),
        queries(HeadsOf(rows, 0, kKeyHeads, kGroup)),
        keys(HeadsOf(rows, kHeads, kKeyHeads, 1)),
        values(HeadsOf(rows, kHeads + kKeyHeads, kKeyHeads, 1)) {}

  Tensor query, key, queries, keys, values;
};

class Layer {
 public:
  // Without `fuses_qk_norm`, the layer needs none of Treadle's own kernels.
  Layer(Device device, DataType dtype, bool fuses_qk_norm)
      : arena_(device), dtype_(dtype), fuses_qk_norm_(fuses_qk_norm) {}

  Results Train() {
    Forward();
    Backward();
    Step();
    Results results;
    for (const auto& [name, tensor] : tensors_) {
      std::vector<double> values = arena_.Read(tensor);
      // The rotation's buffers have no values, whose place stays unwritten.
      for (size_t i = 0; name.ends_with("rotated") && i < values.size(); ++i) {
        if (i % kProjected >= (kHeads + kKeyHeads) * kHeadSize) values[i] = 0;
      }
      results[name] = values;
    }
    return results;
  }

 private:
  const Tensor* T(const std::string& name) { return &tensors_.at(name); }
  const Tensor* Keep(const std::string& name, const Tensor& tensor) {
    return &(tensors_[name] = tensor);
  }
  const Tensor* Rows(const std::string& name, int64_t width) {
    return Keep(name, arena_.Empty(dtype_, {kTokens, width}));
  }
  const Tensor* Rstd(const std::string& name) {
    return Keep(name, arena_.Empty(kF32, {kTokens, 1}));
  }
  const Tensor* Grad(const std::string& name) {
    return Keep("grad " + name, arena_.EmptyLike(*T(name)));
  }
  const Tensor* Scale(const std::string& name, int64_t width) {
    parameters_.push_back(name);
    return Keep(name, arena_.Random(dtype_, {width}, 0.5, 1));
  }

  void Project(const std::string& in, const std::string& out, int64_t width) {
    const int64_t depth = T(in)->shape[1];
    parameters_.push_back(out + " weight");
    const Tensor* weight =
        Keep(out + " weight",
             arena_.Random(dtype_, {width, depth}, 2 / std::sqrt(depth)));
    arena_.Run(
        LinearArgs{.x = T(in), .weight = weight, .out = Rows(out, width)});
  }

  void ProjectBack(const std::string& in, const std::string& out) {
    arena_.Run(LinearBackwardArgs{.grad_out = T("grad " + out),
                                  .x = T(in),
                                  .weight = T(out + " weight"),
                                  .grad_x = Grad(in),
                                  .grad_weight = Grad(out + " weight")});
  }

  void Rotate() {
    const Qkv in(*T("qkv")), out(*Rows("rotated", kProjected));
    std::vector<double> cos, sin;
    for (int64_t token = 0; token < kTokens; ++token) {
      for (int64_t channel = 0; channel < kHeadSize; ++channel) {
        const double angle =
            token *
            std::pow(1e6, -2.0 * (channel % (kHeadSize / 2)) / kHeadSize);
        cos.push_back(std::cos(angle));
        sin.push_back(std::sin(angle));
      }
    }
    Keep("cos", arena_.Filled(dtype_, {1, kTokens, kHeadSize}, cos));
    Keep("sin", arena_.Filled(dtype_, {1, kTokens, kHeadSize}, sin));
    const Tensor* q_weight = Scale("q norm", kHeadSize);
    const Tensor* k_weight = Scale("k norm", kHeadSize);
    if (fuses_qk_norm_) {
      return arena_.Run(QkNormRotaryArgs{.query = &in.query,
                                         .key = &in.key,
                                         .q_weight = q_weight,
                                         .k_weight = k_weight,
                                         .cos = T("cos"),
                                         .sin = T("sin"),
                                         .query_out = &out.query,
                                         .key_out = &out.key,
                                         .round_before_weight = 1});
    }
    arena_.Run(RmsNormArgs{
        .x = &in.query,
        .weight = q_weight,
        .out = &out.query,
        .rstd_out = Keep("q rstd", arena_.Empty(kF32, {1, kHeads, kTokens, 1})),
        .round_before_weight = 1});
    arena_.Run(RmsNormArgs{
        .x = &in.key,
        .weight = k_weight,
        .out = &out.key,
        .rstd_out =
            Keep("k rstd", arena_.Empty(kF32, {1, kKeyHeads, kTokens, 1})),
        .round_before_weight = 1});
    arena_.Run(ApplyRotaryArgs{.query = &out.query,
                               .key = &out.key,
                               .cos = T("cos"),
                               .sin = T("sin"),
                               .query_out = &out.query,
                               .key_out = &out.key});
  }

  void RotateBack() {
    const Qkv in(*T("qkv")), up(*T("grad rotated")), down(*T("grad qkv"));
    if (fuses_qk_norm_) {
      return arena_.Run(
          QkNormRotaryBackwardArgs{.grad_query_out = &up.query,
                                   .grad_key_out = &up.key,
                                   .query = &in.query,
                                   .key = &in.key,
                                   .q_weight = T("q norm"),
                                   .k_weight = T("k norm"),
                                   .cos = T("cos"),
                                   .sin = T("sin"),
                                   .grad_query = &down.query,
                                   .grad_key = &down.key,
                                   .grad_q_weight = Grad("q norm"),
                                   .grad_k_weight = Grad("k norm")});
    }
    arena_.Run(ApplyRotaryBackwardArgs{.grad_query_out = &up.query,
                                       .grad_key_out = &up.key,
                                       .cos = T("cos"),
                                       .sin = T("sin"),
                                       .grad_query = &down.query,
                                       .grad_key = &down.key});
    arena_.Run(RmsNormBackwardArgs{.grad_out = &down.query,
                                   .x = &in.query,
                                   .weight = T("q norm"),
                                   .rstd = T("q rstd"),
                                   .grad_x = &down.query,
                                   .grad_weight = Grad("q norm")});
    arena_.Run(RmsNormBackwardArgs{.grad_out = &down.key,
                                   .x = &in.key,
                                   .weight = T("k norm"),
                                   .rstd = T("k rstd"),
                                   .grad_x = &down.key,
                                   .grad_weight = Grad("k norm")});
  }

  void Forward() {
    Keep("x", arena_.Random(dtype_, {kTokens, kHidden}));
    arena_.Run(RmsNormArgs{.x = T("x"),
                           .weight = Scale("first norm", kHidden),
                           .out = Rows("normed", kHidden),
                           .rstd_out = Rstd("first rstd"),
                           .round_before_weight = 1});
    Project("normed", "qkv", kProjected);
    Rotate();

    const Qkv qkv(*T("qkv")), rotated(*T("rotated"));
    Keep("scores", arena_.Empty(dtype_, {kKeyHeads, kGroup, kTokens, kTokens}));
    Keep("shares", arena_.EmptyLike(*T("scores")));
    const Tensor attended =
        HeadsOf(*Rows("attended", kHeads * kHeadSize), 0, kKeyHeads, kGroup);
    arena_.Run(GemmArgs{.a = &rotated.queries,
                        .b = &rotated.keys,
                        .out = T("scores"),
                        .trans_b = 1});
    arena_.Run(CausalSoftmaxArgs{.x = T("scores"),
                                 .out = T("shares"),
                                 .scale = 1 / std::sqrt(kHeadSize)});
    arena_.Run(GemmArgs{.a = T("shares"), .b = &qkv.values, .out = &attended});
    Project("attended", "attention", kHidden);

    arena_.Run(AddRmsNormArgs{.x = T("attention"),
                              .residual = T("x"),
                              .weight = Scale("second norm", kHidden),
                              .out = Rows("renormed", kHidden),
                              .residual_out = Rows("sum", kHidden),
                              .rstd_out = Rstd("second rstd"),
                              .round_before_weight = 1});
    Project("renormed", "gate and up", 2 * kInner);
    arena_.Run(SiluAndMulArgs{.x = T("gate and up"),
                              .out = Rows("activated", kInner)});
    Project("activated", "down", kHidden);
  }

  // The layer's result is down + sum, so both get its gradient.
  void Backward() {
    Keep("grad down", arena_.Random(dtype_, {kTokens, kHidden}));
    ProjectBack("activated", "down");
    arena_.Run(SiluAndMulBackwardArgs{.grad_out = T("grad activated"),
                                      .x = T("gate and up"),
                                      .grad_x = Grad("gate and up")});
    ProjectBack("renormed", "gate and up");
    arena_.Run(AddRmsNormBackwardArgs{.grad_out = T("grad renormed"),
                                      .grad_sum = T("grad down"),
                                      .sum = T("sum"),
                                      .weight = T("second norm"),
                                      .rstd = T("second rstd"),
                                      .grad_x = Grad("attention"),
                                      .grad_weight = Grad("second norm")});

    ProjectBack("attended", "attention");
    const Qkv qkv(*T("qkv")), rotated(*T("rotated"));
    const Qkv grad_qkv(*Grad("qkv")), grad_rotated(*Grad("rotated"));
    const Tensor grad_attended =
        HeadsOf(*T("grad attended"), 0, kKeyHeads, kGroup);
    arena_.Run(GemmBackwardArgs{.grad_out = &grad_attended,
                                .a = T("shares"),
                                .b = &qkv.values,
                                .grad_a = Grad("shares"),
                                .grad_b = &grad_qkv.values});
    arena_.Run(CausalSoftmaxBackwardArgs{.grad_out = T("grad shares"),
                                         .out = T("shares"),
                                         .grad_x = Grad("scores"),
                                         .scale = 1 / std::sqrt(kHeadSize)});
    arena_.Run(GemmBackwardArgs{.grad_out = T("grad scores"),
                                .a = &rotated.queries,
                                .b = &rotated.keys,
                                .grad_a = &grad_rotated.queries,
                                .grad_b = &grad_rotated.keys,
                                .trans_b = 1});

    RotateBack();
    ProjectBack("normed", "qkv");
    arena_.Run(AddRmsNormBackwardArgs{.grad_out = T("grad normed"),
                                      .grad_sum = T("grad attention"),
                                      .sum = T("x"),
                                      .weight = T("first norm"),
                                      .rstd = T("first rstd"),
                                      .grad_x = Grad("x"),
                                      .grad_weight = Grad("first norm")});
  }

  // A late step, which is smooth in the gradient, and large enough to show.
  void Step() {
    std::vector<const treadle_tensor*> grads, params, means, squares;
    for (const std::string& name : parameters_) {
      const int64_t count = ElementCount(*T(name));
      Tensor mean = *T(name), square = *T(name);
      mean.dtype = square.dtype = TREADLE_FLOAT32;
      mean.data = arena_.Random(kF32, {count}, 0.1).data;
      square.data = arena_.Random(kF32, {count}, 0.5, 1).data;
      grads.push_back(T("grad " + name));
      params.push_back(T(name));
      means.push_back(Keep("exp_avg " + name, mean));
      squares.push_back(Keep("exp_avg_sq " + name, square));
    }
    arena_.Run(MultiTensorAdamArgs{.count = std::ssize(params),
                                   .grads = grads.data(),
                                   .params = params.data(),
                                   .exp_avgs = means.data(),
                                   .exp_avg_sqs = squares.data(),
                                   .step = 500,
                                   .lr = 1,
                                   .weight_decay = 0.2});
  }

  Arena arena_;
  DataType dtype_;
  bool fuses_qk_norm_;
  std::map<std::string, Tensor> tensors_;
  std::vector<std::string> parameters_;
};

// Measures each tensor's error against its largest value.
void ExpectLayersAgree(const PolicyOptions& options, bool fuses_qk_norm) {
  for (const auto& [dtype, tolerance] :
       {std::pair{kF32, 4e-6}, {kF16, 2e-3}, {kBF16, 1.6e-2}}) {
    const Results expected = Layer({}, dtype, fuses_qk_norm).Train();
    const ScopedPolicy policy(options);
    ASSERT_TRUE(policy.status().ok());
    const Results found =
        Layer({DeviceType::kAscend, 0}, dtype, fuses_qk_norm).Train();
    for (const auto& [name, values] : expected) {
      double largest = 0, error = 0;
      for (size_t i = 0; i < values.size(); ++i) {
        ASSERT_TRUE(std::isfinite(values[i] + found.at(name)[i])) << name;
        largest = std::max(largest, std::abs(values[i]));
        error = std::max(error, std::abs(values[i] - found.at(name)[i]));
      }
      EXPECT_LT(error, tolerance * largest) << name << " in " << NameOf(dtype);
    }
  }
}

using Qwen3Layer = StandInTest;

TEST_F(Qwen3Layer, MatchesTheCpuWithTheVendorAlone) {
  ExpectLayersAgree({.strict = 1}, /*fuses_qk_norm=*/false);
}

#ifdef TREADLE_HAS_ASCEND_KERNELS
TEST_F(Qwen3Layer, MatchesTheCpuInTheDefaultOrder) {
  ExpectLayersAgree({}, /*fuses_qk_norm=*/true);
}

TEST_F(Qwen3Layer, MatchesTheCpuWithOurKernelsFirst) {
  ExpectLayersAgree({.prefer = "native"}, /*fuses_qk_norm=*/true);
  const std::string launches = StandInTakeLaunches();
  for (const char* name : {"Norm", "Glu", "Softmax", "Rotary", "Adam"}) {
    EXPECT_EQ(launches.find(name), std::string::npos) << name << " ran in CANN";
  }
}
#endif

}  // namespace
}  // namespace treadle
