#include "core/registry.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/sized.h"
#include "core/text.h"

namespace treadle {
namespace {

std::string FindOwnFolder() {
  Dl_info info{};
  if (dladdr(reinterpret_cast<void*>(&FindOwnFolder), &info) == 0) return ".";
  const std::string path = info.dli_fname;
  const size_t slash = path.rfind('/');
  const std::string folder =
      slash == std::string::npos ? "." : path.substr(0, slash + 1);
  const std::unique_ptr<char, void (*)(void*)> absolute(
      realpath(folder.c_str(), nullptr), std::free);
  return absolute != nullptr ? absolute.get() : folder;
}

// Found as the library loads, since its path may be relative.
const std::string* const kOwnFolder = new std::string(FindOwnFolder());

// A library is never closed: its providers may be running on other threads.
treadle_status Open(const char* path, const treadle_plugin** plugin) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return treadle_fail(TREADLE_INVALID_ARGUMENT, "cannot load %s: %s", path,
                        dlerror());
  }
  auto* entry = reinterpret_cast<decltype(&treadle_plugin_entry)>(
      dlsym(library, "treadle_plugin_entry"));
  if (entry == nullptr) {
    return treadle_fail(
        TREADLE_INVALID_ARGUMENT,
        "%s is no plugin: it does not export treadle_plugin_entry", path);
  }
  *plugin = entry();
  return TREADLE_OK;
}

bool IsName(const char* text) {
  return text != nullptr && *text != '\0' &&
         std::string_view(text).find_first_not_of(
             "abcdefghijklmnopqrstuvwxyz0123456789_") == std::string_view::npos;
}

std::string VendorOf(const treadle_provider& provider) {
  return provider.vendor != nullptr ? provider.vendor : "";
}

Identity IdentityOf(const treadle_provider& provider) {
  return {provider.name, VendorOf(provider), provider.kind,
          provider.device_type, ""};
}

bool SameName(const Identity& a, const Identity& b) {
  return a.name == b.name && a.device_type == b.device_type;
}

}  // namespace

Registry& Registry::Get() {
  static auto* const registry = new Registry;
  return *registry;
}

// Listed so that a policy can name them, and `explain` can say that they were
// not built. Within a kind, this is the default order.
Registry::Registry()
    : identities_{
          {"native", "", TREADLE_KIND_NATIVE, TREADLE_DEVICE_CPU,
           "WITH_CPU=ON"},
          {"onednn", "intel", TREADLE_KIND_VENDOR, TREADLE_DEVICE_CPU,
           "oneDNN's headers"},
          {"reference", "", TREADLE_KIND_REFERENCE, TREADLE_DEVICE_CPU,
           "WITH_CPU=ON"},
          {"hopper", "", TREADLE_KIND_NATIVE, TREADLE_DEVICE_CUDA,
           "WITH_NVIDIA=ON and 90 among CMAKE_CUDA_ARCHITECTURES",
           /*is_shortcut=*/true},
          {"native", "", TREADLE_KIND_NATIVE, TREADLE_DEVICE_CUDA,
           "WITH_NVIDIA=ON"},
          {"cublas", "nvidia", TREADLE_KIND_VENDOR, TREADLE_DEVICE_CUDA,
           "WITH_NVIDIA=ON"},
          {"ninetoothed", "", TREADLE_KIND_GENERATED, TREADLE_DEVICE_CUDA,
           "WITH_NVIDIA=ON and WITH_NINETOOTHED=ON"},
          {"native", "", TREADLE_KIND_NATIVE, TREADLE_DEVICE_ASCEND,
           "WITH_ASCEND=ON and BUILD_ASCEND_CUSTOM=ON"},
          {"aclnn", "ascend", TREADLE_KIND_VENDOR, TREADLE_DEVICE_ASCEND,
           "WITH_ASCEND=ON"},
          {"aclnn_cache", "ascend", TREADLE_KIND_VENDOR, TREADLE_DEVICE_ASCEND,
           "WITH_ASCEND=ON"},
          {"atb", "ascend", TREADLE_KIND_VENDOR, TREADLE_DEVICE_ASCEND,
           "WITH_ASCEND=ON and ATB's headers"},
          {"ninetoothed", "", TREADLE_KIND_GENERATED, TREADLE_DEVICE_ASCEND,
           "WITH_ASCEND=ON and WITH_NINETOOTHED=ON"},
      } {}

