// The entry point of a back end's module.
#include <deque>
#include <vector>

#include "backends/common/provider.h"

namespace treadle {
namespace {

struct Table {
  std::deque<treadle_provider> providers;  // A deque keeps their addresses.
  std::vector<const treadle_provider*> pointers;
};

// Never destroyed: a call may still be running when the process exits.
Table& ModuleTable() {
  static auto* const table = new Table;
  return *table;
}

}  // namespace

void AddProvider(const treadle_provider& provider) {
  Table& table = ModuleTable();
  treadle_provider& added = table.providers.emplace_back(provider);
  added.device_type = TREADLE_MODULE_DEVICE;
  table.pointers.push_back(&added);
}

}  // namespace treadle

const treadle_plugin* treadle_plugin_entry() {
  static const treadle_plugin kPlugin{
      .provider_count = treadle::ModuleTable().pointers.size(),
      .providers = treadle::ModuleTable().pointers.data(),
      .device = &treadle::DeviceApi()};
  return &kPlugin;
}
