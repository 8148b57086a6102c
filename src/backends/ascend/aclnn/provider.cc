#include "backends/ascend/aclnn/provider.h"

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "backends/ascend/runtime.h"

namespace treadle::ascend {
namespace {

template <typename Member>
Member Read(const void* args, const treadle_field& field) {
  return *reinterpret_cast<const Member*>(static_cast<const char*>(args) +
                                          field.offset);
}

struct Operands {
  Device device{DeviceType::kAscend, 0};
  std::vector<const treadle_tensor*> inputs;
};

// A list gives only the device. Adam updates its lists in place, so they do not
// count as inputs.
Operands OperandsOf(const SequenceCall& call) {
  Operands operands;
  int64_t list_length = 0;
  for (size_t i = 0;
       const treadle_field* field = treadle_operator_field(call.op, i); ++i) {
    const treadle_tensor* tensor = nullptr;
    if (field->type == TREADLE_FIELD_LIST_LENGTH) {
      list_length = Read<int64_t>(call.args, *field);
    } else if (field->type == TREADLE_FIELD_TENSOR) {
      tensor = Read<const treadle_tensor*>(call.args, *field);
    } else if (field->type == TREADLE_FIELD_TENSOR_LIST && list_length > 0 &&
               field->is_optional == 0) {
      tensor = Read<const treadle_tensor* const*>(call.args, *field)[0];
    }
    if (tensor == nullptr || field->is_host_copy != 0) continue;
    operands.device = DeviceOf(*tensor);
    if (field->is_written == 0) operands.inputs.push_back(tensor);
  }
  return operands;
}

// Planning, too, needs a current device.
Sequence GoThrough(const Context& context, const SequenceCall& call,
                   Sequence::Mode mode) {
  Operands operands = OperandsOf(call);
  const DeviceGuard guard(operands.device.index);
  Sequence sequence(context, mode, operands.device, std::move(operands.inputs));
  if (guard.status() != TREADLE_OK) {
    sequence.Fail(guard.status(), treadle_last_error());
  }
  call.describe(sequence, call.args);
  sequence.Finish();
  return sequence;
}

}  // namespace

Answer MeasureSequence(const Context& context, const SequenceCall& call,
                       std::string* reason) {
  const Sequence sequence = GoThrough(context, call, Sequence::Mode::kMeasure);
  if (sequence.ok()) return Tuned(sequence.workspace_size());
  // Another provider may still serve the call, but the self-test fails on a
  // reason with this prefix.
  const bool is_error = sequence.status() != TREADLE_UNSUPPORTED;
  *reason = (is_error ? "error: " : "") + sequence.failure();
  return Refuse(reason->c_str());
}

treadle_status LaunchSequence(const Context& context,
                              const SequenceCall& call) {
  const Sequence sequence = GoThrough(context, call, Sequence::Mode::kLaunch);
  if (sequence.ok()) return TREADLE_OK;
  return treadle_fail(sequence.status(), "%s", sequence.failure().c_str());
}

}  // namespace treadle::ascend