const Backend& Registry::BackendOf(int32_t device_type) {
  Backend& backend = backends_[device_type];
  if (backend.tried) return backend;
  backend.tried = true;
  const std::string name = treadle_device_type_name(device_type);
  const std::string path = *kOwnFolder + "/libtreadle_" + name + ".so";
  backend.built = access(path.c_str(), F_OK) == 0;
  if (!backend.built) {
    backend.problem = "the " + name + " back end was not built";
    return backend;
  }
  const treadle_plugin* plugin = nullptr;
  if (Open(path.c_str(), &plugin) == TREADLE_OK &&
      Add(plugin, path.c_str(), true) == TREADLE_OK) {
    backend.api = plugin->device;
    if (backend.api->count(&backend.device_count) == TREADLE_OK) return backend;
  }
  backend.device_count = 0;
  backend.problem = treadle_last_error();
  return backend;
}

treadle_status Registry::CheckProvider(
    const treadle_provider& provider, const char* origin,
    const std::vector<treadle_provider>& earlier) const {
  const auto refuse = [&](const char* problem) {
    return treadle_fail(TREADLE_INVALID_ARGUMENT,
                        "%s: the provider '%.100s' of '%.100s' %s", origin,
                        provider.name != nullptr ? provider.name : "",
                        provider.op != nullptr ? provider.op : "", problem);
  };
  const treadle_operator* op = treadle_operator_find(provider.op);
  if (op == nullptr) {
    return treadle_fail(TREADLE_INVALID_ARGUMENT, "%s: %s", origin,
                        treadle_last_error());
  }
  if (!IsName(provider.name))
    return refuse("needs a name of lower-case letters, digits and underscores");
  if (treadle_kind_name(provider.kind) == nullptr)
    return refuse("has an unknown kind");
  if (provider.kind == TREADLE_KIND_VENDOR ? !IsName(provider.vendor)
                                           : provider.vendor != nullptr) {
    return refuse(
        "must name its vendor, in lower case, exactly if its kind is vendor");
  }
  if (provider.device_type < 0 || provider.device_type >= kDeviceTypes)
    return refuse("has an unknown type of device");
  if (provider.accepts == nullptr || provider.run == nullptr)
    return refuse("lacks `accepts` or `run`");
  if (provider.args_size < sizeof(size_t))
    return refuse("does not set args_size");
  if (provider.args_size > op->args_size)
    return refuse("was compiled against a newer Treadle");

  const Identity identity = IdentityOf(provider);
  const auto clashes = [&](const Identity& other) {
    return SameName(identity, other) &&
           (identity.kind != other.kind || identity.vendor != other.vendor);
  };
  const auto repeats = [&](const treadle_provider& other) {
    return std::string_view(other.op) == provider.op &&
           SameName(identity, IdentityOf(other));
  };
  if (std::any_of(identities_.begin(), identities_.end(), clashes) ||
      std::any_of(earlier.begin(), earlier.end(), [&](const auto& other) {
        return clashes(IdentityOf(other));
      })) {
    return refuse("has the name of a provider of another kind or vendor");
  }
  if (std::any_of(earlier.begin(), earlier.end(), repeats) ||
      std::any_of(entries_.begin(), entries_.end(), [&](const Entry& entry) {
        return repeats(entry.provider);
      })) {
    return refuse("exists already");
  }
  return TREADLE_OK;
}

