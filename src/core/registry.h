// The providers that back ends and plugins have added.
#ifndef TREADLE_CORE_REGISTRY_H_
#define TREADLE_CORE_REGISTRY_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "core/operator.h"

namespace treadle {

inline constexpr int kDeviceTypes = 3;

// A provider's name on one type of device, built or not.
struct Identity {
  std::string name;
  std::string vendor;
  int64_t kind = TREADLE_KIND_NATIVE;
  int64_t device_type = TREADLE_DEVICE_CPU;
  std::string needs;  // What building it takes.
  // It is a faster way through some calls of `native`. Unless a policy names
  // it, it is passed over where it is not tuned.
  bool is_shortcut = false;
};

// One operator of one provider. Entries are never moved or removed.
struct Entry {
  treadle_provider provider;
  const treadle_operator* op = nullptr;
  bool from_backend = false;
  mutable std::atomic<uint64_t> calls = 0;
};

struct Backend {
  bool tried = false;
  bool built = false;
  const treadle_device_api* api = nullptr;
  int32_t device_count = 0;
  std::string problem;  // Empty if it has a usable device.
};

// Calls never consult this: they go through a policy's tables. Hold `mutex` to
// use it; it is recursive because a plugin may call us while it loads.
class Registry {
 public:
  static Registry& Get();

  // Loads the module at the first call.
  const Backend& BackendOf(int32_t device_type);
  treadle_status LoadPlugin(const char* path);
  treadle_status AddPlugin(const treadle_plugin* plugin, const char* origin);
  // Loads TREADLE_PLUGINS once, and repeats its failure ever after.
  treadle_status LoadPluginsOfEnvironment();

  const std::vector<Identity>& identities() const { return identities_; }
  const std::deque<Entry>& entries() const { return entries_; }

  std::recursive_mutex mutex;
  // Called after a plugin has added providers.
  void (*on_new_providers)() = nullptr;

 private:
  Registry();
  treadle_status Add(const treadle_plugin* given, const char* origin,
                     bool is_backend);
  treadle_status CheckProvider(
      const treadle_provider& provider, const char* origin,
      const std::vector<treadle_provider>& earlier) const;

  Backend backends_[kDeviceTypes];
  std::vector<Identity> identities_;
  std::deque<Entry> entries_;
  std::vector<const treadle_plugin*> plugins_;
  bool environment_read_ = false;
  std::string environment_error_;
};

treadle_status CheckDeviceType(const char* function, int32_t device_type);

}  // namespace treadle

#endif  // TREADLE_CORE_REGISTRY_H_
