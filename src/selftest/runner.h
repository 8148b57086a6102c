// Runs cases on a device's providers, and counts what happens.
#ifndef TREADLE_SELFTEST_RUNNER_H_
#define TREADLE_SELFTEST_RUNNER_H_

#include <cstdint>
#include <cstdio>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "selftest/cases.h"
#include "selftest/execution.h"

namespace treadle::selftest {

// In a list of providers, stands for the policy's choice.
inline constexpr char kDefaultProvider[] = "default";

// The providers that can run an operator here, in the policy's order.
std::vector<std::string> AvailableProviders(const std::string& op,
                                            DeviceType device);

struct Tally {
  int64_t served = 0;                // And right.
  int64_t served_with_elements = 0;  // Those in which no tensor is empty.
  int64_t refused = 0;
  int64_t failed = 0;

  void operator+=(const Tally& other) {
    served += other.served;
    served_with_elements += other.served_with_elements;
    refused += other.refused;
    failed += other.failed;
  }
};

struct RunOptions {
  Device device;
  // Empty means the policy's choice, and each available provider forced.
  std::vector<std::string> providers = {};  // NOLINT: may be left out.
  int64_t max_elements = INT64_MAX;  // Leaves out cases with a larger tensor.
  bool verbose = false;
  std::FILE* log = stdout;
};

class Runner {
 public:
  explicit Runner(RunOptions options) : options_(std::move(options)) {}

  void Run(const Case& c);
  // The same for a call that has been solved.
  void Run(const Call& call, const std::string& name);
  // Counts a failure for each provider that was tried or named, and served no
  // case with elements.
  void RequireEachProviderToServe();
  // The same for each operator that one of those providers has.
  void RequireEachOperatorToBeServed();
  // The same for the device as a whole.
  void RequireSomeCaseToBeServed();

  void PrintTallies() const;
  Tally Total() const;

 private:
  bool IsWanted(const std::string& provider) const;
  bool HasWantedProvider(const std::string& op) const;
  // Runs twice, the second time as `second`.
  void Try(const Call& call, Execution& execution, const std::string& name,
           const std::string& provider, const Context& first,
           const Context& second);
  void Fail(const std::string& op, const std::string& provider,
            const std::string& name, const std::string& fault);
  const char* DeviceName() const;

  RunOptions options_;
  // By operator, then provider.
  std::map<std::pair<std::string, std::string>, Tally> tallies_;
};

// Whether each run of the call by that provider must give the same bits.
bool PromisesSameBits(const Call& call, const std::string& provider);

}  // namespace treadle::selftest

#endif  // TREADLE_SELFTEST_RUNNER_H_
