// What the quantization_config of a config.json says.
#ifndef EXAMPLES_GENERATE_QUANTIZATION_H_
#define EXAMPLES_GENERATE_QUANTIZATION_H_

#include <cstdint>
#include <vector>

#include "json.h"

namespace generate {

enum class Layout { kCompressedTensors, kFp8, kGptq, kGptqV2, kAwq };

// One way in which layers are quantised.
struct Scheme {
  bool is_float = false;
  int64_t bits = 8;
  // The rows and the columns that share a scale. 0 means all.
  int64_t height = 1, group = 0;
  bool is_symmetric = true;
  bool has_order = false;  // Then a layer must say which group an input is in.
};

// A layer's own tensors show whether it is quantised, and by which scheme.
struct Quantization {
  Layout layout;
  std::vector<Scheme> schemes;
};

// Throws std::runtime_error for one that this program would run wrongly.
Quantization ParseQuantization(const Json& json);

}  // namespace generate

#endif  // EXAMPLES_GENERATE_QUANTIZATION_H_
