// Reads a linear layer's weight in each layout of checkpoints.
#ifndef EXAMPLES_GENERATE_LAYOUTS_H_
#define EXAMPLES_GENERATE_LAYOUTS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "checkpoint.h"

namespace generate {

// With a scale, these are the members of treadle_linear_quantized. Each row has
// its own scales, so that layers can be joined.
struct StoredWeight {
  StoredTensor values;
  std::optional<StoredTensor> scale = {}, zero_point = {};
  int64_t group = 0;
};

bool HasWeight(const Checkpoint& checkpoint, const std::string& layer);

// Throws std::runtime_error where the layer's tensors do not fit the config.
StoredWeight TakeWeight(Checkpoint& checkpoint, const std::string& layer,
                        int64_t outputs, int64_t inputs);

}  // namespace generate

#endif  // EXAMPLES_GENERATE_LAYOUTS_H_
