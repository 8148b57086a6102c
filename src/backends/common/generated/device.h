// What a back end defines in order to run generated kernels.
#ifndef TREADLE_BACKENDS_COMMON_GENERATED_DEVICE_H_
#define TREADLE_BACKENDS_COMMON_GENERATED_DEVICE_H_

#include <cstdint>
#include <span>

#include "backends/common/generated/table.h"

namespace treadle::generated {

// Null, or lasting text on what is missing.
const char* DeviceUnavailable();

bool RunsOn(int architecture, int32_t device_index);

// The most programs that one launch holds.
int64_t MaxPrograms();

// One parameter's value. Its address is that of the member in use.
union Value {
  int64_t integer;
  void* pointer;
  float real;
};

// There is a value for each of the variant's parameters.
treadle_status Launch(const Context& context, int32_t device_index,
                      const Variant& variant, std::span<Value> values,
                      int64_t programs);

}  // namespace treadle::generated

#endif  // TREADLE_BACKENDS_COMMON_GENERATED_DEVICE_H_
