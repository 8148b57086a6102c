// stream_probe, which measures memory's bandwidth: it loads and stores as the
// operators do, and computes next to nothing.
#include "treadle/ops/stream_probe.h"

#include <cstdint>

#include "backends/cpu/native/tasks.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

struct Streamed {
  int source_count = 0, destination_count = 0;
  const char* sources[4] = {};
  char* destinations[3] = {};
  bool bypasses[3] = {};
  int64_t ahead = 0;
};

// Moves kWords words, and folds them into `seen`.
template <int kWords, typename Word>
void MoveWords(const Streamed& s, int64_t offset, Word* seen) {
  constexpr int64_t kSize = sizeof(Word);
  Word words[kWords] = {};
  for (int i = 0; i < s.source_count; ++i) {
#pragma GCC unroll 8
    for (int64_t j = 0; j < kWords; ++j) {
      const char* address = s.sources[i] + offset + j * kSize;
      if (j * kSize % kCacheLine == 0) PrefetchLine(address, s.ahead);
      words[j] ^= Read<Word>(address);
    }
  }
#pragma GCC unroll 8
  for (const Word word : words) *seen ^= word;
  for (int i = 0; i < s.destination_count; ++i) {
    char* const first = s.destinations[i] + offset;
    if constexpr (kSize == sizeof(Vec)) {
      if (s.bypasses[i]) {
#pragma GCC unroll 8
        for (int64_t j = 0; j < kWords; ++j) {
          Stream(first + j * kSize, As<Vec>(words[j]));
        }
        continue;
      }
    }
#pragma GCC unroll 8
    for (int64_t j = 0; j < kWords; ++j) {
      char* address = first + j * kSize;
      if (j * kSize % kCacheLine == 0) PrefetchLine(address, s.ahead);
      Write(address, words[j]);
    }
  }
}

[[gnu::flatten, gnu::noinline]] void MoveBytes(const Streamed s, Range bytes) {
  constexpr int kWords = kIsa == Isa::kAvx512 ? 4 : 8;
  constexpr int64_t kStep = kWords * sizeof(Bits);
  Bits seen = {};
  uint32_t seen_last = 0;
  for (; bytes.begin + kStep <= bytes.end; bytes.begin += kStep) {
    MoveWords<kWords>(s, bytes.begin, &seen);
  }
  for (; bytes.begin < bytes.end; bytes.begin += sizeof(uint32_t)) {
    MoveWords<1>(s, bytes.begin, &seen_last);
  }
  // With no destination, this keeps the compiler from dropping the loads.
  const volatile Bits kept = seen ^ seen_last;
  static_cast<void>(kept);
}

// Reads one source as four distant runs, as linear reads a weight.
void ReadInRuns(const char* source, Range bytes) {
  const int64_t run = (bytes.end - bytes.begin) / 4 / kCacheLine * kCacheLine;
  Streamed runs{.source_count = 4, .ahead = PrefetchBytes(4)};
  for (int i = 0; i < 4; ++i) runs.sources[i] = source + bytes.begin + i * run;
  MoveBytes(runs, {0, run});
  MoveBytes({.source_count = 1, .sources = {source}},
            {bytes.begin + 4 * run, bytes.end});
}

struct StreamProbe : Provider {
  static treadle_status Run(const Context& context, const StreamProbeArgs& a) {
    const int64_t bytes = ElementCount(*a.source0) * SizeOf(TypeOf(*a.source0));
    const Vector sources[] = {VectorOf(a.source0), VectorOf(a.source1),
                              VectorOf(a.source2), VectorOf(a.source3)};
    Streamed s;
    for (const Vector& from : sources) {
      if (from) s.sources[s.source_count++] = static_cast<char*>(from.data);
    }
    for (const auto* tensor :
         {a.destination0, a.destination1, a.destination2}) {
      const Vector to = VectorOf(tensor);
      if (!to) continue;
      s.bypasses[s.destination_count] =
          reinterpret_cast<uintptr_t>(to.data) % kCacheLine == 0 &&
          Output(ElementCount(*tensor), to, sources[0], sources[1], sources[2],
                 sources[3])
              .streams;
      s.destinations[s.destination_count++] = static_cast<char*>(to.data);
    }
    s.ahead = PrefetchBytes(s.source_count);
    const int64_t tensors = s.source_count + s.destination_count;
    ShareElements(context, bytes / 4, tensors, [&](Range words) {
      const Range share{4 * words.begin, 4 * words.end};
      if (tensors == 1 && !PrefersOneRun())
        return ReadInRuns(s.sources[0], share);
      MoveBytes(s, share);
    });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<StreamProbe, OpList<StreamProbeArgs>> kStreamProbe;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
