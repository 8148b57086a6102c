#include "core/order.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "core/text.h"

namespace treadle {
namespace {

int64_t DefaultRank(const Identity& identity) {
  // The native Ascend kernels have never run on an NPU; the vendor's have.
  const bool leads = identity.device_type == TREADLE_DEVICE_ASCEND &&
                     identity.kind == TREADLE_KIND_VENDOR;
  return leads ? -1 : identity.kind;
}

// What is known of a provider before the policy has its say.
Candidate Find(const Identity& identity, const treadle_operator& op,
               const Backend& backend) {
  const Entry* found = nullptr;
  std::vector<std::string> other_ops;
  for (const Entry& entry : Registry::Get().entries()) {
    if (entry.provider.device_type != identity.device_type ||
        identity.name != entry.provider.name)
      continue;
    if (entry.op == &op) found = &entry;
    other_ops.emplace_back(entry.op->name);
  }
  const auto ruled_out = [&](treadle_verdict verdict, std::string reason) {
    return Candidate{identity, nullptr, verdict, std::move(reason), "", false};
  };
  if (other_ops.empty()) {
    return backend.built && backend.api == nullptr
               ? ruled_out(TREADLE_VERDICT_UNAVAILABLE, backend.problem)
               : ruled_out(TREADLE_VERDICT_NOT_BUILT,
                           "building it takes " + identity.needs);
  }
  if (found == nullptr) {
    std::string reason = std::string("it does not implement ") + op.name;
    std::sort(other_ops.begin(), other_ops.end());
    if (other_ops.size() <= 4) reason += ", only " + Join(other_ops);
    return ruled_out(TREADLE_VERDICT_NOT_IMPLEMENTED, reason);
  }
  if (found->from_backend && !backend.problem.empty())
    return ruled_out(TREADLE_VERDICT_UNAVAILABLE, backend.problem);
  const char* missing = found->provider.unavailable != nullptr
                            ? found->provider.unavailable()
                            : nullptr;
  if (missing != nullptr)
    return ruled_out(TREADLE_VERDICT_UNAVAILABLE, missing);
  return {identity, found, TREADLE_VERDICT_AVAILABLE, "", "", false};
}

// Empty if no rule excludes the vendor.
std::string VendorRuleAgainst(const Rules& rules, const std::string& vendor) {
  if (vendor.empty()) return "";
  if (Contains(rules.deny_vendors, vendor))
    return "deny_vendors names " + vendor;
  if (!rules.allow_vendors.empty() && !Contains(rules.allow_vendors, vendor)) {
    return "allow_vendors=" + Join(rules.allow_vendors, ",") +
           " does not name " + vendor;
  }
  return "";
}

void MoveToFront(const std::vector<std::string>& tokens,
                 const std::string& rule, Order& order) {
  auto placed = order.begin();
  for (const std::string& token : tokens) {
    const auto end = std::stable_partition(
        placed, order.end(),
        [&](const Candidate& c) { return Matches(token, c.identity); });
    for (; placed != end; ++placed) placed->placed_by = rule;
  }
}

// A provider that cannot run is still the first choice if the user asked for
// it: by this operator's own list or, where it has the operator, by `prefer`.
void MarkFirstChoice(bool has_own_list, Order& order) {
  const auto usable = [](const Candidate& c) {
    return c.verdict == TREADLE_VERDICT_AVAILABLE;
  };
  for (Candidate& candidate : order) {
    if (candidate.identity.is_shortcut && candidate.placed_by.empty()) continue;
    const bool asked_for =
        !candidate.placed_by.empty() &&
        (candidate.verdict == TREADLE_VERDICT_UNAVAILABLE ||
         (has_own_list && candidate.verdict == TREADLE_VERDICT_NOT_BUILT));
    // A kind stands for any of its providers that can run.
    const bool has_stand_in =
        std::any_of(order.begin(), order.end(), [&](const Candidate& other) {
          return usable(other) && !other.placed_by.empty() &&
                 other.identity.kind == candidate.identity.kind;
        });
    if (usable(candidate) || (asked_for && !has_stand_in)) {
      candidate.must_accept = true;
      return;
    }
  }
}

}  // namespace

Order CompileOrder(const Rules& rules, const treadle_operator& op,
                   int32_t device_type) {
  Registry& registry = Registry::Get();
  const Backend& backend = registry.BackendOf(device_type);
  Order order;
  for (const Identity& identity : registry.identities()) {
    if (identity.device_type == device_type)
      order.push_back(Find(identity, op, backend));
  }
  std::stable_sort(order.begin(), order.end(),
                   [](const Candidate& a, const Candidate& b) {
                     return DefaultRank(a.identity) < DefaultRank(b.identity);
                   });

  const auto own_list = rules.per_op.find(op.name);
  const bool has_own_list = own_list != rules.per_op.end();
  std::string own_rule;
  if (has_own_list) {
    own_rule =
        std::string("per_op ") + op.name + "=" + Join(own_list->second, "|");
    MoveToFront(own_list->second, own_rule, order);
  } else if (!rules.prefer.empty()) {
    MoveToFront({rules.prefer}, "prefer=" + rules.prefer, order);
  }
  for (Candidate& candidate : order) {
    std::string denial = VendorRuleAgainst(rules, candidate.identity.vendor);
    if (denial.empty() && has_own_list && candidate.placed_by.empty())
      denial = own_rule + " does not list it";
    if (denial.empty() && candidate.entry != nullptr &&
        BreaksInvariance(rules, *candidate.entry))
      denial = kNoPromise;
    if (denial.empty()) continue;
    candidate.placed_by.clear();
    if (candidate.entry != nullptr) {
      candidate.verdict = TREADLE_VERDICT_DENIED;
      candidate.reason = std::move(denial);
    }
  }
  for (Candidate& candidate : order) {
    const std::string& name = candidate.identity.name;
    const bool is_named =
        has_own_list ? Contains(own_list->second, name) : rules.prefer == name;
    if (candidate.identity.is_shortcut && !is_named)
      candidate.placed_by.clear();
  }
  if (rules.strict) MarkFirstChoice(has_own_list, order);
  return order;
}

}  // namespace treadle
