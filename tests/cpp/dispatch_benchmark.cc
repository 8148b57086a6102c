// Prints what the checks and the choice of a provider cost, by timing calls of
// a provider that does nothing.
#include <algorithm>
#include <chrono>
#include <cstdio>

#include "treadle/treadle.hpp"

namespace {

using treadle::DataType;
using treadle::Tensor;

treadle_provider EmptyProvider(const char* op) {
  return {
      .op = op,
      .name = "empty",
      .args_size = treadle_operator_args_size(treadle_operator_find(op)),
      .accepts =
          [](const treadle_context*, const void*, treadle_acceptance* answer) {
            answer->fit = TREADLE_FIT_TUNED;
          },
      .run = [](const treadle_context*, const void*) { return TREADLE_OK; }};
}

// Prints the best of many short rounds, which other processes disturb least.
template <typename Call>
bool Time(const char* label, Call call) {
  constexpr int kCalls = 2000;
  double best = 1e9;
  for (int round = 0; round < 1000; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCalls; ++i) {
      if (call() != TREADLE_OK) return false;
    }
    const std::chrono::duration<double, std::nano> time =
        std::chrono::steady_clock::now() - start;
    best = std::min(best, time.count() / kCalls);
  }
  std::printf("%-36s %6.1f ns\n", label, best);
  return true;
}

bool TimeAll() {
  static const treadle_provider norm = EmptyProvider("rms_norm");
  static const treadle_provider add = EmptyProvider("add_rms_norm");
  static const treadle_provider* const providers[] = {&norm, &add};
  static const treadle_plugin plugin{.provider_count = 2,
                                     .providers = providers};
  if (treadle_add_plugin(&plugin) != TREADLE_OK ||
      !treadle::SetPolicy({.prefer = "empty"}).ok()) {
    return false;
  }
  static float data[3][1024];
  const Tensor x(data[0], DataType::kFloat32, {1, 1024});
  const Tensor y(data[1], DataType::kFloat32, {1, 1024});
  const Tensor weight(data[2], DataType::kFloat32, {1024});
  const treadle::RmsNormArgs args{.x = &x, .weight = &weight, .out = &y};
  const treadle::AddRmsNormArgs in_place{.x = &x,
                                         .residual = &y,
                                         .weight = &weight,
                                         .out = &x,
                                         .residual_out = &y};
  const treadle::Context forced{.provider = "empty"};
  return Time("rms_norm, C",
              [&] { return treadle_rms_norm(nullptr, &args); }) &&
         Time("rms_norm, C++",
              [&] { return treadle::RmsNorm({}, args).code(); }) &&
         Time("rms_norm, C, provider forced",
              [&] { return treadle_rms_norm(&forced, &args); }) &&
         Time("add_rms_norm in place, C",
              [&] { return treadle_add_rms_norm(nullptr, &in_place); });
}

}  // namespace

int main() {
  if (TimeAll()) return 0;
  std::fprintf(stderr, "%s\n", treadle_last_error());
  return 1;
}
