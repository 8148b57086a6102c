// Continues a sequence of token ids with a Llama, Mistral or Qwen model.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "checkpoint.h"
#include "model.h"
#include "options.h"
#include "runtime.h"
#include "weights.h"

namespace generate {
namespace {

using treadle::DataType;
using treadle::DeviceType;

double Seconds(Runtime& runtime, const std::function<void()>& work) {
  runtime.Synchronize();
  const auto start = std::chrono::steady_clock::now();
  work();
  runtime.Synchronize();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start)
      .count();
}

// The bytes a second at which the device reads this much memory, at best.
double Bandwidth(Runtime& runtime, int64_t bytes) {
  constexpr int64_t kPiece = 1 << 20;
  constexpr int kRounds = 5, kReads = 4;
  const int64_t pieces = std::clamp<int64_t>(bytes / kPiece, 1, 2048);
  const treadle::Tensor source =
      runtime.Allocate(DataType::kFloat32, {pieces, kPiece / 4});
  // Pages that were never written are all one page, which stays in the cache.
  const std::vector<float> ones(kPiece / 4, 1);
  runtime.Upload(ones.data(), DataType::kFloat32, source.Slice(0, 0, 1));
  for (int64_t i = 1; i < pieces; ++i)
    runtime.Copy(source.Slice(0, 0, 1), source.Slice(0, i, 1));
  const auto read = [&] {
    for (int i = 0; i < kReads; ++i)
      runtime.Run(treadle::StreamProbeArgs{.source0 = &source});
  };
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    best = std::max(best, kReads * ByteCount(source) / Seconds(runtime, read));
  }
  return best;
}

// Adds up to `most` tokens, and returns how many. Looking for an end token
// waits for the device, so a GPU runs a few steps between looks.
int64_t Decode(Model& model, int64_t most, const std::vector<int32_t>& ends,
               size_t prompt_size, DeviceType device) {
  const int64_t between_looks = device == DeviceType::kCpu ? 1 : 8;
  for (int64_t steps = 0; steps < most; ++steps) {
    if (!ends.empty() && steps % between_looks == 0) {
      const std::vector<int32_t> sequence = model.Sequence();
      const auto added = std::span(sequence).subspan(prompt_size);
      if (std::ranges::find_first_of(added, ends) != added.end()) return steps;
    }
    model.Decode();
  }
  return most;
}

void Generate(const Options& options) {
  Checkpoint checkpoint(options.folder);
  const Config& config = checkpoint.config();
  const auto prompt_size = static_cast<int64_t>(options.prompt.size());
  if (const int32_t id = std::ranges::max(options.prompt);
      id >= config.vocabulary) {
    throw std::runtime_error("token " + std::to_string(id) +
                             " is outside the vocabulary of " +
                             std::to_string(config.vocabulary));
  }
  if (prompt_size + options.tokens > config.max_positions) {
    throw std::runtime_error("the prompt and --tokens exceed the model's " +
                             std::to_string(config.max_positions) +
                             " positions");
  }
  const std::vector<int32_t> ends =
      options.stops_at_end ? checkpoint.EndTokens() : std::vector<int32_t>();
  Runtime runtime(options.device);
  const Weights weights = LoadWeights(checkpoint, runtime, options.dtype);
  Model model(config, weights, runtime, prompt_size + options.tokens,
              options.sampling);

  // A device loads each kernel at its first use, which is no part of the speed.
  if (options.device != DeviceType::kCpu) model.Prefill(options.prompt);
  int64_t steps = 0;
  const double prefill =
      Seconds(runtime, [&] { model.Prefill(options.prompt); });
  const double decode = Seconds(runtime, [&] {
    steps =
        Decode(model, options.tokens - 1, ends, prompt_size, options.device);
  });
  const std::vector<int32_t> sequence = model.Sequence();
  std::printf("tokens:");
  for (size_t i = prompt_size; i < sequence.size(); ++i) {
    std::printf(" %d", sequence[i]);
    if (std::ranges::count(ends, sequence[i]) > 0) break;
  }
  std::printf("\nprefill: %.1f tokens/s\n", prompt_size / prefill);
  if (steps == 0) return;
  // An NPU has no provider of `stream_probe`, which measures the limit.
  if (options.device == DeviceType::kAscend) {
    std::printf("decode: %.1f tokens/s\n", steps / decode);
    return;
  }
  const double bandwidth = Bandwidth(runtime, weights.bytes_per_token);
  const double limit = bandwidth / weights.bytes_per_token;
  std::printf("decode: %.1f tokens/s, %.0f%% of the limit\n", steps / decode,
              100 * steps / decode / limit);
  std::printf("limit: %.1f tokens/s, for %.1f MB at %.1f GB/s\n", limit,
              weights.bytes_per_token / 1e6, bandwidth / 1e9);
}

}  // namespace
}  // namespace generate

int main(int argc, char** argv) {
  if (argc == 2 && std::string(argv[1]) == "--help") {
    std::puts(generate::kUsage);
    return 0;
  }
  // No other library's kernel reads our results before it waits for them, so
  // short kernels may start their successors early.
  setenv("TREADLE_CUDA_OVERLAP", "early", /*replace=*/0);
  try {
    generate::Generate(generate::ParseOptions({argv + 1, argv + argc}));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "generate: %s\n", error.what());
    return 1;
  }
}
