// Fuzzes the parsers of examples/generate. With -DWITH_LIBFUZZER it is a
// libFuzzer target; otherwise it replays seeded mutations of the given files.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint.h"
#include "config.h"

namespace {

int accepted = 0;

void Require(bool holds) {
  if (!holds) std::abort();
}

void TryConfig(std::string_view text) {
  const generate::Config config = generate::ParseConfig(text);
  Require(config.heads % config.kv_heads == 0);
  Require(std::ssize(config.frequencies) * 2 == config.head_size);
}

void TrySafetensors(std::string_view file) {
  for (const auto& [name, tensor] : generate::ParseSafetensors(file)) {
    uint64_t bytes = SizeOf(tensor.dtype);
    for (const int64_t extent : tensor.shape) bytes *= extent;
    Require(bytes == tensor.bytes.size());
    Require(tensor.bytes.begin() >= file.begin() &&
            tensor.bytes.end() <= file.end());
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  for (const auto parse : {TryConfig, TrySafetensors}) {
    try {
      parse({reinterpret_cast<const char*>(data), size});
      ++accepted;
    } catch (const std::runtime_error& error) {
      Require(*error.what() != '\0');
    }
  }
  return 0;
}

#ifndef WITH_LIBFUZZER
int main(int argc, char** argv) {
  constexpr int kRounds = 2000;
  constexpr std::string_view kAlphabet = "{}[]\",:\\u-.e0123456789 \xff";
  std::mt19937 random(0);
  for (int i = 1; i < argc; ++i) {
    std::ifstream file(argv[i], std::ios::binary);
    const std::string seed(std::istreambuf_iterator<char>(file), {});
    for (int round = 0; round < kRounds; ++round) {
      std::string text = seed;
      for (int edits = 1 + round % 3; edits > 0 && !text.empty(); --edits) {
        const size_t at = random() % text.size();
        const char letter = kAlphabet[random() % kAlphabet.size()];
        switch (random() % 8) {
          case 0:
            text.resize(at);
            break;
          case 1:
            text.erase(at, random() % 8);
            break;
          case 2:
            text.insert(at, 1 + random() % 100, letter);
            break;
          default:
            text[at] = letter;
        }
      }
      // A block of the exact size lets the sanitizer see a read past the end.
      const std::vector<uint8_t> bytes(text.begin(), text.end());
      LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
    }
  }
  std::printf("%d %d\n", accepted, (argc - 1) * kRounds - accepted);
}
#endif
