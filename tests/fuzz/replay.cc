// Stands in for libFuzzer: runs each file named, and seeded mutations of it.
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "selftest/numbers.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace {

constexpr int kMutants = 3000;

// Removes, repeats or replaces a piece.
void Mutate(treadle::selftest::Random& random, std::string& text) {
  const auto place = [&] { return random.Between(0, std::ssize(text)); };
  const int64_t at = place();
  const int64_t length = random.Between(1, 12);
  if (random.OneIn(3)) {
    text.erase(at, length);
  } else if (random.OneIn(2)) {
    text.insert(at, text.substr(place(), length));
  } else {
    text.replace(at, 1, 1, static_cast<char>(random.Next()));
  }
}

}  // namespace

int main(int argc, char** argv) {
  treadle::selftest::Random random(0);
  for (int i = 1; i < argc; ++i) {
    std::ifstream file(argv[i], std::ios::binary);
    if (!file) {
      std::perror(argv[i]);
      return 1;
    }
    const std::string seed(std::istreambuf_iterator<char>(file), {});
    for (int mutant = 0; mutant < kMutants; ++mutant) {
      std::string text = seed;
      for (int edits = mutant % 4; edits > 0; --edits) Mutate(random, text);
      // A block of the exact size lets a sanitizer see a read past the end.
      const std::vector<uint8_t> bytes(text.begin(), text.end());
      LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
    }
  }
  std::printf("%d inputs\n", (argc - 1) * kMutants);
  return argc > 1 ? 0 : 1;
}
