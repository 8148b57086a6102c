// The program's command line.
#ifndef EXAMPLES_GENERATE_OPTIONS_H_
#define EXAMPLES_GENERATE_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "model.h"
#include "treadle/treadle.hpp"

namespace generate {

inline constexpr const char* kUsage =
    "usage: generate FOLDER TOKEN_ID... [--tokens COUNT] [--stop-at-end]\n"
    "  [--device cpu|cuda|ascend] [--dtype f32|f16|bf16]\n"
    "  [--temperature T] [--top-k K] [--top-p P] [--min-p P] [--seed N]";

struct Options {
  std::string folder;
  std::vector<int32_t> prompt;
  int64_t tokens = 32;
  bool stops_at_end = false;
  treadle::DeviceType device = treadle::DeviceType::kCpu;
  std::optional<treadle::DataType> dtype;
  Sampling sampling;
};

// Throws std::runtime_error, whose message ends with the usage.
Options ParseOptions(const std::vector<std::string>& words);

}  // namespace generate

#endif  // EXAMPLES_GENERATE_OPTIONS_H_
