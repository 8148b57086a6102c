// Plans calls at real models' sizes, on tensors that have no memory.
#ifndef TREADLE_TESTS_ASCEND_UNBACKED_H_
#define TREADLE_TESTS_ASCEND_UNBACKED_H_

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>

#include "ascend/arena.h"

namespace treadle {

// Each has an address of its own.
inline Tensor Unbacked(DataType dtype, Arena::Shape shape) {
  static uintptr_t address = 0;
  address += uintptr_t{1} << 40;
  return {reinterpret_cast<void*>(address), dtype, shape,
          Device{DeviceType::kAscend, 0}};
}

template <typename Args>
size_t WorkspaceOf(const Args& args) {
  size_t size = 0;
  const Status status = WorkspaceSize({}, args, &size);
  EXPECT_TRUE(status.ok()) << status.message();
  return size;
}

}  // namespace treadle

#endif  // TREADLE_TESTS_ASCEND_UNBACKED_H_
