#include "config.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <stdexcept>
#include <string>

#include "json.h"

namespace generate {
namespace {

// These keep every product of sizes far from overflowing.
constexpr int64_t kMaxSize = 1 << 24;
constexpr int64_t kMaxHeads = 1 << 12;

void Require(bool holds, const std::string& problem) {
  if (!holds) throw std::runtime_error(problem);
}

int64_t SizeOr(const Json& json, const char* key, int64_t most,
               int64_t fallback) {
  const Json* value = json.Find(key);
  return value != nullptr ? value->Integer(1, most) : fallback;
}

double Positive(const Json& value) {
  Require(value.Number() > 1e-30 && value.Number() < 1e30,
          value.name() + " must be from 1e-30 to 1e30");
  return value.Number();
}

bool Flag(const Json& json, const char* key) {
  return json.Find(key) != nullptr && json.At(key).Bool();
}

// Llama 3 slows the rotations whose period is long beside its first context.
void ScaleAsLlama3(const Json& rope, std::vector<float>* frequencies) {
  const double factor = Positive(rope.At("factor"));
  const double low = Positive(rope.At("low_freq_factor"));
  const double high = Positive(rope.At("high_freq_factor"));
  const double context = Positive(rope.At("original_max_position_embeddings"));
  Require(low < high, "low_freq_factor must be less than high_freq_factor");
  for (float& frequency : *frequencies) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    frequency *= static_cast<float>(kept + (1 - kept) / factor);
  }
}

std::vector<float> Frequencies(const Json& json, int64_t head_size) {
  // Before transformers 5 the settings were in rope_scaling, or at the top.
  const Json* rope = json.Find("rope_scaling");
  if (rope == nullptr) rope = json.Find("rope_parameters");
  const auto setting = [&](const char* key) {
    const Json* value = rope != nullptr ? rope->Find(key) : nullptr;
    return value != nullptr ? value : json.Find(key);
  };
  const Json* part = setting("partial_rotary_factor");
  Require(part == nullptr || part->Number() == 1,
          "partial_rotary_factor must be 1");
  const Json* theta = setting("rope_theta");
  const double base = theta != nullptr ? Positive(*theta) : 10000;
  std::vector<float> frequencies;
  for (int64_t channel = 0; channel < head_size; channel += 2) {
    frequencies.push_back(1 /
                          std::pow(static_cast<float>(base),
                                   static_cast<float>(channel) / head_size));
  }
  if (rope == nullptr) return frequencies;
  const Json* type = rope->Find("rope_type");
  if (type == nullptr) type = rope->Find("type");
  if (type != nullptr && type->String() != "default") {
    Require(type->String() == "llama3",
            "rope_type is " + type->String() + ", expected default or llama3");
    ScaleAsLlama3(*rope, &frequencies);
  }
  return frequencies;
}

}  // namespace

Config ParseConfig(std::string_view text) {
  const Json json = Json::Parse(text);
  const std::string& family = json.At("model_type").String();
  Require(family == "llama" || family == "qwen3",
          "model_type is " + family + ", expected llama or qwen3");
  const Json* activation = json.Find("hidden_act");
  Require(activation == nullptr || activation->String() == "silu",
          "hidden_act must be silu");
  Require(!Flag(json, "use_sliding_window"),
          "use_sliding_window must be false");
  Require(json.Find("quantization_config") == nullptr,
          "the model must not be quantised");

  const bool is_qwen = family == "qwen3";
  Config c{};
  c.vocabulary = json.At("vocab_size").Integer(1, kMaxSize);
  c.hidden = json.At("hidden_size").Integer(1, kMaxSize);
  c.intermediate = json.At("intermediate_size").Integer(1, kMaxSize);
  c.layers = json.At("num_hidden_layers").Integer(1, kMaxSize);
  c.heads = json.At("num_attention_heads").Integer(1, kMaxHeads);
  c.kv_heads = SizeOr(json, "num_key_value_heads", kMaxHeads, c.heads);
  c.head_size =
      SizeOr(json, "head_dim", kMaxHeads, is_qwen ? 128 : c.hidden / c.heads);
  c.max_positions =
      SizeOr(json, "max_position_embeddings", kMaxSize, is_qwen ? 32768 : 2048);
  Require(c.heads % c.kv_heads == 0,
          "num_attention_heads must be a multiple of num_key_value_heads");
  Require(c.head_size > 0 && c.head_size <= kMaxHeads && c.head_size % 2 == 0,
          "head_dim must be even, and from 2 to " + std::to_string(kMaxHeads));
  const Json* eps = json.Find("rms_norm_eps");
  c.eps = eps != nullptr ? Positive(*eps) : 1e-6;
  c.has_qk_norm = is_qwen;
  c.has_attention_bias = Flag(json, "attention_bias");
  c.has_mlp_bias = !is_qwen && Flag(json, "mlp_bias");
  c.ties_embeddings = Flag(json, "tie_word_embeddings");
  c.frequencies = Frequencies(json, c.head_size);
  return c;
}

}  // namespace generate
