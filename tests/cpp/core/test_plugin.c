// A plugin whose argmax answers 42, built for this ABI version or a later one.
#include "treadle/treadle.h"

#ifndef VERSIONS_AHEAD
#define VERSIONS_AHEAD 0
#endif

static void Accepts(const treadle_context* context, const void* args,
                    treadle_acceptance* answer) {
  (void)context;
  (void)args;
  answer->fit = TREADLE_FIT_TUNED;
}

static treadle_status Run(const treadle_context* context, const void* args) {
  (void)context;
  *(int64_t*)((const treadle_argmax_args*)args)->out->data = 42;
  return TREADLE_OK;
}

const treadle_plugin* treadle_plugin_entry(void) {
  static const treadle_provider provider = {
      .struct_size = sizeof(treadle_provider),
      .op = "argmax",
      .name = "loaded",
      .args_size = sizeof(treadle_argmax_args),
      .accepts = Accepts,
      .run = Run};
  static const treadle_provider* const providers[] = {&provider};
  static const treadle_plugin plugin = {
      .struct_size = sizeof(treadle_plugin),
      .abi_version = TREADLE_PLUGIN_ABI_VERSION + VERSIONS_AHEAD,
      .provider_count = 1,
      .providers = providers};
  return &plugin;
}
