#include "core/call.h"

#include <cstdint>
#include <string>
#include <vector>

#include "core/check.h"
#include "core/error.h"
#include "core/text.h"

namespace treadle {
namespace {

constexpr size_t kWorkspaceAlignment = 256;

treadle_status FindForced(const treadle_operator& op, const Order& order,
                          const char* name, const Candidate** forced) {
  for (const Candidate& candidate : order) {
    if (candidate.identity.name == name) *forced = &candidate;
  }
  if (*forced != nullptr) return TREADLE_OK;
  std::vector<std::string> known;
  for (const Candidate& candidate : order) {
    if (candidate.identity.name == Normalized(name)) *forced = &candidate;
    known.push_back(candidate.identity.name);
  }
  if (*forced != nullptr) return TREADLE_OK;
  return treadle_fail(
      TREADLE_INVALID_ARGUMENT,
      "%s: provider is '%.100s', expected one of this device's: %s", op.name,
      name, Join(known).c_str());
}

treadle_status CheckAndRun(const treadle_operator& op, const Context* context,
                           const void* args,
                           treadle_workspace_allocator allocate, void* state) {
  return Guarded([&] {
    Call call(op);
    TREADLE_RETURN_IF_ERROR(call.Prepare(context, args));
    TREADLE_RETURN_IF_ERROR(call.Choose());
    return call.Run(allocate, state);
  });
}

}  // namespace

treadle_status Call::Prepare(const treadle_context* context, const void* args) {
  if (context != nullptr) {
    TREADLE_RETURN_IF_ERROR(
        ReadSized(op_.name, "the context", context, &context_));
  }
  if (context_.thread_count < 0) {
    return treadle_fail(
        TREADLE_INVALID_ARGUMENT,
        "%s: the context's thread_count is negative, expected 0 or more",
        op_.name);
  }
  if (args == nullptr) return FailForNull(op_.name, "args");
  args_ = args;
  if (SizeField(args) != op_.args_size) [[unlikely]] {
    TREADLE_RETURN_IF_ERROR(ReadSized(op_.name, "the arguments", args,
                                      op_.first_size, op_.args_size,
                                      resized_args_));
    args_ = resized_args_;
  }
  Checker checker(op_);
  TREADLE_RETURN_IF_ERROR(checker.Run(args_));
  device_ = checker.device();
  writes_nothing_ = checker.writes_nothing();

  // The provider gets the resolved policy, so that operators it calls in turn
  // choose alike in `accepts` and in `run`.
  const auto device_type = static_cast<int32_t>(device_.type);
  const DeviceTable* table = nullptr;
  TREADLE_RETURN_IF_ERROR(ResolvePolicy(device_type, &context_.policy, &table));
  if (table->device_count > 0 && device_.index >= table->device_count) {
    return treadle_fail(
        TREADLE_INVALID_ARGUMENT,
        "%s: the tensors are on device %s:%d, expected an index below %d",
        op_.name, treadle_device_type_name(device_type), device_.index,
        table->device_count);
  }
  order_ = &table->orders[op_.index];
  return context_.provider != nullptr
             ? FindForced(op_, *order_, context_.provider, &forced_)
             : TREADLE_OK;
}

treadle_acceptance Call::Ask(const Candidate& candidate) const {
  const treadle_provider& provider = candidate.entry->provider;
  treadle_acceptance answer;
  if (provider.args_size < op_.args_size &&
      !IsZeroFrom(args_, provider.args_size)) {
    answer.reason = "an argument is set that is newer than the provider";
    return answer;
  }
  // Even if the call forces it.
  if (BreaksInvariance(context_.policy->rules, *candidate.entry)) {
    answer.reason = kNoPromise;
    return answer;
  }
  provider.accepts(&context_, args_, &answer);
  if (answer.fit == TREADLE_FIT_TUNED &&
      provider.kind == TREADLE_KIND_REFERENCE)
    answer.fit = TREADLE_FIT_SLOW;
  return answer;
}

bool Call::TryToChoose() {
  for (const Candidate& candidate : *order_) {
    if (forced_ != nullptr && &candidate != forced_) continue;
    const bool may_run = forced_ != nullptr
                             ? candidate.entry != nullptr
                             : candidate.verdict == TREADLE_VERDICT_AVAILABLE;
    const treadle_acceptance answer =
        may_run ? Ask(candidate) : treadle_acceptance{};
    if (answer.fit == TREADLE_FIT_NO) {
      if (candidate.must_accept) return false;
      continue;
    }
    const bool settles =
        answer.fit == TREADLE_FIT_TUNED || !candidate.placed_by.empty();
    if (settles || chosen_ == nullptr) {
      chosen_ = &candidate;
      chosen_workspace_ = answer.workspace_size;
    }
    if (settles) break;
  }
  return chosen_ != nullptr;
}

treadle_status Call::Choose() {
  if (TryToChoose()) return TREADLE_OK;
  return treadle_fail(
      TREADLE_UNSUPPORTED, "%s: no provider serves this call on %s: %s",
      op_.name, treadle_device_type_name(static_cast<int32_t>(device_.type)),
      ExplanationText().c_str());
}

size_t Call::workspace_size() const {
  return writes_nothing_ || chosen_workspace_ == 0
             ? 0
             : chosen_workspace_ + kWorkspaceAlignment - 1;
}

treadle_status Call::Run(treadle_workspace_allocator allocate, void* state) {
  const size_t needed = workspace_size();
  if (needed > 0) {
    const size_t given =
        context_.workspace != nullptr ? context_.workspace_size : 0;
    if (given < needed && allocate == nullptr) {
      return treadle_fail(
          TREADLE_WORKSPACE_TOO_SMALL,
          "%s: the workspace has %zu bytes, expected at least %zu", op_.name,
          given, needed);
    }
    if (given < needed) context_.workspace = allocate(state, needed);
    if (context_.workspace == nullptr) {
      return treadle_fail(TREADLE_OUT_OF_MEMORY,
                          "%s: the allocator gave no workspace of %zu bytes",
                          op_.name, needed);
    }
    const size_t padding =
        -reinterpret_cast<uintptr_t>(context_.workspace) % kWorkspaceAlignment;
    context_.workspace = static_cast<char*>(context_.workspace) + padding;
  }
  context_.workspace_size = needed > 0 ? chosen_workspace_ : 0;
  static const bool kLogs = IsSwitchedOn("TREADLE_LOG");
  if (kLogs) LogChoice();
  chosen_->entry->calls.fetch_add(1, std::memory_order_relaxed);
  if (writes_nothing_) return TREADLE_OK;
  const treadle_status status = chosen_->entry->provider.run(&context_, args_);
  if (status == TREADLE_OK) return status;
  return treadle_fail(status, "%s (provider %s): %s", op_.name,
                      chosen_->identity.name.c_str(), treadle_last_error());
}

}  // namespace treadle

treadle_status treadle_call(const treadle_operator* op,
                            const treadle_context* context, const void* args) {
  if (op == nullptr) return treadle::FailForNull(__func__, "op");
  return treadle::CheckAndRun(*op, context, args, nullptr, nullptr);
}

treadle_status treadle_call_allocating(const treadle_operator* op,
                                       const treadle_context* context,
                                       const void* args,
                                       treadle_workspace_allocator allocate,
                                       void* state) {
  if (op == nullptr) return treadle::FailForNull(__func__, "op");
  if (allocate == nullptr) return treadle::FailForNull(op->name, "allocate");
  return treadle::CheckAndRun(*op, context, args, allocate, state);
}

treadle_status treadle_workspace_size(const treadle_operator* op,
                                      const treadle_context* context,
                                      const void* args, size_t* size) {
  if (op == nullptr) return treadle::FailForNull(__func__, "op");
  if (size == nullptr) return treadle::FailForNull(op->name, "size");
  return treadle::Guarded([&] {
    treadle::Call call(*op);
    TREADLE_RETURN_IF_ERROR(call.Prepare(context, args));
    TREADLE_RETURN_IF_ERROR(call.Choose());
    *size = call.workspace_size();
    return TREADLE_OK;
  });
}
