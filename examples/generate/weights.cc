#include "weights.h"

#include <span>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

#include "layouts.h"

namespace generate {
namespace {

using treadle::Tensor;

struct StoredLinear {
  StoredWeight weight;
  std::optional<StoredTensor> bias;
};

// Layers can be stacked if this is equal.
auto FormatOf(const StoredWeight& w) {
  return std::tuple(
      w.scale ? std::optional(std::pair(w.values.dtype, w.scale->dtype))
              : std::nullopt,
      w.zero_point.has_value(), w.group);
}

struct Loader {
  // Stacks the parts along their first axis.
  Tensor Join(const std::vector<StoredTensor>& parts, treadle::DataType as) {
    std::vector<int64_t> shape = parts[0].shape;
    for (size_t i = 1; i < parts.size(); ++i) shape[0] += parts[i].shape[0];
    const Tensor joined = runtime.Allocate(as, shape);
    int64_t row = 0;
    for (const StoredTensor& part : parts) {
      runtime.Upload(part.bytes.data(), part.dtype,
                     joined.Slice(0, row, part.shape[0]));
      row += part.shape[0];
    }
    bytes += ByteCount(joined);
    return joined;
  }

  Tensor Norm(const std::string& name, int64_t width) {
    return Join({checkpoint.Take(name + ".weight", {width})}, dtype);
  }

  Linear Stack(std::span<const StoredLinear> layers) {
    std::vector<StoredTensor> values, biases, scales, zero_points;
    for (const auto& [weight, bias] : layers) {
      values.push_back(weight.values);
      if (bias) biases.push_back(*bias);
      if (weight.scale) scales.push_back(*weight.scale);
      if (weight.zero_point) zero_points.push_back(*weight.zero_point);
    }
    Linear stack{
        .weight = Join(values, scales.empty() ? dtype : values[0].dtype),
        .group = layers[0].weight.group};
    if (!biases.empty()) stack.bias = Join(biases, dtype);
    if (!scales.empty()) stack.scale = Join(scales, scales[0].dtype);
    if (!zero_points.empty())
      stack.zero_point = Join(zero_points, zero_points[0].dtype);
    return stack;
  }

  std::optional<StoredTensor> Bias(const std::string& name, int64_t outputs,
                                   bool has_bias) {
    if (has_bias) return checkpoint.Take(name, {outputs});
    // AutoGPTQ saved a bias of zeros for each layer that has none.
    if (checkpoint.Has(name) && checkpoint.config().quantization &&
        !IsAllZero(checkpoint.Take(name, {outputs}))) {
      throw std::runtime_error(name +
                               " is not zero, but config.json implies no bias");
    }
    return std::nullopt;
  }

  // Each part is a name and its number of outputs.
  Projection Project(const std::vector<std::pair<std::string, int64_t>>& parts,
                     int64_t inputs, bool has_bias) {
    Projection projection;
    std::vector<StoredLinear> alike;
    for (const auto& [name, outputs] : parts) {
      StoredWeight weight = TakeWeight(checkpoint, name, outputs, inputs);
      if (!alike.empty() && FormatOf(weight) != FormatOf(alike[0].weight)) {
        projection.push_back(Stack(alike));
        alike.clear();
      }
      alike.push_back(
          {std::move(weight), Bias(name + ".bias", outputs, has_bias)});
    }
    projection.push_back(Stack(alike));
    return projection;
  }

  Layer LoadLayer(const std::string& prefix) {
    const Config& c = checkpoint.config();
    const std::string attention = prefix + "self_attn.";
    const std::string mlp = prefix + "mlp.";
    Layer layer;
    layer.attention_norm = Norm(prefix + "input_layernorm", c.hidden);
    layer.qkv = Project({{attention + "q_proj", c.heads * c.head_size},
                         {attention + "k_proj", c.kv_heads * c.head_size},
                         {attention + "v_proj", c.kv_heads * c.head_size}},
                        c.hidden, c.has_qkv_bias);
    if (c.has_qk_norm) {
      layer.query_norm = Norm(attention + "q_norm", c.head_size);
      layer.key_norm = Norm(attention + "k_norm", c.head_size);
    }
    layer.output = Project({{attention + "o_proj", c.hidden}},
                           c.heads * c.head_size, c.has_output_bias);
    layer.mlp_norm = Norm(prefix + "post_attention_layernorm", c.hidden);
    layer.gate_up = Project({{mlp + "gate_proj", c.intermediate},
                             {mlp + "up_proj", c.intermediate}},
                            c.hidden, c.has_mlp_bias);
    layer.down = Project({{mlp + "down_proj", c.hidden}}, c.intermediate,
                         c.has_mlp_bias);
    return layer;
  }

  Checkpoint& checkpoint;
  Runtime& runtime;
  treadle::DataType dtype;
  int64_t bytes = 0;
};

}  // namespace

Weights LoadWeights(Checkpoint& checkpoint, Runtime& runtime,
                    std::optional<treadle::DataType> dtype) {
  const Config& c = checkpoint.config();
  // Tied weights may be stored under either name.
  std::string name = "model.embed_tokens.weight";
  if (c.ties_embeddings && !checkpoint.Has(name) &&
      checkpoint.Has("lm_head.weight")) {
    name = "lm_head.weight";
  }
  const StoredTensor embedding =
      checkpoint.Take(name, {c.vocabulary, c.hidden});
  Weights weights{};
  weights.dtype = dtype.value_or(c.dtype.value_or(embedding.dtype));
  Loader loader{checkpoint, runtime, weights.dtype};
  weights.embedding = loader.Join({embedding}, weights.dtype);
  weights.head = {{.weight = weights.embedding}};
  if (!c.ties_embeddings || HasWeight(checkpoint, "lm_head")) {
    loader.bytes = 0;  // A step reads only one row of the embedding.
    weights.head = loader.Project({{"lm_head", c.vocabulary}}, c.hidden, false);
  }
  for (int64_t i = 0; i < c.layers; ++i) {
    weights.layers.push_back(
        loader.LoadLayer("model.layers." + std::to_string(i) + "."));
  }
  weights.final_norm = loader.Norm("model.norm", c.hidden);
  weights.bytes_per_token = loader.bytes;
  checkpoint.RequireAllTaken();
  return weights;
}

}  // namespace generate
