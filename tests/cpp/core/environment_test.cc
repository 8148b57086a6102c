// The TREADLE_* variables. They are read once, so each test has a new process.
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <utility>

#include "cpp/core/fakes.h"

namespace treadle::test {
namespace {

using Variables = std::initializer_list<std::pair<const char*, const char*>>;

class EnvironmentTest : public FakesTest {
 protected:
  // Expects calls of these widths to print what matches the pattern.
  static void ExpectOutput(Variables variables, const char* pattern,
                           std::initializer_list<Width> widths = {kAllTuned}) {
    const auto run = [&] {
      for (const auto& [name, value] : variables) setenv(name, value, 1);
      for (const Width width : widths) {
        std::fprintf(stderr, "<%s>", NormCall(width).Run().c_str());
      }
      std::_Exit(0);
    };
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_EXIT(run(), ::testing::ExitedWithCode(0), pattern);
  }
};

TEST_F(EnvironmentTest, VariablesSetThePolicy) {
  ExpectOutput({{"TREADLE_PREFER", ""}, {"TREADLE_STRICT", "0"}}, "^<own>$");
  ExpectOutput({{"TREADLE_PREFER", "Generated"}}, "^<made>$");
  ExpectOutput({{"TREADLE_PER_OP", "gemm=own; rms_norm=reference"}},
               "^<plain>$");
  ExpectOutput({{"TREADLE_ALLOW_VENDORS", "zeta"}}, "^<zeta_dnn>$",
               {kOwnRefuses});
  ExpectOutput({{"TREADLE_DENY_VENDORS", "acme,zeta"}}, "^<made>$",
               {kOwnRefuses});
  ExpectOutput({{"TREADLE_STRICT", "1"}}, "wrong width.*strict", {kOwnRefuses});
}

TEST_F(EnvironmentTest, BadValueFailsEveryCallAndNamesTheVariable) {
  ExpectOutput({{"TREADLE_PREFER", "fast"}},
               "^(<TREADLE_PREFER[^>]*'fast'[^>]*>){2}$",
               {kAllTuned, kAllTuned});
  ExpectOutput({{"TREADLE_PER_OP", "gemm"}}, "^<TREADLE_PER_OP");
  ExpectOutput({{"TREADLE_DENY_VENDORS", "amd"}}, "^<TREADLE_DENY_VENDORS");
  ExpectOutput({{"TREADLE_STRICT", "very"}}, "^<TREADLE_STRICT");
  ExpectOutput({{"TREADLE_PLUGINS", "no_such_plugin.so"}},
               "^<TREADLE_PLUGINS.*no_such_plugin.so");
}

TEST_F(EnvironmentTest, LogGivesEachDistinctChoiceOnceWithItsReason) {
  ExpectOutput({{"TREADLE_LOG", "1"}},
               "^treadle: rms_norm on cpu -> own [^\n]*\n<own><own>"
               "treadle: rms_norm on cpu -> acme_blas [^\n]*the wrong "
               "width[^\n]*\n<acme_blas><acme_blas><own>$",
               {kAllTuned, kAllTuned, kOwnRefuses, kOwnRefuses, kAllTuned});
}

}  // namespace
}  // namespace treadle::test
