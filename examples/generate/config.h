// What config.json says of a Llama or Qwen3 model.
#ifndef EXAMPLES_GENERATE_CONFIG_H_
#define EXAMPLES_GENERATE_CONFIG_H_

#include <cstdint>
#include <string_view>
#include <vector>

namespace generate {

struct Config {
  int64_t vocabulary, hidden, intermediate, layers;
  int64_t heads, kv_heads, head_size, max_positions;
  double eps;
  bool has_qk_norm, has_attention_bias, has_mlp_bias, ties_embeddings;
  // The angle by which each pair of channels turns for a position.
  std::vector<float> frequencies;
};

// Throws std::runtime_error for a model that this program would run wrongly.
Config ParseConfig(std::string_view text);

}  // namespace generate

#endif  // EXAMPLES_GENERATE_CONFIG_H_
