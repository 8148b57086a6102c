// The instruction set that the native kernels use in this process.
#ifndef TREADLE_BACKENDS_CPU_ISA_H_
#define TREADLE_BACKENDS_CPU_ISA_H_

#include <cstdint>

namespace treadle::cpu {

enum class Isa { kBaseline, kAvx2, kAvx512, kNeon };

const char* NameOf(Isa isa);

// The widest that the processor has and TREADLE_CPU_ISA allows.
Isa ActiveIsa();

// Null, or what is wrong with TREADLE_CPU_ISA. No provider is then available.
const char* IsaError();

// Whether the processor has bf16 dot products.
bool MultipliesBFloat16();

// Whether its bf16 dot-product instruction is faster than two multiply-adds.
bool PrefersPairs();

// Whether a core reads one run of memory faster than several side by side. Zen
// 5 gains a tenth from it, and a Xeon loses a quarter.
bool PrefersOneRun();

// Whether an output of this size is best written with non-temporal stores.
bool BypassesCache(int64_t bytes);

}  // namespace treadle::cpu

#endif  // TREADLE_BACKENDS_CPU_ISA_H_
