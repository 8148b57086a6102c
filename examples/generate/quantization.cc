#include "quantization.h"

#include <cctype>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>

namespace generate {
namespace {

constexpr int64_t kMaxGroup = 1 << 24;

// The value, in lower case. It must be among those known.
std::string Choice(const Json& value,
                   std::initializer_list<const char*> known) {
  std::string text = value.String(), expected;
  for (char& letter : text) {
    letter =
        static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  for (const char* each : known) {
    if (text == each) return text;
    expected += (expected.empty() ? "" : " or ") + std::string(each);
  }
  throw std::runtime_error(value.name() + " is " + value.String() +
                           ", expected " + expected);
}

// The first of these members that is there.
std::optional<Json> FindAny(const Json& json,
                            std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (std::optional<Json> value = json.Find(key)) return value;
  }
  return std::nullopt;
}

bool IsSet(const Json& json, const char* key) {
  const std::optional<Json> value = json.Find(key);
  return value && !value->IsFalsy();
}

int64_t Bits(const Json& value) {
  const int64_t bits = value.Integer(1, 64);
  if (bits == 4 || bits == 8) return bits;
  throw std::runtime_error(value.name() + " is " + std::to_string(bits) +
                           ", expected 4 or 8");
}

int64_t GroupSize(const Json& value) {
  return value.Number() == -1 ? 0 : value.Integer(1, kMaxGroup);
}

Scheme WithBlock(Scheme scheme, const Json& block) {
  const std::vector<Json> sizes = block.Items();
  if (sizes.size() != 2)
    throw std::runtime_error(block.name() + " must have two sizes");
  scheme.height = sizes[0].Integer(1, kMaxGroup);
  scheme.group = sizes[1].Integer(1, kMaxGroup);
  return scheme;
}

// The other kinds of actorder leave the inputs in turn.
bool ReordersGroups(const Json& weights) {
  if (!IsSet(weights, "actorder")) return false;
  const Json value = weights.At("actorder");
  if (!value.IsString()) return true;
  const std::string kind =
      Choice(value, {"group", "dynamic", "weight", "static"});
  return kind == "group" || kind == "dynamic";
}

Scheme CompressedScheme(const Json& weights) {
  const std::optional<Json> symmetric = weights.Find("symmetric");
  Scheme scheme{
      .is_float = Choice(weights.At("type"), {"int", "float"}) == "float",
      .bits = Bits(weights.At("num_bits")),
      .is_symmetric = !symmetric || symmetric->Bool()};
  if (scheme.is_float && (scheme.bits != 8 || !scheme.is_symmetric))
    throw std::runtime_error("float weights must have 8 bits and be symmetric");
  const std::string strategy =
      Choice(weights.At("strategy"), {"tensor", "channel", "group", "block"});
  if (strategy == "block")
    return WithBlock(scheme, weights.At("block_structure"));
  if (strategy == "group") scheme.group = GroupSize(weights.At("group_size"));
  if (strategy == "tensor") scheme.height = 0;
  scheme.has_order = ReordersGroups(weights);
  return scheme;
}

Quantization CompressedTensors(const Json& json) {
  const std::optional<Json> sparsity = json.Find("sparsity_config");
  if (sparsity && sparsity->Find("format"))
    Choice(sparsity->At("format"), {"dense"});
  Quantization quantization{Layout::kCompressedTensors, {}};
  for (const Json& group : json.At("config_groups").Members()) {
    const std::optional<Json> weights = group.Find("weights");
    if (!weights) continue;
    Choice((group.Find("format") ? group : json).At("format"),
           {"pack-quantized", "int-quantized", "float-quantized",
            "naive-quantized"});
    Scheme scheme = CompressedScheme(*weights);
    quantization.schemes.push_back(scheme);
    // Where the config is silent, a layer's zero points count if it has any.
    if (weights->Find("symmetric") || scheme.is_float) continue;
    scheme.is_symmetric = false;
    quantization.schemes.push_back(scheme);
  }
  return quantization;
}

Quantization Fp8(const Json& json) {
  const Scheme of_rows{.is_float = true},
      of_tensor{.is_float = true, .height = 0};
  if (const std::optional<Json> block = json.Find("weight_block_size"))
    return {Layout::kFp8, {WithBlock(of_rows, *block)}};
  return {
      Layout::kFp8,
      {of_tensor, of_rows, {.is_float = true, .height = 128, .group = 128}}};
}

// GPTQ and AWQ store zero points even where they are symmetric.
Scheme GroupedScheme(const Json& json,
                     Scheme scheme = {.bits = 4, .is_symmetric = false}) {
  if (const std::optional<Json> bits = FindAny(json, {"bits", "w_bit"}))
    scheme.bits = Bits(*bits);
  if (const std::optional<Json> size =
          FindAny(json, {"group_size", "q_group_size"}))
    scheme.group = GroupSize(*size);
  if (json.Find("desc_act"))
    scheme.has_order = IsSet(json, "desc_act") && !IsSet(json, "static_groups");
  return scheme;
}

Quantization Gptq(const Json& json, const std::string& method) {
  const std::optional<Json> format =
      FindAny(json, {"checkpoint_format", "format"});
  const bool is_v2 =
      (format ? Choice(*format, {"gptq", "gptq_v2"}) : method) == "gptq_v2";
  Quantization quantization{is_v2 ? Layout::kGptqV2 : Layout::kGptq,
                            {GroupedScheme(json)}};
  // GPTQModel's settings for single layers.
  if (const std::optional<Json> dynamic = json.Find("dynamic")) {
    for (const Json& settings : dynamic->Members()) {
      if (settings.IsObject()) {
        quantization.schemes.push_back(
            GroupedScheme(settings, quantization.schemes[0]));
      }
    }
  }
  return quantization;
}

Quantization Awq(const Json& json) {
  if (const std::optional<Json> version = FindAny(json, {"version", "format"}))
    Choice(*version, {"gemm"});
  const std::optional<Json> backend = json.Find("backend");
  if (backend && backend->String() == "llm-awq")
    throw std::runtime_error("backend is llm-awq, whose layout is another");
  const Scheme scheme = GroupedScheme(json);
  if (scheme.bits != 4)
    throw std::runtime_error("awq weights must have 4 bits");
  return {Layout::kAwq, {scheme}};
}

}  // namespace

Quantization ParseQuantization(const Json& json) {
  const std::string method =
      Choice(json.At("quant_method"),
             {"compressed-tensors", "fp8", "gptq", "gptq_v2", "awq"});
  for (const char* key : {"is_marlin_format", "rotation", "transform_config"}) {
    if (IsSet(json, key))
      throw std::runtime_error(std::string(key) + " is not supported");
  }
  if (method == "compressed-tensors") return CompressedTensors(json);
  if (method == "fp8") return Fp8(json);
  return method == "awq" ? Awq(json) : Gptq(json, method);
}

}  // namespace generate