treadle_status Registry::Add(const treadle_plugin* given, const char* origin,
                             bool is_backend) {
  if (given == nullptr) return FailForNull(origin, "the plugin");
  if (std::find(plugins_.begin(), plugins_.end(), given) != plugins_.end())
    return TREADLE_OK;
  if (given->abi_version != TREADLE_PLUGIN_ABI_VERSION) {
    return treadle_fail(TREADLE_INVALID_ARGUMENT,
                        "%s: the plugin's ABI version is %" PRId64
                        ", expected %d",
                        origin, given->abi_version, TREADLE_PLUGIN_ABI_VERSION);
  }
  treadle_plugin plugin;
  TREADLE_RETURN_IF_ERROR(ReadSized(origin, "the plugin", given, &plugin));
  if (is_backend && plugin.device == nullptr)
    return FailForNull(origin, "the device table");
  std::vector<treadle_provider> providers;
  for (size_t i = 0; i < plugin.provider_count; ++i) {
    if (plugin.providers == nullptr || plugin.providers[i] == nullptr)
      return FailForNull(origin, "a provider");
    treadle_provider provider;
    TREADLE_RETURN_IF_ERROR(
        ReadSized(origin, "a provider", plugin.providers[i], &provider));
    TREADLE_RETURN_IF_ERROR(CheckProvider(provider, origin, providers));
    // A back end that loads later would otherwise be the one to fail.
    const auto is_ours = [&](const Identity& known) {
      return !known.needs.empty() && SameName(known, IdentityOf(provider));
    };
    if (!is_backend &&
        std::any_of(identities_.begin(), identities_.end(), is_ours)) {
      return treadle_fail(
          TREADLE_INVALID_ARGUMENT,
          "%s: the provider '%s' exists already, as one of Treadle's own",
          origin, provider.name);
    }
    providers.push_back(provider);
  }
  for (const treadle_provider& provider : providers) {
    Entry& entry = entries_.emplace_back();
    entry.provider = provider;
    entry.op = treadle_operator_find(provider.op);
    entry.from_backend = is_backend;
    const Identity identity = IdentityOf(provider);
    if (std::none_of(
            identities_.begin(), identities_.end(),
            [&](const Identity& known) { return SameName(known, identity); })) {
      identities_.push_back(identity);
    }
  }
  plugins_.push_back(given);
  return TREADLE_OK;
}

treadle_status Registry::AddPlugin(const treadle_plugin* plugin,
                                   const char* origin) {
  const size_t before = entries_.size();
  TREADLE_RETURN_IF_ERROR(Add(plugin, origin, false));
  if (entries_.size() != before && on_new_providers != nullptr)
    on_new_providers();
  return TREADLE_OK;
}

treadle_status Registry::LoadPlugin(const char* path) {
  const treadle_plugin* plugin = nullptr;
  TREADLE_RETURN_IF_ERROR(Open(path, &plugin));
  return AddPlugin(plugin, path);
}

treadle_status Registry::LoadPluginsOfEnvironment() {
  if (!environment_read_) {
    environment_read_ = true;
    const char* paths = std::getenv("TREADLE_PLUGINS");
    for (const std::string& path : Split(paths != nullptr ? paths : "", ':')) {
      if (!path.empty() && LoadPlugin(path.c_str()) != TREADLE_OK) {
        environment_error_ = treadle_last_error();
        break;
      }
    }
  }
  if (environment_error_.empty()) return TREADLE_OK;
  return treadle_fail(TREADLE_INVALID_ARGUMENT, "TREADLE_PLUGINS: %s",
                      environment_error_.c_str());
}

}  // namespace treadle

treadle_status treadle_load_plugin(const char* path) {
  if (path == nullptr) return treadle::FailForNull(__func__, "path");
  if (*path == '\0') {
    return treadle_fail(TREADLE_INVALID_ARGUMENT,
                        "cannot load a plugin: its path is empty");
  }
  return treadle::Guarded([&] {
    treadle::Registry& registry = treadle::Registry::Get();
    const std::lock_guard lock(registry.mutex);
    return registry.LoadPlugin(path);
  });
}

treadle_status treadle_add_plugin(const treadle_plugin* plugin) {
  return treadle::Guarded([&] {
    treadle::Registry& registry = treadle::Registry::Get();
    const std::lock_guard lock(registry.mutex);
    return registry.AddPlugin(plugin, "treadle_add_plugin");
  });
}
