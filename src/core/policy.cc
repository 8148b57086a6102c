#include "core/policy.h"

#include <deque>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "core/sized.h"

namespace treadle {
namespace {

// Guarded by the registry's lock.
struct Store {
  std::deque<treadle_policy> policies;
  std::deque<DeviceTable> tables;
};

Store& TheStore() {
  static auto* const store = new Store;
  return *store;
}

std::atomic<const treadle_policy*> process_policy = nullptr;
std::atomic<const treadle_policy*> environment_policy = nullptr;
thread_local const treadle_policy* thread_policy = nullptr;

// The next call then compiles them anew.
void ForgetCompiledPolicies() {
  for (const treadle_policy& policy : TheStore().policies) {
    for (auto& table : policy.tables) table.store(nullptr);
  }
}

const DeviceTable* Compile(const treadle_policy& policy, int32_t device_type) {
  Registry::Get().on_new_providers = ForgetCompiledPolicies;
  DeviceTable table;
  table.device_count = Registry::Get().BackendOf(device_type).device_count;
  for (const treadle_operator* op : Operators())
    table.orders.push_back(CompileOrder(policy.rules, *op, device_type));
  const DeviceTable* stored = &TheStore().tables.emplace_back(std::move(table));
  policy.tables[device_type].store(stored, std::memory_order_release);
  return stored;
}

const treadle_policy* Intern(Rules rules) {
  std::deque<treadle_policy>& policies = TheStore().policies;
  for (const treadle_policy& policy : policies) {
    if (policy.rules == rules) return &policy;
  }
  Rules relaxed = rules;
  relaxed.batch_invariant = false;
  const treadle_policy* const for_gradients =
      rules.batch_invariant ? Intern(std::move(relaxed)) : nullptr;
  treadle_policy& added = policies.emplace_back();
  if (for_gradients != nullptr) added.for_gradients = for_gradients;
  added.rules = std::move(rules);
  // Compiled now for the devices in use, so that their calls never have to.
  for (int32_t type = 0; type < kDeviceTypes; ++type) {
    for (const treadle_policy& other : policies) {
      if (other.tables[type].load(std::memory_order_relaxed) == nullptr)
        continue;
      Compile(added, type);
      break;
    }
  }
  return &added;
}

// Null until the environment's has been read.
const treadle_policy* InForce() {
  if (thread_policy != nullptr) return thread_policy;
  const treadle_policy* const policy =
      process_policy.load(std::memory_order_acquire);
  return policy != nullptr ? policy
                           : environment_policy.load(std::memory_order_acquire);
}

// Replaces a null policy by the environment's. Needs the registry's lock.
treadle_status ReadEnvironment(const treadle_policy** policy) {
  Registry& registry = Registry::Get();
  TREADLE_RETURN_IF_ERROR(registry.LoadPluginsOfEnvironment());
  if (*policy == nullptr) *policy = environment_policy.load();
  if (*policy != nullptr) return TREADLE_OK;
  Rules rules;
  TREADLE_RETURN_IF_ERROR(
      ParseRulesOfEnvironment(registry.identities(), &rules));
  *policy = Intern(std::move(rules));
  environment_policy.store(*policy);
  return TREADLE_OK;
}

treadle_status ResolveFirstUse(int32_t device_type,
                               const treadle_policy** policy,
                               const DeviceTable** table) {
  const std::lock_guard lock(Registry::Get().mutex);
  TREADLE_RETURN_IF_ERROR(ReadEnvironment(policy));
  *table = (*policy)->tables[device_type].load();
  if (*table == nullptr) *table = Compile(**policy, device_type);
  return TREADLE_OK;
}

}  // namespace

treadle_status ResolvePolicy(int32_t device_type, const treadle_policy** policy,
                             const DeviceTable** table) {
  if (*policy == nullptr) *policy = InForce();
  if (*policy != nullptr) {
    *table = (*policy)->tables[device_type].load(std::memory_order_acquire);
    if (*table != nullptr) return TREADLE_OK;
  }
  return ResolveFirstUse(device_type, policy, table);
}

}  // namespace treadle

treadle_status treadle_policy_get(const treadle_policy_options* options,
                                  const treadle_policy** policy) {
  if (options == nullptr) return treadle::FailForNull(__func__, "options");
  if (policy == nullptr) return treadle::FailForNull(__func__, "policy");
  return treadle::Guarded([&] {
    treadle_policy_options copy;
    TREADLE_RETURN_IF_ERROR(treadle::ReadSized("treadle_policy_get",
                                               "the options", options, &copy));
    treadle::Registry& registry = treadle::Registry::Get();
    const std::lock_guard lock(registry.mutex);
    TREADLE_RETURN_IF_ERROR(registry.LoadPluginsOfEnvironment());
    treadle::Rules rules;
    TREADLE_RETURN_IF_ERROR(
        treadle::ParseRules(copy, registry.identities(), &rules));
    *policy = treadle::Intern(std::move(rules));
    return TREADLE_OK;
  });
}

void treadle_set_policy(const treadle_policy* policy) {
  treadle::process_policy.store(policy, std::memory_order_release);
}

const treadle_policy* treadle_set_thread_policy(const treadle_policy* policy) {
  return std::exchange(treadle::thread_policy, policy);
}

const treadle_policy* treadle_thread_policy() { return treadle::thread_policy; }

const treadle_policy* treadle_policy_for_gradients(
    const treadle_policy* policy) {
  return policy != nullptr ? policy->for_gradients : nullptr;
}

treadle_status treadle_policy_in_force(const treadle_policy** policy) {
  if (policy == nullptr) return treadle::FailForNull(__func__, "policy");
  *policy = treadle::InForce();
  if (*policy != nullptr) return TREADLE_OK;
  return treadle::Guarded([&] {
    const std::lock_guard lock(treadle::Registry::Get().mutex);
    return treadle::ReadEnvironment(policy);
  });
}
