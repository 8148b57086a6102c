#include "selftest/runner.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>

namespace treadle::selftest {
namespace {

constexpr char kAnyOperator[] = "(any)";

// Empty if the policy finds no provider.
std::string ChosenProvider(Execution& execution) {
  std::string chosen;
  // On the CPU the checks read the indices.
  if (!execution.Restore().ok()) return chosen;
  treadle_explain(
      execution.op(), nullptr, execution.args().data(),
      [](void* state, const treadle_provider_report* report) {
        if (report->verdict == TREADLE_VERDICT_CHOSEN) {
          *static_cast<std::string*>(state) = report->provider;
        }
      },
      &chosen);
  return chosen;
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

std::string FindFaultInRepeat(Execution& execution, const Context& context) {
  const std::vector<std::byte> first = execution.image();
  const Status status = execution.Run(context);
  if (!status.ok()) return "on the second run: " + status.message();
  if (SameBytes(first, execution.image())) return "";
  return "a second run gave other bits. " + execution.FindFault();
}

}  // namespace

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
  const std::vector<std::string> available =
      AvailableProviders(c.op, options_.device.type);
  const auto is_wanted = [&](const std::string& provider) {
    return provider == kDefaultProvider ||
           std::ranges::count(available, provider) > 0;
  };
  if (options_.providers.empty() ||
      std::ranges::any_of(options_.providers, is_wanted)) {
    Solve(call);
    Run(call, c.Name());
  }
}

void Runner::Run(const Call& call, const std::string& name) {
  Execution execution(call, options_.device);
  const auto is_wanted = [&](const std::string& provider) {
    return options_.providers.empty() ||
           std::ranges::count(options_.providers, provider) > 0;
  };
  std::string chosen;
  // A call that the checks reject has no choice to count.
  const bool rejected =
      call.out_of_range && options_.device.type == DeviceType::kCpu;
  if (is_wanted(kDefaultProvider) &&
      !(rejected && options_.providers.empty())) {
    chosen = ChosenProvider(execution);
    // The repeat forces the chosen provider, which covers both ways to it.
    Try(call, execution, name, chosen.empty() ? kDefaultProvider : chosen, {},
        {.provider = chosen.empty() ? nullptr : chosen.c_str()});
  }
  for (const std::string& provider :
       AvailableProviders(call.op(), options_.device.type)) {
    if (provider == chosen || !is_wanted(provider)) continue;
    const Context forced{.provider = provider.c_str()};
    Try(call, execution, name, provider, forced, forced);
  }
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
    if (fault.empty()) fault = FindFaultInRepeat(execution, second);
  }
  if (fault.empty()) {
    ++tally.served;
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

void Runner::RequireService() {
  std::map<std::string, Tally> totals;
  for (const std::string& provider : options_.providers) totals[provider];
  for (const auto& [key, tally] : tallies_) totals[key.second] += tally;
  for (const auto& [provider, total] : totals) {
    if (provider != kDefaultProvider && total.served + total.failed == 0) {
      Fail(kAnyOperator, provider, "all cases",
           total.refused > 0 ? "the provider refused every one"
                             : "the provider is not available for any");
    }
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
