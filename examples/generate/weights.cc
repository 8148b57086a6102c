#include "weights.h"

#include <string>
#include <utility>

namespace generate {
namespace {

using treadle::Tensor;

struct Loader {
  // Stacks the parts along their first axis.
  Tensor Join(const std::vector<StoredTensor>& parts) {
    std::vector<int64_t> shape = parts[0].shape;
    for (size_t i = 1; i < parts.size(); ++i) shape[0] += parts[i].shape[0];
    const Tensor joined = runtime.Allocate(dtype, shape);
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
    return Join({checkpoint.Take(name + ".weight", {width})});
  }

  // Each part is a name and its number of outputs.
  Projection Project(const std::vector<std::pair<std::string, int64_t>>& parts,
                     int64_t inputs, bool has_bias) {
    std::vector<StoredTensor> weights, biases;
    for (const auto& [name, outputs] : parts) {
      weights.push_back(checkpoint.Take(name + ".weight", {outputs, inputs}));
      if (has_bias)
        biases.push_back(checkpoint.Take(name + ".bias", {outputs}));
    }
    return {Join(weights),
            has_bias ? std::optional(Join(biases)) : std::nullopt};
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
  weights.embedding = loader.Join({embedding});
  weights.head.weight = weights.embedding;
  if (!c.ties_embeddings || checkpoint.Has("lm_head.weight")) {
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
