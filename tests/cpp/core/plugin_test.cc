// Providers from outside.
#include <cstddef>
#include <deque>
#include <filesystem>

#include "cpp/core/fakes.h"

namespace treadle::test {
namespace {

std::string PluginPath(const std::string& kind) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() /
         ("../lib/libtest_plugin_" + kind + ".so");
}

treadle_provider SoftmaxProvider(const char* name) {
  return {.op = "causal_softmax",
          .name = name,
          .args_size = sizeof(CausalSoftmaxArgs),
          .accepts =
              [](const Context*, const void*, treadle_acceptance* answer) {
                answer->fit = TREADLE_FIT_TUNED;
              },
          .run = [](const Context*, const void*) { return TREADLE_OK; }};
}

Status AddProviders(const std::vector<treadle_provider>& providers) {
  struct Lasting {
    std::vector<treadle_provider> providers;
    std::vector<const treadle_provider*> pointers;
    treadle_plugin plugin;
  };
  static auto* const all = new std::deque<Lasting>;
  Lasting& added = all->emplace_back(Lasting{providers, {}, {}});
  for (const treadle_provider& provider : added.providers) {
    added.pointers.push_back(&provider);
  }
  added.plugin = {.provider_count = providers.size(),
                  .providers = added.pointers.data()};
  return Status(treadle_add_plugin(&added.plugin));
}

Status RunSoftmax(const char* provider, double scale) {
  float value = 0;
  const Tensor x(&value, DataType::kFloat32, {1, 1});
  return CausalSoftmax({.provider = provider},
                       {.x = &x, .out = &x, .scale = scale});
}

TEST(PluginTest, LoadedProviderServesCallsAndMayBeLoadedAgain) {
  const float value = 0;
  int64_t index = 0;
  const Tensor x(&value, DataType::kFloat32, {1});
  const Tensor out(&index, DataType::kInt64, {});
  EXPECT_EQ(Argmax({}, {.x = &x, .out = &out}).code(), TREADLE_UNSUPPORTED);
  for (int i = 0; i < 2; ++i) {
    ASSERT_EQ(treadle_load_plugin(PluginPath("current").c_str()), TREADLE_OK)
        << treadle_last_error();
  }
  ASSERT_TRUE(Argmax({}, {.x = &x, .out = &out}).ok());
  EXPECT_EQ(index, 42);
}

TEST(PluginTest, RejectsAnotherAbiVersionAndWhatIsNoPlugin) {
  const auto error = [](const std::string& path) {
    return Status(treadle_load_plugin(path.c_str())).message();
  };
  EXPECT_THAT(error(PluginPath("future")),
              HasSubstr("ABI version is 2, expected 1"));
  EXPECT_THAT(error(PluginPath("missing")),
              HasSubstr("libtest_plugin_missing.so"));
  EXPECT_THAT(error("libm.so.6"), HasSubstr("treadle_plugin_entry"));
  EXPECT_THAT(error(""), HasSubstr("empty"));
  EXPECT_EQ(treadle_load_plugin(nullptr), TREADLE_INVALID_ARGUMENT);
  EXPECT_EQ(treadle_add_plugin(nullptr), TREADLE_INVALID_ARGUMENT);
}

TEST(PluginTest, OlderProviderIsSkippedOnlyWhenANewerMemberIsSet) {
  treadle_provider older = SoftmaxProvider("older");
  older.args_size = offsetof(CausalSoftmaxArgs, scale);
  ASSERT_TRUE(AddProviders({older}).ok());
  EXPECT_TRUE(RunSoftmax("older", 0).ok());
  const Status status = RunSoftmax("older", 2);
  EXPECT_EQ(status.code(), TREADLE_UNSUPPORTED);
  EXPECT_THAT(status.message(), HasSubstr("newer than the provider"));
}

TEST(PluginTest, OneBadProviderKeepsTheWholePluginOut) {
  using Spoiler = void (*)(treadle_provider&);
  const Spoiler spoilers[] = {[](auto& p) { p.op = nullptr; },
                              [](auto& p) { p.op = "layer_norm"; },
                              [](auto& p) { p.name = nullptr; },
                              [](auto& p) { p.name = "Has Spaces"; },
                              [](auto& p) { p.name = "native"; },
                              [](auto& p) { p.name = "good"; },
                              [](auto& p) { p.kind = 9; },
                              [](auto& p) { p.kind = TREADLE_KIND_VENDOR; },
                              [](auto& p) { p.vendor = "acme"; },
                              [](auto& p) { p.device_type = -1; },
                              [](auto& p) { p.accepts = nullptr; },
                              [](auto& p) { p.run = nullptr; },
                              [](auto& p) { p.args_size = 0; },
                              [](auto& p) { p.args_size += 8; },
                              [](auto& p) { p.struct_size = 8; }};
  for (const Spoiler& spoil : spoilers) {
    SCOPED_TRACE(&spoil - spoilers);
    treadle_provider bad = SoftmaxProvider("bad");
    spoil(bad);
    EXPECT_EQ(AddProviders({SoftmaxProvider("good"), bad}).code(),
              TREADLE_INVALID_ARGUMENT);
    EXPECT_FALSE(RunSoftmax("good", 1).ok());
  }
  ASSERT_TRUE(AddProviders({SoftmaxProvider("good")}).ok());
  EXPECT_TRUE(RunSoftmax("good", 1).ok());
}

}  // namespace
}  // namespace treadle::test
