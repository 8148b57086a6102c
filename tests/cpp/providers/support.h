// Fixtures over devices and providers, and calls written out by hand.
#ifndef TREADLE_TESTS_CPP_PROVIDERS_SUPPORT_H_
#define TREADLE_TESTS_CPP_PROVIDERS_SUPPORT_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "selftest/runner.h"

namespace treadle::selftest {

using ::testing::Each;
using ::testing::HasSubstr;

using Numbers = std::vector<double>;

std::vector<std::string> AllOperators();
const std::vector<Case>& AllCases();
// The operator's listed cases of separate, dense tensors, which are valid and
// neither empty nor larger than `most_elements`.
std::vector<Case> PlainCases(const std::string& op, int64_t most_elements);
// The operator's first case: small, dense and with default flags.
Case SmallCase(const std::string& op, DataType dtype = kBF16);
// Small cases of separate, dense tensors that between them use every member.
std::vector<Case> CasesOfEveryTensor(const std::string& op);
// With its expected values.
Call Solved(const Case& c);
bool IsWritten(const Call& call, const Array& array);

// A call of dense tensors whose values a test gives.
class Given {
 public:
  explicit Given(const std::string& op) : call_(op) { Set("eps", 1e-6); }

  Given& In(std::string_view field, DataType dtype, const Shape& shape,
            Fill fill);
  // The values repeat to fill the tensor.
  Given& In(std::string_view field, DataType dtype, const Shape& shape,
            const std::vector<double>& values);
  Given& Out(std::string_view field, DataType dtype, const Shape& shape);
  Given& Set(std::string_view field, double value);
  Call& call() { return call_; }

 private:
  Call call_;
};

struct Target {
  DeviceType device;
  const char* provider;  // Null for the policy's choice.
};
std::ostream& operator<<(std::ostream& stream, const Target& target);

inline constexpr Target kDevices[] = {{DeviceType::kCpu, nullptr},
                                      {DeviceType::kCuda, nullptr}};
inline constexpr Target kProviders[] = {
    {DeviceType::kCpu, nullptr},
    {DeviceType::kCpu, "native"},
    {DeviceType::kCpu, "onednn"},
    {DeviceType::kCpu, "reference"},
    {DeviceType::kCuda, nullptr},
    {DeviceType::kCuda, "native"},
    {DeviceType::kCuda, "hopper"},
    {DeviceType::kCuda, "cublas"},
    {DeviceType::kCuda, "ninetoothed"},
    // Ascend may refuse a valid call, so its providers are only forced.
    {DeviceType::kAscend, "native"},
    {DeviceType::kAscend, "aclnn"},
    {DeviceType::kAscend, "aclnn_cache"},
    {DeviceType::kAscend, "atb"},
    {DeviceType::kAscend, "ninetoothed"}};

// Skips where the device is absent, or the provider serves none of the calls.
class TargetTest : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  void TearDown() override;

  static Device device() { return {GetParam().device}; }
  static Context context() { return {.provider = GetParam().provider}; }
  static bool OnCpu() { return GetParam().device == DeviceType::kCpu; }
  // Those of the operators that the provider has.
  static std::vector<std::string> Implemented(
      const std::vector<std::string>& ops = AllOperators());

  // For each operator of the provider, a small case that it accepts, if there
  // is one. A tuned provider may refuse the operator's first.
  static std::vector<Case> AcceptedCases();
  // Those, and the cases of every tensor.
  static std::vector<Case> AcceptedCasesAndThoseOfEveryTensor();

  // False for a forced provider's refusal. Any other error fails the test.
  bool Served(const Status& status);
  // Runs the case as the self-test does.
  void ExpectRight(const Case& c, Device where = device());
  // Expects the right values, each repeated to fill its tensor.
  void ExpectValues(
      Given& given,
      const std::vector<std::pair<const char*, std::vector<double>>>& fields);

 private:
  bool served_ = false;
};

// Runs for the policy's choice and for each provider, on each device.
class ProviderTest : public TargetTest {};
// Runs for the policy's choice on each device.
class DeviceTest : public TargetTest {};

}  // namespace treadle::selftest

#endif  // TREADLE_TESTS_CPP_PROVIDERS_SUPPORT_H_
