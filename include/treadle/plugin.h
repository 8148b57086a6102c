// Adds providers from a shared library. Treadle's own back ends are plugins
// too.
#ifndef TREADLE_PLUGIN_H_
#define TREADLE_PLUGIN_H_

#include "treadle/base.h"
#include "treadle/policy.h"

#ifdef __cplusplus
extern "C" {
#endif

// Changes only if these tables change other than by growing.
enum { TREADLE_PLUGIN_ABI_VERSION = 1 };

enum treadle_fit {
  TREADLE_FIT_NO = 0,
  TREADLE_FIT_SLOW = 1,  // By default it runs only if no provider is tuned.
  TREADLE_FIT_TUNED = 2
};

// A provider's answer to a valid call.
typedef struct treadle_acceptance {
  TREADLE_SIZED(treadle_acceptance);
  int64_t fit TREADLE_DEFAULT(TREADLE_FIT_NO);
  size_t workspace_size TREADLE_DEFAULT(0);
  // Why it refuses or is slow. The text must outlive the call. Start it with
  // "error: " if a library failed: the self-test then fails instead of
  // skipping.
  const char* reason TREADLE_DEFAULT(nullptr);
} treadle_acceptance;

// One operator on one type of device. Both functions get checked arguments and
// a context that is never null, and may be called from many threads at once.
// A call whose outputs are all empty never reaches `run`.
typedef struct treadle_provider {
  TREADLE_SIZED(treadle_provider);
  const char* op TREADLE_DEFAULT(nullptr);
  // Lower-case letters, digits and underscores, as is the vendor.
  const char* name TREADLE_DEFAULT(nullptr);
  // Null unless the kind is TREADLE_KIND_VENDOR.
  const char* vendor TREADLE_DEFAULT(nullptr);
  int64_t kind TREADLE_DEFAULT(TREADLE_KIND_NATIVE);
  int64_t device_type TREADLE_DEFAULT(TREADLE_DEVICE_CPU);
  // sizeof(treadle_<op>_args) as the provider was compiled. It is skipped when
  // a later member is set.
  size_t args_size TREADLE_DEFAULT(0);
  // Optional. Returns null, or lasting text on what is missing.
  const char* (*unavailable)(void)TREADLE_DEFAULT(nullptr);
  // Must not touch the tensors' contents.
  void (*accepts)(const treadle_context* context, const void* args,
                  treadle_acceptance* answer) TREADLE_DEFAULT(nullptr);
  // The workspace has the size asked for, and is aligned to 256 bytes.
  treadle_status (*run)(const treadle_context* context, const void* args)
      TREADLE_DEFAULT(nullptr);
  // A promise: under such a policy, it gives a token the same bits in any batch
  // or refuses. Nor may its answer then depend on the batch.
  TREADLE_FLAG(is_batch_invariant);
} treadle_provider;

// What a back end gives to the functions of treadle/device.h.
typedef struct treadle_device_api {
  TREADLE_SIZED(treadle_device_api);
  // Fails, with the reason, if there is no usable device.
  treadle_status (*count)(int32_t* count) TREADLE_DEFAULT(nullptr);
  treadle_status (*describe)(int32_t index, char* text, size_t capacity)
      TREADLE_DEFAULT(nullptr);
  treadle_status (*allocate)(int32_t index, size_t bytes, void** data)
      TREADLE_DEFAULT(nullptr);
  treadle_status (*release)(int32_t index, void* data) TREADLE_DEFAULT(nullptr);
  treadle_status (*upload)(int32_t index, void* device, const void* host,
                           size_t bytes) TREADLE_DEFAULT(nullptr);
  treadle_status (*download)(int32_t index, void* host, const void* device,
                             size_t bytes) TREADLE_DEFAULT(nullptr);
  treadle_status (*synchronize)(int32_t index) TREADLE_DEFAULT(nullptr);
  // Null where the device has no streams.
  treadle_status (*create_stream)(int32_t index, void** stream)
      TREADLE_DEFAULT(nullptr);
  treadle_status (*destroy_stream)(int32_t index, void* stream)
      TREADLE_DEFAULT(nullptr);
  treadle_status (*synchronize_stream)(int32_t index, void* stream)
      TREADLE_DEFAULT(nullptr);
  // Null where it has no graphs.
  treadle_status (*begin_graph)(int32_t index, void* stream)
      TREADLE_DEFAULT(nullptr);
  treadle_status (*end_graph)(int32_t index, void* stream, void** graph)
      TREADLE_DEFAULT(nullptr);
  treadle_status (*launch_graph)(int32_t index, void* graph, void* stream)
      TREADLE_DEFAULT(nullptr);
  treadle_status (*destroy_graph)(int32_t index, void* graph)
      TREADLE_DEFAULT(nullptr);
} treadle_device_api;

// All that it points to must last as long as the process.
typedef struct treadle_plugin {
  TREADLE_SIZED(treadle_plugin);
  int64_t abi_version TREADLE_DEFAULT(TREADLE_PLUGIN_ABI_VERSION);
  size_t provider_count TREADLE_DEFAULT(0);
  const treadle_provider* const* providers TREADLE_DEFAULT(nullptr);
  // Null, except in Treadle's own back ends.
  const treadle_device_api* device TREADLE_DEFAULT(nullptr);
} treadle_plugin;
#define TREADLE_INIT_treadle_plugin \
  TREADLE_NONZERO(.abi_version = TREADLE_PLUGIN_ABI_VERSION)

// The one function that a plugin defines.
TREADLE_API const treadle_plugin* treadle_plugin_entry(void);

// Adds all of a plugin's providers, or none. Adding it again does nothing.
TREADLE_API treadle_status treadle_load_plugin(const char* path);
TREADLE_API treadle_status treadle_add_plugin(const treadle_plugin* plugin);

// Sets this thread's last error from a printf format, and returns `status`.
TREADLE_API treadle_status treadle_fail(treadle_status status,
                                        const char* format, ...)
    __attribute__((format(printf, 2, 3)));

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_PLUGIN_H_
