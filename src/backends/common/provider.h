// Registers a back end's providers. A provider is a struct:
//
//   struct Norm : NativeProvider {
//     static Answer Accepts(const Context&, const NormProblem&);
//     static treadle_status Run(const Context&, const NormProblem&);
//   };
//   const Registration<Norm, NormOps> kNorm;
//
// Both functions take either an operator's own arguments or the problem that
// Lower() makes of them. Accepts may also take the context alone.
#ifndef TREADLE_BACKENDS_COMMON_PROVIDER_H_
#define TREADLE_BACKENDS_COMMON_PROVIDER_H_

#include <cstddef>

#include "core/tensor.h"
#include "ops/op_list.h"

namespace treadle {

struct Answer {
  treadle_fit fit = TREADLE_FIT_NO;
  size_t workspace_size = 0;
  const char* reason = nullptr;  // Must outlive the call.
};

constexpr Answer Tuned(size_t workspace_size = 0) {
  return {TREADLE_FIT_TUNED, workspace_size, nullptr};
}
constexpr Answer Slow(const char* reason, size_t workspace_size = 0) {
  return {TREADLE_FIT_SLOW, workspace_size, reason};
}
constexpr Answer Refuse(const char* reason) {
  return {TREADLE_FIT_NO, 0, reason};
}

inline bool IsBatchInvariant(const Context& context) {
  return treadle_policy_for_gradients(context.policy) != context.policy;
}

// A provider hides those of these members that differ for it.
struct NativeProvider {
  static constexpr const char* kName = "native";
  static constexpr const char* kVendor = nullptr;
  static constexpr treadle_provider_kind kKind = TREADLE_KIND_NATIVE;
  // The promise of treadle_provider. It holds only for our own kernels.
  static constexpr bool kIsBatchInvariant = true;
  // Null, or lasting text on what is missing.
  static const char* Unavailable() { return nullptr; }
};

struct ReferenceProvider : NativeProvider {
  static constexpr const char* kName = "reference";
  static constexpr treadle_provider_kind kKind = TREADLE_KIND_REFERENCE;
};

// Each back end defines this once.
const treadle_device_api& DeviceApi();

// Adds to what this module's treadle_plugin_entry returns, and fills in the
// type of device.
void AddProvider(const treadle_provider& provider);

template <typename Provider, typename Ops>
class Registration;

template <typename Provider, typename... Args>
class Registration<Provider, OpList<Args...>> {
 public:
  Registration() {
    (AddProvider({.op = OperatorOf<Args>::kName,
                  .name = Provider::kName,
                  .vendor = Provider::kVendor,
                  .kind = Provider::kKind,
                  .args_size = sizeof(Args),
                  .unavailable = &Provider::Unavailable,
                  .accepts = &Accepts<Args>,
                  .run = &Run<Args>,
                  .is_batch_invariant = kPromises<Args>}),
     ...);
  }

 private:
  template <typename OneArgs>
  static constexpr bool kPromises =
      Provider::kIsBatchInvariant && kCanBeBatchInvariant<OneArgs> &&
      (Provider::kKind == TREADLE_KIND_NATIVE ||
       Provider::kKind == TREADLE_KIND_REFERENCE);

  // The arguments are C structs, so the family's Lower would not be found for
  // them unless its header came before this one.
  template <typename OneArgs>
  struct InNamespace {
    const OneArgs& args;
    // NOLINTNEXTLINE(google-explicit-constructor)
    operator const OneArgs&() const { return args; }
  };

  template <typename OneArgs>
  static void Accepts(const Context* context, const void* erased,
                      treadle_acceptance* acceptance) {
    const auto& args = *static_cast<const OneArgs*>(erased);
    Answer answer;
    if constexpr (requires { Provider::Accepts(*context); }) {
      answer = Provider::Accepts(*context);
    } else if constexpr (requires { Provider::Accepts(*context, args); }) {
      answer = Provider::Accepts(*context, args);
    } else {
      answer = Provider::Accepts(*context, Lower(InNamespace<OneArgs>{args}));
    }
    acceptance->fit = answer.fit;
    acceptance->workspace_size = answer.workspace_size;
    acceptance->reason = answer.reason;
  }

  template <typename OneArgs>
  static treadle_status Run(const Context* context, const void* erased) {
    const auto& args = *static_cast<const OneArgs*>(erased);
    if constexpr (requires { Provider::Run(*context, args); }) {
      return Provider::Run(*context, args);
    } else {
      return Provider::Run(*context, Lower(InNamespace<OneArgs>{args}));
    }
  }
};

}  // namespace treadle

#endif  // TREADLE_BACKENDS_COMMON_PROVIDER_H_
