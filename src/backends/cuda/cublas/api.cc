#include "backends/cuda/cublas/api.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <filesystem>
#include <map>
#include <mutex>

#include "treadle/plugin.h"

namespace treadle::cuda::cublas {
namespace {

// By name first, which finds a copy that the process already has; then where
// NVIDIA's wheels lie beside ours.
void* Open(const std::string& name) {
  if (void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL))
    return library;
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&Open), &self) == 0) return nullptr;
  const auto wheels =
      std::filesystem::path(self.dli_fname).parent_path() / "../../nvidia";
  for (const std::string& wheel :
       {"cu" + std::to_string(CUBLAS_VER_MAJOR), std::string("cublas")}) {
    if (void* library = dlopen((wheels / wheel / "lib" / name).c_str(),
                               RTLD_NOW | RTLD_LOCAL))
      return library;
  }
  return nullptr;
}

Api Load() {
  Api api;
  const std::string name = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
  void* library = Open(name);
  if (library == nullptr) {
    api.missing =
        name + " is neither on the library path nor in the wheel nvidia-cublas";
    return api;
  }
  const auto find = [&]<typename Function>(const char* symbol,
                                           Function* function) {
    *function = reinterpret_cast<Function>(dlsym(library, symbol));
    if (*function == nullptr) api.missing = name + " lacks " + symbol;
  };
#define TREADLE_FIND(function) find("cublasLt" #function, &api.function);
  TREADLE_CUBLAS_FUNCTIONS(TREADLE_FIND)
#undef TREADLE_FIND
  return api;
}

}  // namespace

const Api& Lt() {
  static const auto* const api = new Api(Load());
  return *api;
}

treadle_status Check(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return TREADLE_OK;
  return treadle_fail(TREADLE_DEVICE_ERROR, "%s: %s", what,
                      Lt().GetStatusString(status));
}

treadle_status HandleOf(int device_index, cublasLtHandle_t* handle) {
  static std::mutex mutex;
  static auto* const handles = new std::map<int, cublasLtHandle_t>();
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& kept = (*handles)[device_index];
  if (kept == nullptr) {
    // Creating one allocates, which would otherwise end a graph's capture.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const cublasStatus_t status = Lt().Create(&kept);
    cudaThreadExchangeStreamCaptureMode(&mode);
    if (status != CUBLAS_STATUS_SUCCESS) kept = nullptr;
    TREADLE_RETURN_IF_ERROR(Check(status, "cublasLtCreate"));
  }
  *handle = kept;
  return TREADLE_OK;
}

}  // namespace treadle::cuda::cublas
