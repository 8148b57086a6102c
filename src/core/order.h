// A policy compiled for one operator on one type of device.
#ifndef TREADLE_CORE_ORDER_H_
#define TREADLE_CORE_ORDER_H_

#include <string>
#include <vector>

#include "core/registry.h"
#include "core/rules.h"

namespace treadle {

struct Candidate {
  Identity identity;
  const Entry* entry = nullptr;  // Null if it cannot run, whatever the policy.
  // TREADLE_VERDICT_AVAILABLE, or what rules it out for every call.
  treadle_verdict verdict = TREADLE_VERDICT_AVAILABLE;
  std::string reason;
  // The rule that put it here, if any. It then runs even where it is slow.
  std::string placed_by;
  // Under `strict`, this is the first choice, and may not be passed over.
  bool must_accept = false;
};

// Every provider of the device, in the order tried.
using Order = std::vector<Candidate>;

inline bool BreaksInvariance(const Rules& rules, const Entry& entry) {
  return rules.batch_invariant && entry.provider.is_batch_invariant == 0;
}
inline constexpr const char* kNoPromise =
    "batch_invariant is set, and it cannot promise the same bits in any batch";

// Needs the registry's lock.
Order CompileOrder(const Rules& rules, const treadle_operator& op,
                   int32_t device_type);

}  // namespace treadle

#endif  // TREADLE_CORE_ORDER_H_
