// The vendor's providers must refuse an option of the rotations that
// they lack, and never ignore it.
#include <gtest/gtest.h>

#include <initializer_list>
#include <string>
#include <string_view>

#include "ascend/arena.h"
#include "backends/ascend/chip.h"

namespace treadle {
namespace {

template <typename Args>
void ExpectRefusals(Arena& arena, const Args& args,
                    std::initializer_list<const char*> providers,
                    const char* reason) {
  for (const char* provider : providers) {
    const std::string_view name = provider;
    if (name == "atb" && std::string_view(ascend::kTarget) != "Ascend910")
      continue;
    const Status status = arena.Try(args, {.provider = provider});
    EXPECT_EQ(status.code(), TREADLE_UNSUPPORTED) << provider;
    EXPECT_NE(status.message().find(reason), std::string::npos)
        << status.message();
  }
#ifdef TREADLE_HAS_ASCEND_KERNELS
  arena.Run(args);
  EXPECT_EQ(treadle_device_synchronize(TREADLE_DEVICE_ASCEND, 0), TREADLE_OK);
#else
  EXPECT_EQ(arena.Try(args).code(), TREADLE_UNSUPPORTED);
#endif
  EXPECT_STREQ(StandInTakeLaunches(), "");
}

using Options = StandInTest;

TEST_F(Options, OfSectionsAreLeftToOurKernels) {
  Arena arena;
  const Tensor at = arena.Filled(kI64, {3, 2}, {0});
  const Tensor q = arena.Random(kBF16, {2, 32}),
               table = arena.Random(kBF16, {4, 32});
  ExpectRefusals(arena,
                 RotaryEmbeddingArgs{.positions = &at,
                                     .query = &q,
                                     .cos_sin_cache = &table,
                                     .query_out = &q,
                                     .head_size = 32,
                                     .time_section = 8,
                                     .width_section = 8},
                 {"aclnn", "aclnn_cache", "atb"}, "it has no sections");
  ExpectRefusals(arena,
                 RotaryEmbeddingBackwardArgs{.positions = &at,
                                             .grad_query_out = &q,
                                             .cos_sin_cache = &table,
                                             .grad_query = &q,
                                             .head_size = 32,
                                             .height_section = 16},
                 {"aclnn", "atb"}, "it has no sections");
}

}  // namespace
}  // namespace treadle
