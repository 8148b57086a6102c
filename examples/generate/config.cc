#include "config.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <stdexcept>
#include <string>

#include "json.h"

namespace generate {
namespace {

// These keep every product of sizes far from overflowing.
constexpr int64_t kMaxSize = 1 << 24;
constexpr int64_t kMaxHeads = 1 << 12;
constexpr int64_t kMaxLayers = 1 << 16;

enum class Family { kLlama, kMistral, kQwen2, kQwen3 };

bool IsQwen(Family family) {
  return family == Family::kQwen2 || family == Family::kQwen3;
}

void Require(bool holds, const std::string& problem) {
  if (!holds) throw std::runtime_error(problem);
}

int64_t SizeOr(const Json& json, const char* key, int64_t most,
               int64_t fallback) {
  const std::optional<Json> value = json.Find(key);
  return value ? value->Integer(1, most) : fallback;
}

double Positive(const Json& value) {
  Require(value.Number() > 1e-30 && value.Number() < 1e30,
          value.name() + " must be from 1e-30 to 1e30");
  return value.Number();
}

bool Flag(const Json& json, const char* key, bool fallback = false) {
  const std::optional<Json> value = json.Find(key);
  return value ? value->Bool() : fallback;
}

std::optional<Json> Either(const std::optional<Json>& first,
                           const std::optional<Json>& second) {
  return first ? first : second;
}

// Keys with which transformers would build or load another model.
void RefuseOtherModels(const Json& json) {
  const std::optional<Json> activation = json.Find("hidden_act");
  Require(!activation || activation->String() == "silu" ||
              activation->String() == "swish",
          "hidden_act must be silu or swish");
  Require(Flag(json, "is_causal", true), "is_causal must be true");
  for (const std::string key :
       {"configuration_files", "is_encoder_decoder", "kv_sharing_modes",
        "num_kv_shared_layers", "per_layer_config", "transformers_weights"}) {
    const std::optional<Json> value = json.Find(key);
    Require(!value || value->IsFalsy(), key + " is not supported");
  }
}

std::optional<treadle::DataType> Dtype(const Json& json) {
  using enum treadle::DataType;
  const std::optional<Json> name =
      Either(json.Find("dtype"), json.Find("torch_dtype"));
  if (!name) return std::nullopt;
  const std::map<std::string, treadle::DataType> dtypes = {
      {"float32", kFloat32},
      {"float", kFloat32},
      {"float16", kFloat16},
      {"half", kFloat16},
      {"bfloat16", kBFloat16}};
  Require(dtypes.contains(name->String()),
          name->name() + " is " + name->String() +
              ", expected float32, float16 or bfloat16");
  return dtypes.at(name->String());
}

// Llama 3 slows the rotations whose period is long beside its first context.
void ScaleAsLlama3(const Json& rope, double context,
                   std::vector<float>* frequencies) {
  const double factor = Positive(rope.At("factor"));
  const double low = Positive(rope.At("low_freq_factor"));
  const double high = Positive(rope.At("high_freq_factor"));
  Require(low < high, "low_freq_factor must be less than high_freq_factor");
  for (float& frequency : *frequencies) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    frequency *= static_cast<float>(kept + (1 - kept) / factor);
  }
}

// Before transformers 5 the settings were in rope_scaling, or at the top. A
// rope_scaling that is not empty replaces rope_parameters whole.
Json RopeSettings(const Json& json) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const std::optional<Json> rope = json.Find(key);
    if (!rope || rope->IsFalsy()) continue;
    for (const Json& setting : rope->Members()) {
      Require(!setting.IsObject(),
              rope->name() + " for each type of layer is not supported");
    }
    return *rope;
  }
  return Json::Parse("{}");
}

std::vector<float> Frequencies(const Json& json, const Config& c) {
  const Json rope = RopeSettings(json);
  const auto setting = [&](const char* key) {
    return Either(rope.Find(key), json.Find(key));
  };
  const std::optional<Json> part = setting("partial_rotary_factor");
  Require(!part || part->Number() == 1, "partial_rotary_factor must be 1");
  const std::optional<Json> theta = setting("rope_theta");
  const double base = theta ? Positive(*theta) : 10000;
  std::vector<float> frequencies;
  for (int64_t channel = 0; channel < c.head_size; channel += 2) {
    const float exponent = static_cast<float>(channel) / c.head_size;
    frequencies.push_back(1 / std::pow(static_cast<float>(base), exponent));
  }
  const std::optional<Json> type =
      Either(rope.Find("rope_type"), rope.Find("type"));
  if (!type || type->String() == "default") return frequencies;
  Require(type->String() == "llama3",
          "rope_type is " + type->String() + ", expected default or llama3");
  // For this key alone, the top level comes first.
  const char* key = "original_max_position_embeddings";
  const std::optional<Json> context = Either(json.Find(key), rope.Find(key));
  ScaleAsLlama3(rope, context ? Positive(*context) : c.max_positions,
                &frequencies);
  return frequencies;
}

// The window of those layers that have one.
std::optional<int64_t> Window(const Json& json, Family family) {
  std::optional<Json> size = json.Find("sliding_window");
  if (IsQwen(family) && !Flag(json, "use_sliding_window")) return std::nullopt;
  if (family == Family::kLlama) {
    size = Either(size, json.Find("attention_chunk_size"));
  } else if (!json.Has("sliding_window")) {
    return 4096;
  }
  return size ? std::optional(size->Integer(2, kMaxSize)) : std::nullopt;
}

