// A device for the generated launchers, which hands each launch to Python.
#include <vector>

#include "backends/common/generated/device.h"
#include "backends/common/provider.h"

extern "C" {
TREADLE_API void (*on_launch)(const char* variant, const void* values,
                              int64_t programs) = nullptr;
TREADLE_API int chip_architecture = 0;
}

namespace treadle {
namespace {

std::vector<const treadle_provider*>& Providers() {
  static std::vector<const treadle_provider*> providers;
  return providers;
}

}  // namespace

void AddProvider(const treadle_provider& provider) {
  Providers().push_back(new treadle_provider(provider));
}

namespace generated {

const char* DeviceUnavailable() { return nullptr; }

bool RunsOn(int architecture, int32_t /*device_index*/) {
  return architecture == chip_architecture;
}

// So few that most calls take several launches.
int64_t MaxPrograms() { return 4; }

treadle_status Launch(const Context& /*context*/, int32_t /*device_index*/,
                      const Variant& variant, std::span<Value> values,
                      int64_t programs) {
  on_launch(variant.name, values.data(), programs);
  return TREADLE_OK;
}

}  // namespace generated
}  // namespace treadle

const treadle_plugin* treadle_plugin_entry() {
  static const treadle_plugin kPlugin{
      .provider_count = treadle::Providers().size(),
      .providers = treadle::Providers().data()};
  return &kPlugin;
}
