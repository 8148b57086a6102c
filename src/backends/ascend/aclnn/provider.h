// Makes a provider of the functions that describe operators as sequences:
//
//   struct Norm : AclnnProvider<Norm> {
//     static void Describe(Sequence&, const RmsNormArgs&);
//   };
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_PROVIDER_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_PROVIDER_H_

#include <cstddef>
#include <string>

#include "backends/ascend/aclnn/sequence.h"
#include "backends/common/provider.h"

namespace treadle::ascend {

struct SequenceCall {
  const treadle_operator* op;
  const void* args;
  void (*describe)(Sequence& sequence, const void* args);
};

// A refusal's text lives in `reason`.
Answer MeasureSequence(const Context& context, const SequenceCall& call,
                       std::string* reason);
treadle_status LaunchSequence(const Context& context, const SequenceCall& call);

struct AclnnIdentity : NativeProvider {
  static constexpr const char* kName = "aclnn";
  static constexpr const char* kVendor = "ascend";
  static constexpr treadle_provider_kind kKind = TREADLE_KIND_VENDOR;
  static const char* Unavailable() { return AclnnUnavailable(); }
};

template <typename Derived>
struct AclnnProvider : AclnnIdentity {
  template <typename Args>
  static Answer Accepts(const Context& context, const Args& args) {
    thread_local std::string reason;
    return MeasureSequence(context, CallOf(args), &reason);
  }

  template <typename Args>
  static treadle_status Run(const Context& context, const Args& args) {
    return LaunchSequence(context, CallOf(args));
  }

 private:
  template <typename Args>
  static SequenceCall CallOf(const Args& args) {
    static const treadle_operator* const kOperator =
        treadle_operator_find(OperatorOf<Args>::kName);
    return {kOperator, &args, [](Sequence& sequence, const void* erased) {
              Derived::Describe(sequence, *static_cast<const Args*>(erased));
            }};
  }
};

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_PROVIDER_H_
