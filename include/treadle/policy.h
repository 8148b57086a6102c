// Chooses among an operator's providers, and says why.
#ifndef TREADLE_POLICY_H_
#define TREADLE_POLICY_H_

#include "treadle/base.h"
#include "treadle/operators.h"

#ifdef __cplusplus
extern "C" {
#endif

enum treadle_provider_kind {
  TREADLE_KIND_NATIVE = 0,
  TREADLE_KIND_VENDOR = 1,
  TREADLE_KIND_GENERATED = 2,
  TREADLE_KIND_REFERENCE = 3
};

// A token is a kind, a provider or "vendor:NAME". Case and spaces are ignored,
// and a null or empty text leaves the default.
typedef struct treadle_policy_options {
  TREADLE_SIZED(treadle_policy_options);
  // A token that moves to the front.
  const char* prefer TREADLE_DEFAULT(nullptr);
  // As in "rms_norm=generated|native;linear=vendor:nvidia|reference".
  const char* per_op TREADLE_DEFAULT(nullptr);
  // Vendors' names, between commas. Deny beats allow.
  const char* allow_vendors TREADLE_DEFAULT(nullptr);
  const char* deny_vendors TREADLE_DEFAULT(nullptr);
  // Makes a refusal by the first choice an error.
  TREADLE_FLAG(strict);
  // A token's results have the same bits in any batch. Providers that cannot
  // promise it are denied.
  TREADLE_FLAG(batch_invariant);
} treadle_policy_options;

// A policy is immutable and lasts as long as the process. Equal options give
// the same policy, so there is nothing to free.
TREADLE_API treadle_status treadle_policy_get(
    const treadle_policy_options* options, const treadle_policy** policy);

// Sets the process's policy, also while other threads call operators. Null
// returns to the one that the TREADLE_* variables gave at first use.
TREADLE_API void treadle_set_policy(const treadle_policy* policy);

// Overrides the process's policy on this thread, until null is set. Returns the
// override that it replaces.
TREADLE_API const treadle_policy* treadle_set_thread_policy(
    const treadle_policy* policy);
TREADLE_API const treadle_policy* treadle_thread_policy(void);

// The same policy without batch_invariant, for gradients: it is no use to them.
// So a policy is batch invariant if the two differ. A provider's context has
// the policy in force.
TREADLE_API const treadle_policy* treadle_policy_for_gradients(
    const treadle_policy* policy);

// The policy that a call on this thread would have, unless its context gave
// one.
TREADLE_API treadle_status
treadle_policy_in_force(const treadle_policy** policy);

enum treadle_verdict {
  TREADLE_VERDICT_CHOSEN = 0,
  TREADLE_VERDICT_AVAILABLE = 1,    // It could serve, but is not the choice.
  TREADLE_VERDICT_REFUSED = 2,      // It does not take this input.
  TREADLE_VERDICT_DENIED = 3,       // A rule of the policy excludes it.
  TREADLE_VERDICT_UNAVAILABLE = 4,  // Its driver or library is missing.
  TREADLE_VERDICT_NOT_BUILT = 5,
  TREADLE_VERDICT_NOT_IMPLEMENTED = 6  // It does not have this operator.
};

// The texts last until the visitor returns.
typedef struct treadle_provider_report {
  TREADLE_SIZED(treadle_provider_report);
  const char* provider TREADLE_DEFAULT("");
  const char* vendor TREADLE_DEFAULT("");
  const char* reason TREADLE_DEFAULT("");
  int64_t kind TREADLE_DEFAULT(TREADLE_KIND_NATIVE);
  int64_t verdict TREADLE_DEFAULT(TREADLE_VERDICT_AVAILABLE);
  // Calls of this operator that it has served on this type of device.
  uint64_t calls TREADLE_DEFAULT(0);
} treadle_provider_report;
#define TREADLE_INIT_treadle_provider_report                  \
  TREADLE_NONZERO(.provider = "", .vendor = "", .reason = "", \
                  .verdict = TREADLE_VERDICT_AVAILABLE)

typedef void (*treadle_provider_visitor)(void* state,
                                         const treadle_provider_report* report);

// Visits every provider of a type of device, in the policy's order.
TREADLE_API treadle_status treadle_providers(const treadle_operator* op,
                                             const treadle_context* context,
                                             int32_t device_type,
                                             treadle_provider_visitor visit,
                                             void* state);

// The same, with each provider's verdict on one call. Runs nothing.
TREADLE_API treadle_status treadle_explain(const treadle_operator* op,
                                           const treadle_context* context,
                                           const void* args,
                                           treadle_provider_visitor visit,
                                           void* state);

typedef void (*treadle_count_visitor)(void* state, const char* op,
                                      int32_t device_type, const char* provider,
                                      uint64_t calls);

// Visits each provider that has served a call. Loads no back end.
TREADLE_API treadle_status treadle_call_counts(treadle_count_visitor visit,
                                               void* state);
TREADLE_API void treadle_reset_call_counts(void);

// "native", "vendor", ... and "chosen", "not built", ...; null if unknown.
TREADLE_API const char* treadle_kind_name(int64_t kind);
TREADLE_API const char* treadle_verdict_name(int64_t verdict);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_POLICY_H_
