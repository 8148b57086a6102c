#include "selftest/runner.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <string_view>

namespace treadle::selftest {
namespace {

constexpr char kAnyOperator[] = "(any)";
constexpr char kAnyProvider[] = "(any)";

// A provider starts its reason so when it refuses because its library failed.
constexpr std::string_view kErrorPrefix = "error: ";

// What the providers answer to a call, under the policy.
struct Answers {
  struct Error {
    std::string reason;
    bool precedes_choice;
  };

  std::string chosen;  // Empty if the policy finds no provider.
  std::map<std::string, Error> errors;
};

Answers AskProviders(Execution& execution) {
  Answers answers;
  // On the CPU the checks read the indices.
  if (!execution.Restore().ok()) return answers;
  treadle_explain(
      execution.op(), nullptr, execution.args().data(),
      [](void* state, const treadle_provider_report* report) {
        Answers& found = *static_cast<Answers*>(state);
        if (report->verdict == TREADLE_VERDICT_CHOSEN) {
          found.chosen = report->provider;
        } else if (report->verdict == TREADLE_VERDICT_REFUSED &&
                   std::string_view(report->reason).starts_with(kErrorPrefix)) {
          found.errors[report->provider] = {report->reason,
                                            found.chosen.empty()};
        }
      },
      &answers);
  return answers;
}

// For a provider that can run no operator here.
std::string WhyUnavailable(const std::string& provider, DeviceType device) {
  struct Search {
    const std::string& provider;
    std::string reason;
  } search{provider, ""};
  for (size_t i = 0; const treadle_operator* op = treadle_operator_at(i); ++i) {
    treadle_providers(
        op, nullptr, static_cast<int32_t>(device),
        [](void* state, const treadle_provider_report* report) {
          Search& found = *static_cast<Search*>(state);
          if (report->provider == found.provider &&
              report->verdict == TREADLE_VERDICT_UNAVAILABLE) {
            found.reason = std::string(": ") + report->reason;
          }
        },
        &search);
  }
  return "the provider is not available for any" + search.reason;
}

bool HasElements(const Call& call) {
  return std::ranges::all_of(
      call.arrays(), [](const auto& array) { return array->count() > 0; });
}

bool SameBytes(const std::vector<std::byte>& a,
               const std::vector<std::byte>& b) {
  return std::memcmp(a.data(), b.data(), a.size()) == 0;
}

std::string FindFaultInRejection(const Call& call, const Execution& execution,
                                 const Status& status) {
  if (status.code() != TREADLE_INVALID_ARGUMENT) {
    return "did not reject an index out of range. " + status.message();
  }
  return SameBytes(call.image(), execution.image())
             ? ""
             : "wrote before it rejected an index out of range";
}

std::string FindFaultInRepeat(Execution& execution, const Context& context,
                              bool needs_same_bits) {
  const std::vector<std::byte> first = execution.image();
  const Status status = execution.Run(context);
  if (!status.ok()) return "on the second run: " + status.message();
  if (SameBytes(first, execution.image())) return "";
  const std::string fault = execution.FindFault();
  if (fault.empty() && !needs_same_bits) return "";
  return "a second run gave other bits. " + fault;
}

}  // namespace

// CANN's product with a bias or with codes, and its gradient of attention, may
// sum in any order, unless the whole process has asked CANN for determinism.
bool PromisesSameBits(const Call& call, const std::string& provider) {
  const bool has_bias =
      call.Find("bias") != nullptr || call.Find("biases") != nullptr;
  const bool has_any_order = has_bias || call.op() == "linear_quantized" ||
                             call.op() == "attention_backward";
  return !call.has_races && (provider != "aclnn" || !has_any_order);
}

std::vector<std::string> AvailableProviders(const std::string& op,
                                            DeviceType device) {
  std::vector<std::string> names;
  treadle_providers(
      treadle_operator_find(op.c_str()), nullptr, static_cast<int32_t>(device),
      [](void* state, const treadle_provider_report* report) {
        if (report->verdict <= TREADLE_VERDICT_AVAILABLE) {
          static_cast<std::vector<std::string>*>(state)->emplace_back(
              report->provider);
        }
      },
      &names);
  return names;
}

void Runner::Run(const Case& c) {
  Call call = Describe(c);
  for (const auto& array : call.arrays()) {
    if (array->count() > options_.max_elements) return;
  }
  // The oracle is the larger cost, so spare it where no provider is to run.
  if (IsWanted(kDefaultProvider) || HasWantedProvider(c.op)) {
    Solve(call);
    Run(call, c.Name());
  }
}

void Runner::Run(const Call& call, const std::string& name) {
  Execution execution(call, options_.device);
  const Answers answers = AskProviders(execution);
  for (const auto& [provider, error] : answers.errors) {
    if (IsWanted(provider) ||
        (IsWanted(kDefaultProvider) && error.precedes_choice)) {
      Fail(call.op(), provider, name, error.reason);
    }
  }
  std::string chosen;
  // A call that the checks reject has no choice to count.
  const bool rejected =
      call.out_of_range && options_.device.type == DeviceType::kCpu;
  const int64_t constant = call.has_constant_weights ? 1 : 0;
  if (IsWanted(kDefaultProvider) && !(rejected && options_.providers.empty())) {
    chosen = answers.chosen;
    // The repeat forces the chosen provider, which covers both ways to it.
    Try(call, execution, name, chosen.empty() ? kDefaultProvider : chosen,
        {.weights_are_constant = constant},
        {.provider = chosen.empty() ? nullptr : chosen.c_str(),
         .weights_are_constant = constant});
  }
  for (const std::string& provider :
       AvailableProviders(call.op(), options_.device.type)) {
    if (provider == chosen || !IsWanted(provider) ||
        answers.errors.contains(provider)) {
      continue;
    }
    const Context forced{.provider = provider.c_str(),
                         .weights_are_constant = constant};
    Try(call, execution, name, provider, forced, forced);
  }
}

bool Runner::IsWanted(const std::string& provider) const {
  return options_.providers.empty() ||
         std::ranges::count(options_.providers, provider) > 0;
}

bool Runner::HasWantedProvider(const std::string& op) const {
  return std::ranges::any_of(AvailableProviders(op, options_.device.type),
                             [&](const std::string& provider) {
                               return IsWanted(provider) ||
                                      IsWanted(kDefaultProvider);
                             });
}

void Runner::Try(const Call& call, Execution& execution,
                 const std::string& name, const std::string& provider,
                 const Context& first, const Context& second) {
  const DeviceType device = options_.device.type;
  Tally& tally = tallies_[{call.op(), provider}];
  if (options_.verbose) {
    // Before the call, so that the last line names a case that crashes.
    std::fprintf(options_.log, "run %s/%s: %s\n", DeviceName(),
                 provider.c_str(), name.c_str());
    std::fflush(options_.log);
  }
  const Status status = execution.Run(first);
  if (status.code() == TREADLE_UNSUPPORTED &&
      (first.provider != nullptr || device == DeviceType::kAscend)) {
    ++tally.refused;
    if (options_.verbose) {
      std::fprintf(options_.log, "  refused: %s\n", status.message().c_str());
    }
    return;
  }
  std::string fault;
  if (call.out_of_range && device == DeviceType::kCpu) {
    fault = FindFaultInRejection(call, execution, status);
  } else if (!status.ok()) {
    fault = "error " + std::to_string(status.code()) + ": " + status.message();
  } else {
    fault = execution.FindFault();
    if (fault.empty()) {
      fault = FindFaultInRepeat(execution, second,
                                PromisesSameBits(call, provider));
    }
  }
  if (fault.empty()) {
    ++tally.served;
    if (HasElements(call)) ++tally.served_with_elements;
  } else {
    Fail(call.op(), provider, name, fault);
  }
}

void Runner::Fail(const std::string& op, const std::string& provider,
                  const std::string& name, const std::string& fault) {
  ++tallies_[{op, provider}].failed;
  std::fprintf(options_.log, "FAILED %s/%s: %s: %s\n", DeviceName(),
               provider.c_str(), name.c_str(), fault.c_str());
  std::fflush(options_.log);
}

void Runner::RequireEachProviderToServe() {
  std::map<std::string, Tally> totals;
  for (const std::string& provider : options_.providers) totals[provider];
  for (const auto& [key, tally] : tallies_) totals[key.second] += tally;
  for (const auto& [provider, total] : totals) {
    if (provider != kDefaultProvider &&
        total.served_with_elements + total.failed == 0) {
      Fail(kAnyOperator, provider, "all cases",
           total.served + total.refused > 0
               ? "the provider refused every one that has elements"
               : WhyUnavailable(provider, options_.device.type));
    }
  }
}

void Runner::RequireEachOperatorToBeServed() {
  std::map<std::string, Tally> totals;
  for (const auto& [key, tally] : tallies_) totals[key.first] += tally;
  totals.erase(kAnyOperator);
  for (const auto& [op, total] : totals) {
    if (total.served_with_elements + total.failed == 0 &&
        HasWantedProvider(op)) {
      Fail(op, kAnyProvider, op, "no provider served a case that has elements");
    }
  }
}

void Runner::RequireSomeCaseToBeServed() {
  if (const Tally total = Total(); total.served + total.failed == 0) {
    Fail(kAnyOperator, kAnyProvider, "all cases", "the device served none");
  }
}

void Runner::PrintTallies() const {
  const auto print = [&](const std::string& op, const std::string& provider,
                         const Tally& tally) {
    std::fprintf(options_.log,
                 "%-7s %-30s %-12s %6" PRId64 " served %6" PRId64
                 " refused %5" PRId64 " failed\n",
                 DeviceName(), op.c_str(), provider.c_str(), tally.served,
                 tally.refused, tally.failed);
  };
  std::map<std::string, Tally> totals;
  for (const auto& [key, tally] : tallies_) {
    if (key.first != kAnyOperator) print(key.first, key.second, tally);
    totals[key.second] += tally;
  }
  for (const auto& [provider, total] : totals) print("total", provider, total);
}

Tally Runner::Total() const {
  Tally total;
  for (const auto& [key, tally] : tallies_) total += tally;
  return total;
}

const char* Runner::DeviceName() const {
  return treadle_device_type_name(static_cast<int32_t>(options_.device.type));
}

}  // namespace treadle::selftest
