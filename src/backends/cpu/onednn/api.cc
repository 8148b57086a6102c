#include "backends/cpu/onednn/api.h"

#include <dlfcn.h>

namespace treadle::cpu::onednn {
namespace {

Api Load() {
  Api api;
  const std::string name = "libdnnl.so." + std::to_string(DNNL_VERSION_MAJOR);
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    const std::string reason = dlerror();
    library = dlopen((TREADLE_ONEDNN_FOLDER "/" + name).c_str(),
                     RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) return {.error = "cannot load oneDNN: " + reason};
  }
  const auto find = [&](const char* symbol) {
    void* address = dlsym(library, symbol);
    if (address == nullptr) api.error = name + " lacks " + symbol;
    return address;
  };
#define TREADLE_DNNL_FIND(member) \
  api.member = reinterpret_cast<decltype(api.member)>(find("dnnl_" #member));
  TREADLE_DNNL_FUNCTIONS(TREADLE_DNNL_FIND)
#undef TREADLE_DNNL_FIND
  if (api.error.empty() &&
      api.engine_create(&api.engine, dnnl_cpu, 0) != dnnl_success) {
    api.error = "oneDNN cannot create a CPU engine";
  }
  return api;
}

}  // namespace

const Api& Dnnl() {
  // Never destroyed: a call may still be running when the process exits.
  static const Api* const kApi = new Api(Load());
  return *kApi;
}

}  // namespace treadle::cpu::onednn
