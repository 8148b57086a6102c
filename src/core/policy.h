// Policies, and which of them is in force.
#ifndef TREADLE_CORE_POLICY_H_
#define TREADLE_CORE_POLICY_H_

#include <atomic>
#include <vector>

#include "core/order.h"
#include "core/registry.h"
#include "core/rules.h"

namespace treadle {

// Immutable and never freed, so that a call needs no lock and no reference
// count.
struct DeviceTable {
  std::vector<Order> orders;  // By the operator's index.
  int32_t device_count = 0;   // 0 if the back end cannot say.
};

}  // namespace treadle

struct treadle_policy {
  treadle::Rules rules;
  const treadle_policy* for_gradients = this;
  // Null until the first use of that type of device, which loads its back end.
  mutable std::atomic<const treadle::DeviceTable*>
      tables[treadle::kDeviceTypes] = {};
};

namespace treadle {

// Replaces a null policy by the one in force, and finds its table.
treadle_status ResolvePolicy(int32_t device_type, const treadle_policy** policy,
                             const DeviceTable** table);

}  // namespace treadle

#endif  // TREADLE_CORE_POLICY_H_
