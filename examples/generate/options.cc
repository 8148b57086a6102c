#include "options.h"

#include <charconv>
#include <map>
#include <stdexcept>

namespace generate {
namespace {

using treadle::DataType;
using treadle::DeviceType;

[[noreturn]] void FailUsage(const std::string& problem) {
  throw std::runtime_error(problem + "\n" + kUsage);
}

template <typename Integer>
Integer ParseNumber(const std::string& text, Integer least) {
  Integer number = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, number);
  if (result.ec != std::errc() || result.ptr != end || number < least) {
    FailUsage("'" + text + "' is not a whole number of " +
              std::to_string(least) + " or more");
  }
  return number;
}

double ParseReal(const std::string& text, int most) {
  double number = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, number);
  if (result.ec != std::errc() || result.ptr != end ||
      !(number >= 0 && number <= most)) {
    FailUsage("'" + text + "' is not a number from 0 to " +
              std::to_string(most));
  }
  return number;
}

template <typename T>
T Choose(const std::string& name, const std::map<std::string, T>& choices) {
  if (!choices.contains(name)) FailUsage("'" + name + "' is not a choice");
  return choices.at(name);
}

}  // namespace

Options ParseOptions(const std::vector<std::string>& words) {
  Options options;
  Sampling& sampling = options.sampling;
  std::optional<double> temperature;
  bool asks_to_sample = false;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const auto value = [&] {
      if (++i == words.size()) FailUsage(word + " needs a value");
      return words[i];
    };
    asks_to_sample |= word == "--top-k" || word == "--top-p" ||
                      word == "--min-p" || word == "--seed";
    if (word == "--tokens") {
      options.tokens = ParseNumber(value(), 1);
    } else if (word == "--stop-at-end") {
      options.stops_at_end = true;
    } else if (word == "--temperature") {
      temperature = ParseReal(value(), 1000);
    } else if (word == "--top-k") {
      sampling.top_k = ParseNumber(value(), 0);
    } else if (word == "--top-p") {
      sampling.top_p = ParseReal(value(), 1);
    } else if (word == "--min-p") {
      sampling.min_p = ParseReal(value(), 1);
    } else if (word == "--seed") {
      sampling.seed = ParseNumber(value(), int64_t{0});
    } else if (word == "--device") {
      options.device =
          Choose<DeviceType>(value(), {{"cpu", DeviceType::kCpu},
                                       {"cuda", DeviceType::kCuda},
                                       {"ascend", DeviceType::kAscend}});
    } else if (word == "--dtype") {
      options.dtype =
          Choose<DataType>(value(), {{"f32", DataType::kFloat32},
                                     {"f16", DataType::kFloat16},
                                     {"bf16", DataType::kBFloat16},
                                     {"float32", DataType::kFloat32},
                                     {"float16", DataType::kFloat16},
                                     {"bfloat16", DataType::kBFloat16}});
    } else if (word.starts_with("--")) {
      FailUsage("unknown option " + word);
    } else if (options.folder.empty()) {
      options.folder = word;
    } else {
      options.prompt.push_back(ParseNumber(word, 0));
    }
  }
  if (options.prompt.empty())
    FailUsage("expected a folder and a token id or more");
  sampling.temperature = temperature.value_or(asks_to_sample ? 1 : 0);
  return options;
}

}  // namespace generate
