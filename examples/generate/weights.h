// A checkpoint's weights on a device. Projections of one input are joined, so
// that they take one launch.
#ifndef EXAMPLES_GENERATE_WEIGHTS_H_
#define EXAMPLES_GENERATE_WEIGHTS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint.h"
#include "runtime.h"

namespace generate {

// Linear layers that are stored alike, stacked. A quantised weight has a scale.
struct Linear {
  treadle::Tensor weight;
  std::optional<treadle::Tensor> bias = {}, scale = {}, zero_point = {};
  int64_t group = 0;
};

// Their outputs lie side by side.
using Projection = std::vector<Linear>;

struct Layer {
  treadle::Tensor attention_norm, query_norm, key_norm, mlp_norm;
  Projection qkv, output, gate_up, down;
};

struct Weights {
  treadle::DataType dtype;
  treadle::Tensor embedding, final_norm;
  std::vector<Layer> layers;
  Projection head;
  int64_t bytes_per_token;  // What one step reads of them.
};

// Without a dtype, the weights get the config's, or else the stored
// embedding's.
Weights LoadWeights(Checkpoint& checkpoint, Runtime& runtime,
                    std::optional<treadle::DataType> dtype);

}  // namespace generate

#endif  // EXAMPLES_GENERATE_WEIGHTS_H_
