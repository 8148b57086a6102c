#include "backends/cpu/isa.h"

#include <strings.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>

namespace treadle::cpu {
namespace {

// A cap that names another architecture's set leaves only the baseline.
Isa WidestUpTo([[maybe_unused]] Isa cap) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && cap == Isa::kAvx512) return Isa::kAvx512;
  if (avx2 && (cap == Isa::kAvx512 || cap == Isa::kAvx2)) return Isa::kAvx2;
#elif defined(__aarch64__)
  if (cap == Isa::kNeon) return Isa::kNeon;
#endif
  return Isa::kBaseline;
}

struct Choice {
  Isa isa = Isa::kBaseline;
  char error[160] = "";
};

Choice Choose() {
  const char* cap = std::getenv("TREADLE_CPU_ISA");
  if (cap == nullptr || *cap == '\0') {
    const Isa x86 = WidestUpTo(Isa::kAvx512);
    return {x86 != Isa::kBaseline ? x86 : WidestUpTo(Isa::kNeon)};
  }
  for (const Isa isa : {Isa::kBaseline, Isa::kAvx2, Isa::kAvx512, Isa::kNeon}) {
    if (strcasecmp(cap, NameOf(isa)) == 0) return {WidestUpTo(isa)};
  }
  Choice choice;
  std::snprintf(
      choice.error, sizeof(choice.error),
      "TREADLE_CPU_ISA is \"%.40s\"; expected baseline, avx2, avx512 or neon",
      cap);
  return choice;
}

const Choice& Chosen() {
  static const Choice kChoice = Choose();
  return kChoice;
}

}  // namespace

const char* NameOf(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "neon"};
  return kNames[static_cast<int>(isa)];
}

Isa ActiveIsa() { return Chosen().isa; }

const char* IsaError() {
  return Chosen().error[0] != '\0' ? Chosen().error : nullptr;
}

bool MultipliesBFloat16() {
#if defined(__x86_64__)
  return ActiveIsa() == Isa::kAvx512 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool PrefersPairs() {
#if defined(__x86_64__)
  return MultipliesBFloat16() && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

bool PrefersOneRun() {
#if defined(__x86_64__)
  // Zen 4 and later, whatever the cap.
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool BypassesCache([[maybe_unused]] int64_t bytes) {
#if defined(__x86_64__)
  // On Skylake's servers, prefetching and ordinary stores are a fifth faster.
  return bytes >= (int64_t{16} << 20) && !__builtin_cpu_is("skylake-avx512") &&
         !__builtin_cpu_is("cascadelake") && !__builtin_cpu_is("cooperlake");
#else
  return false;
#endif
}

}  // namespace treadle::cpu
