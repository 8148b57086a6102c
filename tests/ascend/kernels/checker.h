// Checks what PTO's simulator ignores. The simulator runs instructions in the
// order of the source; a device runs its pipes side by side, in no order but
// the one that flags and barriers impose. Vector clocks track that order.
#ifndef TREADLE_TESTS_ASCEND_KERNELS_CHECKER_H_
#define TREADLE_TESTS_ASCEND_KERNELS_CHECKER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace treadle::checker {

enum Pipe { kScalar, kVector, kLoad, kStore, kPipeCount };

// Rows of bytes. `start` is an offset in the vector buffer, or a global
// address.
struct Area {
  int64_t start, rows, row_bytes, stride;
};

struct Chip {
  int buffer_bytes;
  // If given, says whether global memory may be touched.
  bool (*is_live)(const void* data, size_t bytes, const char* what) = nullptr;
};

struct Report {
  std::string fault;  // The first, which ends the launch; empty if none.
  int64_t bytes_loaded = 0;
  // Transfers that may run while the arithmetic next to them does.
  int64_t overlapped_loads = 0, overlapped_stores = 0;
};

// Calls `kernel` for each core in turn.
Report RunChecked(const Chip& chip, int cores,
                  const std::function<void()>& kernel);

// The rest is for a running kernel.
int CoreIndex();
[[noreturn]] void Fail(const std::string& fault);

// Starts an instruction, to which the accesses that follow belong.
void Issue(Pipe pipe, const char* name);
void AccessBuffer(const Area& area, bool writes);
void AccessGlobal(const Area& area, bool writes);

void SetFlag(Pipe from, Pipe to, int id);
void WaitFlag(Pipe from, Pipe to, int id);
void Barrier(Pipe pipe);

}  // namespace treadle::checker

#endif  // TREADLE_TESTS_ASCEND_KERNELS_CHECKER_H_
