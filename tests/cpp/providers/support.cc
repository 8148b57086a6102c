#include "cpp/providers/support.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

namespace treadle::selftest {

INSTANTIATE_TEST_SUITE_P(, DeviceTest, ::testing::ValuesIn(kDevices),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, ProviderTest, ::testing::ValuesIn(kProviders),
                         ::testing::PrintToStringParamName());

std::ostream& operator<<(std::ostream& stream, const Target& target) {
  return stream << treadle_device_type_name(static_cast<int32_t>(target.device))
                << '_'
                << (target.provider != nullptr ? target.provider
                                               : kDefaultProvider);
}

std::vector<std::string> AllOperators() {
  std::vector<std::string> names;
  while (const treadle_operator* op = treadle_operator_at(names.size())) {
    names.emplace_back(treadle_operator_name(op));
  }
  return names;
}

const std::vector<Case>& AllCases() {
  static const std::vector<Case> cases = ListedCases();
  return cases;
}

std::vector<Case> PlainCases(const std::string& op, int64_t most_elements) {
  std::vector<Case> cases;
  for (const Case& c : AllCases()) {
    if (c.layout != Layout::kDense || c.op != op) continue;
    if (c.options.find("in_place") != std::string::npos) continue;
    const Call call = Describe(c);
    const auto fits = [&](const auto& array) {
      return array->count() > 0 && array->count() <= most_elements;
    };
    if (!call.out_of_range && std::ranges::all_of(call.arrays(), fits)) {
      cases.push_back(c);
    }
  }
  return cases;
}

Case SmallCase(const std::string& op, DataType dtype) {
  Case c = CasesOfEveryTensor(op).at(0);
  c.dtype = dtype;
  return c;
}

std::vector<Case> CasesOfEveryTensor(const std::string& op) {
  std::vector<Case> cases;
  std::set<std::string> fields;
  for (const Case& c : AllCases()) {
    if (!c.quick || c.layout != Layout::kDense || c.op != op) continue;
    if (c.options.find("in_place") != std::string::npos) continue;
    const Call call = Describe(c);
    const size_t known = fields.size();
    for (const auto& array : call.arrays()) fields.insert(array->field);
    if (fields.size() > known) cases.push_back(c);
  }
  return cases;
}

Call Solved(const Case& c) {
  Call call = Describe(c);
  Solve(call);
  return call;
}

bool IsWritten(const Call& call, const Array& array) {
  const treadle_operator* op = treadle_operator_find(call.op().c_str());
  size_t i = 0;
  while (array.field != treadle_operator_field(op, i)->name) ++i;
  return treadle_operator_field(op, i)->is_written != 0;
}

Given& Given::In(std::string_view field, DataType dtype, const Shape& shape,
                 Fill fill) {
  call_.Add(field, call_.Allocate(dtype, shape, DenseStrides(shape)),
            std::move(fill));
  return *this;
}

Given& Given::In(std::string_view field, DataType dtype, const Shape& shape,
                 const std::vector<double>& values) {
  return In(field, dtype, shape,
            [values](int64_t i) { return values[i % values.size()]; });
}

Given& Given::Out(std::string_view field, DataType dtype, const Shape& shape) {
  return In(field, dtype, shape, Fill());
}

Given& Given::Set(std::string_view field, double value) {
  call_.Set(field, value);
  return *this;
}

void TargetTest::SetUp() {
  int32_t count = 0;
  if (treadle_device_count(static_cast<int32_t>(GetParam().device), &count) !=
      TREADLE_OK) {
    GTEST_SKIP() << treadle_last_error();
  }
  if (Implemented().empty()) GTEST_SKIP() << "the provider is not available";
}

void TargetTest::TearDown() {
  if (served_ || IsSkipped() || HasFailure()) return;
  ASSERT_NE(GetParam().provider, nullptr) << "the test made no call";
  GTEST_SKIP() << "the provider serves none of these calls";
}

std::vector<std::string> TargetTest::Implemented(
    const std::vector<std::string>& ops) {
  std::vector<std::string> implemented;
  for (const std::string& op : ops) {
    if (GetParam().provider == nullptr ||
        std::ranges::count(AvailableProviders(op, GetParam().device),
                           GetParam().provider) > 0) {
      implemented.push_back(op);
    }
  }
  return implemented;
}

std::vector<Case> TargetTest::AcceptedCases() {
  const auto is_accepted = [](const Case& c) {
    Call call = Describe(c);
    call.Materialize();
    Execution execution(call, device());
    const Context how = context();
    size_t size = 0;
    // On the CPU the checks read the indices.
    return execution.Restore().ok() &&
           treadle_workspace_size(execution.op(), &how, execution.args().data(),
                                  &size) != TREADLE_UNSUPPORTED;
  };
  std::vector<Case> accepted;
  for (const std::string& op : Implemented()) {
    if (const Case first = SmallCase(op); is_accepted(first)) {
      accepted.push_back(first);
      continue;
    }
    const std::vector<Case> others = PlainCases(op, 1 << 17);
    const auto found = std::ranges::find_if(others, is_accepted);
    if (found != others.end()) accepted.push_back(*found);
  }
  return accepted;
}

std::vector<Case> TargetTest::AcceptedCasesAndThoseOfEveryTensor() {
  std::vector<Case> cases = AcceptedCases();
  for (const std::string& op : Implemented()) {
    std::ranges::copy(CasesOfEveryTensor(op), std::back_inserter(cases));
  }
  return cases;
}

bool TargetTest::Served(const Status& status) {
  if (status.code() != TREADLE_UNSUPPORTED || GetParam().provider == nullptr) {
    EXPECT_TRUE(status.ok()) << status.message();
  }
  served_ = served_ || status.ok();
  return status.ok();
}

void TargetTest::ExpectRight(const Case& c, Device where) {
  const char* provider = GetParam().provider;
  Runner runner({where, {provider != nullptr ? provider : kDefaultProvider}});
  runner.Run(c);
  EXPECT_EQ(runner.Total().failed, 0) << c.Name();
  served_ = served_ || runner.Total().served > 0;
}

void TargetTest::ExpectValues(
    Given& given,
    const std::vector<std::pair<const char*, std::vector<double>>>& fields) {
  Call& call = given.call();
  if (Implemented({call.op()}).empty()) return;
  call.Materialize();
  for (const auto& [field, values] : fields) {
    std::vector<Approx> expected(values.begin(), values.end());
    const size_t count = call[field].count();
    while (expected.size() < count) {
      std::vector<Approx> copy = expected;
      expected.insert(expected.end(), copy.begin(), copy.end());
    }
    expected.resize(count);
    call.Expect(field, std::move(expected));
  }
  Execution execution(call, device());
  if (Served(execution.Run(context()))) {
    EXPECT_EQ(execution.FindFault(), "") << call.op();
  }
}

}  // namespace treadle::selftest
