// The CPU as a device.
#include <sys/mman.h>

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "backends/common/provider.h"
#include "backends/cpu/isa.h"
#include "backends/cpu/threads.h"

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/utsname.h>
#endif

namespace treadle {
namespace {

treadle_status Count(int32_t* count) {
  if (const char* error = cpu::IsaError()) {
    return treadle_fail(TREADLE_INVALID_ARGUMENT, "%s", error);
  }
  *count = 1;
  return TREADLE_OK;
}

treadle_status Describe(int32_t /*index*/, char* text, size_t capacity) {
#if defined(__x86_64__)
  unsigned words[13] = {};
  for (unsigned leaf = 0; leaf < 3; ++leaf) {
    unsigned* part = words + 4 * leaf;
    __get_cpuid(0x80000002 + leaf, part, part + 1, part + 2, part + 3);
  }
  const char* name = reinterpret_cast<const char*>(words);
#else
  utsname system{};
  uname(&system);
  const char* name = system.machine;
#endif
  name += std::strspn(name, " ");
  int length = static_cast<int>(std::strlen(name));
  while (length > 0 && name[length - 1] == ' ') --length;
  std::snprintf(text, capacity, "%.*s, isa=%s, threads=%" PRId64, length, name,
                cpu::NameOf(cpu::ActiveIsa()), cpu::WorkerLimit({}));
  return TREADLE_OK;
}

treadle_status Allocate(int32_t /*index*/, size_t bytes, void** data) {
  constexpr size_t kHugePage = size_t{2} << 20;
  const bool huge = bytes >= kHugePage;
  if (posix_memalign(data, huge ? kHugePage : 256, bytes > 0 ? bytes : 1) !=
      0) {
    return treadle_fail(TREADLE_OUT_OF_MEMORY,
                        "cannot allocate %zu bytes on the CPU", bytes);
  }
#ifdef MADV_HUGEPAGE
  // Weights stream faster from them. Advice that is not taken does no harm.
  if (huge) madvise(*data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return TREADLE_OK;
}

treadle_status Release(int32_t /*index*/, void* data) {
  std::free(data);
  return TREADLE_OK;
}

treadle_status Copy(int32_t /*index*/, void* to, const void* from,
                    size_t bytes) {
  if (bytes > 0) std::memmove(to, from, bytes);
  return TREADLE_OK;
}

treadle_status Synchronize(int32_t /*index*/) { return TREADLE_OK; }

}  // namespace

const treadle_device_api& DeviceApi() {
  static constexpr treadle_device_api kApi{.count = &Count,
                                           .describe = &Describe,
                                           .allocate = &Allocate,
                                           .release = &Release,
                                           .upload = &Copy,
                                           .download = &Copy,
                                           .synchronize = &Synchronize};
  return kApi;
}

}  // namespace treadle
