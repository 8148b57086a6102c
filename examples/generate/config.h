// What config.json says of a Llama, Mistral, Qwen2 or Qwen3 model.
#ifndef EXAMPLES_GENERATE_CONFIG_H_
#define EXAMPLES_GENERATE_CONFIG_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "quantization.h"
#include "treadle/treadle.hpp"

namespace generate {

struct Config {
  int64_t vocabulary, hidden, intermediate, layers;
  int64_t heads, kv_heads, head_size, max_positions;
  double eps;
  bool has_qk_norm, has_qkv_bias, has_output_bias, has_mlp_bias,
      ties_embeddings;
  // The angle by which each pair of channels turns for a position.
  std::vector<float> frequencies;
  // For each layer, how many of the latest tokens a token attends to, itself
  // included. A layer with no window has max_positions.
  std::vector<int64_t> windows;
  // In transformers a Llama's window is its cache's alone, so the prompt's
  // tokens attend to all before them.
  bool prompt_has_windows;
  std::optional<treadle::DataType> dtype;
  std::optional<Quantization> quantization;
};

// Throws std::runtime_error for a model that this program would run wrongly.
Config ParseConfig(std::string_view text);

// The eos_token_id of a config.json or a generation_config.json, if it has any.
std::vector<int32_t> ParseEndTokens(std::string_view text);

}  // namespace generate

#endif  // EXAMPLES_GENERATE_CONFIG_H_
