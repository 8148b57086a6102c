// The yardstick: it streams as the operators do, and computes next to nothing.
#include <cstdint>

#include "backends/cpu/native/tasks.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

struct Streamed {
  const char* sources[4] = {};
  char* destinations[3] = {};
  bool bypasses[3] = {};
};

template <typename Word>
Word MoveWord(const Streamed& s, int64_t offset) {
  Word word = {};
#pragma GCC unroll 4
  for (const char* source : s.sources) {
    if (source != nullptr) word ^= Read<Word>(source + offset);
  }
#pragma GCC unroll 3
  for (int i = 0; i < 3; ++i) {
    if (s.destinations[i] == nullptr) continue;
    if constexpr (sizeof(Word) == sizeof(Vec)) {
      if (s.bypasses[i]) {
        Stream(s.destinations[i] + offset, As<Vec>(word));
        continue;
      }
    }
    Write(s.destinations[i] + offset, word);
  }
  return word;
}

[[gnu::flatten]] void MoveBytes(const Streamed s, Range bytes) {
  Bits seen = {};
  for (; bytes.begin + kCacheLine <= bytes.end; bytes.begin += kCacheLine) {
#pragma GCC unroll 4
    for (const char* source : s.sources) {
      if (source != nullptr) PrefetchLine(source + bytes.begin, kPrefetchBytes);
    }
#pragma GCC unroll 3
    for (int i = 0; i < 3; ++i) {
      if (s.destinations[i] == nullptr || s.bypasses[i]) continue;
      PrefetchLine(s.destinations[i] + bytes.begin, kPrefetchBytes);
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < kCacheLine; i += sizeof(Bits)) {
      seen ^= MoveWord<Bits>(s, bytes.begin + i);
    }
  }
  for (; bytes.begin < bytes.end; bytes.begin += sizeof(uint32_t)) {
    seen ^= MoveWord<uint32_t>(s, bytes.begin);
  }
  // Keeps the loads where there is no destination.
  const volatile Bits kept = seen;
  static_cast<void>(kept);
}

struct StreamProbe : Provider {
  static treadle_status Run(const Context& context, const StreamProbeArgs& a) {
    const int64_t bytes = ElementCount(*a.source0) * SizeOf(TypeOf(*a.source0));
    const Vector sources[] = {VectorOf(a.source0), VectorOf(a.source1),
                              VectorOf(a.source2), VectorOf(a.source3)};
    const Vector destinations[] = {VectorOf(a.destination0),
                                   VectorOf(a.destination1),
                                   VectorOf(a.destination2)};
    Streamed s;
    int64_t tensors = 0;
    for (int i = 0; i < 4; ++i) {
      s.sources[i] = static_cast<const char*>(sources[i].data);
      tensors += sources[i] ? 1 : 0;
    }
    for (int i = 0; i < 3; ++i) {
      const Vector& to = destinations[i];
      s.destinations[i] = static_cast<char*>(to.data);
      s.bypasses[i] = reinterpret_cast<uintptr_t>(to.data) % kCacheLine == 0 &&
                      Streams(ElementCount(*a.source0), to, sources[0],
                              sources[1], sources[2], sources[3]);
      tensors += to ? 1 : 0;
    }
    ShareElements(context, bytes / 4, tensors, [&](Range words) {
      MoveBytes(s, {4 * words.begin, 4 * words.end});
    });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<StreamProbe, OpList<StreamProbeArgs>> kStreamProbe;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
