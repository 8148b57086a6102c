#include "backends/ascend/library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

namespace treadle::ascend {
namespace {

std::string ModuleFolder() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&ModuleFolder), &info);
  const std::string path = info.dli_fname != nullptr ? info.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1);
}

std::string Locate(const std::string& file_name) {
  std::string path = ModuleFolder() + file_name;
  if (access(path.c_str(), F_OK) == 0) return path;
  if (const char* home = std::getenv("ASCEND_HOME_PATH")) {
    path = std::string(home) + "/lib64/" + file_name;
    if (access(path.c_str(), F_OK) == 0) return path;
  }
  return file_name;
}

}  // namespace

Library::Library(const std::string& file_name) : file_name_(file_name) {
  // A second copy of the runtime would not know the framework's streams.
  handle_ = dlopen(file_name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle_ == nullptr)
    handle_ = dlopen(Locate(file_name).c_str(), RTLD_LAZY);
  if (handle_ == nullptr) {
    error_ = std::string(dlerror()) + " (has CANN's set_env.sh been sourced?)";
  }
}

void* Library::Find(const char* symbol) const {
  return handle_ != nullptr ? dlsym(handle_, symbol) : nullptr;
}

}  // namespace treadle::ascend