std::vector<int64_t> Windows(const Json& json, const Config& c, Family family) {
  std::vector<int64_t> windows(c.layers, c.max_positions);
  if (family == Family::kLlama && !Flag(json, "use_cache", true))
    return windows;
  if (family == Family::kMistral) {
    // With layer_types, transformers would load another model, Ministral.
    Require(!json.Has("layer_types") && !json.Find("attention_chunk_size"),
            "a mistral must have no layer_types or attention_chunk_size");
  }
  const std::optional<int64_t> window = Window(json, family);
  if (const std::optional<Json> list = json.Find("layer_types")) {
    const std::vector<Json> types = list->Items();
    Require(types.size() >= windows.size(),
            "layer_types has fewer entries than num_hidden_layers");
    for (int64_t i = 0; i < c.layers; ++i) {
      const std::string type = types[i].String();
      if (type == "full_attention" || type == "attention") continue;
      Require(type == "sliding_attention",
              "layer_types has " + type +
                  ", expected full_attention or sliding_attention");
      Require(window.has_value(),
              "layer_types has sliding_attention, but sliding_window or "
              "use_sliding_window is not set");
      windows[i] = window.value_or(0);
    }
  } else if (window) {
    const std::optional<Json> full = json.Find("max_window_layers");
    int64_t first = 0;
    if (IsQwen(family)) first = full ? full->Integer(0, kMaxSize) : 28;
    for (int64_t i = first; i < c.layers; ++i) windows[i] = *window;
  }
  return windows;
}

Family FamilyOf(const Json& json) {
  const std::string name = json.At("model_type").String();
  const std::map<std::string, Family> families = {{"llama", Family::kLlama},
                                                  {"mistral", Family::kMistral},
                                                  {"qwen2", Family::kQwen2},
                                                  {"qwen3", Family::kQwen3}};
  Require(
      families.contains(name),
      "model_type is " + name + ", expected llama, mistral, qwen2 or qwen3");
  return families.at(name);
}

}  // namespace

Config ParseConfig(std::string_view text) {
  const Json json = Json::Parse(text);
  const Family family = FamilyOf(json);
  RefuseOtherModels(json);

  const bool is_llama = family == Family::kLlama, is_qwen = IsQwen(family),
             is_qwen3 = family == Family::kQwen3;
  Config c{};
  c.vocabulary = json.At("vocab_size").Integer(1, kMaxSize);
  c.hidden = json.At("hidden_size").Integer(1, kMaxSize);
  c.intermediate = json.At("intermediate_size").Integer(1, kMaxSize);
  c.layers = json.At("num_hidden_layers").Integer(1, kMaxLayers);
  c.heads = json.At("num_attention_heads").Integer(1, kMaxHeads);
  c.kv_heads = SizeOr(json, "num_key_value_heads", kMaxHeads, c.heads);
  // The others have a default of their own, though null means as for Llama. A
  // model with fewer heads cannot have meant it.
  if (!is_llama && !json.Has("num_key_value_heads")) {
    c.kv_heads = std::min<int64_t>(c.heads, is_qwen ? 32 : 8);
  }
  c.head_size =
      SizeOr(json, "head_dim", kMaxHeads, is_qwen3 ? 128 : c.hidden / c.heads);
  c.max_positions = SizeOr(json, "max_position_embeddings", kMaxSize,
                           is_llama  ? 2048
                           : is_qwen ? 32768
                                     : 131072);
  Require(c.heads % c.kv_heads == 0,
          "num_attention_heads must be a multiple of num_key_value_heads");
  Require(c.head_size > 0 && c.head_size <= kMaxHeads && c.head_size % 2 == 0,
          "head_dim must be even, and from 2 to " + std::to_string(kMaxHeads));
  const std::optional<Json> eps = json.Find("rms_norm_eps");
  c.eps = eps ? Positive(*eps) : 1e-6;
  c.has_qk_norm = is_qwen3;
  c.has_output_bias = (is_llama || is_qwen3) && Flag(json, "attention_bias");
  c.has_qkv_bias = c.has_output_bias || family == Family::kQwen2;
  c.has_mlp_bias = is_llama && Flag(json, "mlp_bias");
  c.ties_embeddings = Flag(json, "tie_word_embeddings");
  c.frequencies = Frequencies(json, c);
  c.windows = Windows(json, c, family);
  c.prompt_has_windows = !is_llama;
  c.dtype = Dtype(json);
  // The second is the name in early releases of compressed-tensors.
  for (const char* key : {"quantization_config", "compression_config"}) {
    const std::optional<Json> settings = json.Find(key);
    if (settings && !c.quantization)
      c.quantization = ParseQuantization(*settings);
  }
  return c;
}

std::vector<int32_t> ParseEndTokens(std::string_view text) {
  const std::optional<Json> ids = Json::Parse(text).Find("eos_token_id");
  std::vector<int32_t> tokens;
  if (!ids) return tokens;
  for (const Json& id : ids->IsArray() ? ids->Items() : std::vector{*ids})
    tokens.push_back(static_cast<int32_t>(id.Integer(0, kMaxSize)));
  return tokens;
}

}  // namespace generate
