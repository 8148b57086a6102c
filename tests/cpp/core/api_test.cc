// The public types, and the functions that are not operators.
#include <map>

#include "cpp/core/fakes.h"

namespace treadle::test {
namespace {

TEST(ApiTest, DataTypeValuesAndSizesArePinned) {
  const std::pair<DataType, int64_t> in_order[] = {
      {DataType::kInt8, 1},        {DataType::kInt16, 2},
      {DataType::kInt32, 4},       {DataType::kInt64, 8},
      {DataType::kUint8, 1},       {DataType::kUint16, 2},
      {DataType::kUint32, 4},      {DataType::kUint64, 8},
      {DataType::kFloat16, 2},     {DataType::kBFloat16, 2},
      {DataType::kFloat32, 4},     {DataType::kFloat64, 8},
      {DataType::kFloat8E4M3FN, 1}};
  int value = 0;
  for (const auto& [dtype, size] : in_order) {
    EXPECT_EQ(static_cast<int>(dtype), value++);
    EXPECT_EQ(SizeOf(dtype), size);
  }
  for (const int unknown : {-1, value, 16, 1 << 30}) {
    EXPECT_EQ(SizeOf(static_cast<DataType>(unknown)), 0);
  }
}

// With the C11 test, this shows that the lists that bindings read match the
// headers, and that no member is missing from the released ones.
TEST(ApiTest, OperatorsListExactlyTheReleasedMembers) {
  std::map<std::string, size_t> released;
#define FUNCTION(name, result, parameters)
#define VALUE(name, value)
#define MEMBER(type, name, offset, size) {#type "." #name, offset},
  const std::pair<const char*, size_t> members[] = {
#include "cpp/abi/released.inc"
  };
#undef FUNCTION
#undef VALUE
#undef MEMBER
  for (const auto& [name, offset] : members) {
    if (std::string_view(name).find("_args.") != std::string_view::npos) {
      released[name] = offset;
    }
  }
  std::map<std::string, size_t> listed;
  for (size_t i = 0; const treadle_operator* op = treadle_operator_at(i); ++i) {
    const std::string name = treadle_operator_name(op);
    EXPECT_EQ(treadle_operator_find(name.c_str()), op);
    const std::string prefix = "treadle_" + name + "_args.";
    listed[prefix + "struct_size"] = 0;
    size_t count = 0;
    while (const treadle_field* field = treadle_operator_field(op, count++)) {
      listed[prefix + field->name] = field->offset;
    }
    EXPECT_EQ(treadle_operator_args_size(op), 8 * count) << name;
  }
  EXPECT_THAT(listed, ::testing::ContainerEq(released));
}

TEST(ApiTest, ViewsSliceAndTranspose) {
  const float data[24] = {};
  const Tensor view = Tensor(data, DataType::kFloat32, {2, 3, 4})
                          .Slice(1, 1, 2)
                          .Transpose(0, 2);
  EXPECT_EQ(view.data, &data[4]);
  EXPECT_THAT(view.shape, ::testing::ElementsAre(4, 2, 2, 0, 0, 0, 0, 0));
  EXPECT_THAT(view.strides, ::testing::ElementsAre(1, 4, 12, 0, 0, 0, 0, 0));
}

TEST(ApiTest, ViewThatCannotBeFormedIsRejected) {
  const float data[6] = {};
  const Tensor x(data, DataType::kFloat32, {2, 3});
  for (const Tensor& bad :
       {x.Slice(2, 0, 1), x.Slice(1, 2, 2), x.Slice(0, -1, 1),
        x.Slice(0, 1, INT64_MAX), x.Transpose(0, -1), x.WithStrides({1}),
        Tensor(data, DataType::kFloat32, {1, 1, 1, 1, 1, 1, 1, 1, 1})}) {
    EXPECT_THAT(RmsNorm({}, {.x = &bad, .out = &x}).message(),
                HasSubstr("x has rank -1"));
  }
}

TEST(ApiTest, NullsAndUnknownValuesAreErrors) {
  const treadle_operator* op = treadle_operator_find("rms_norm");
  const NormCall call;
  const Policy* policy = nullptr;
  const PolicyOptions options;
  const PolicyOptions short_options{.struct_size = 8};
  const auto ignore = [](void*, const treadle_provider_report*) {};
  int32_t count = 0;
  size_t size = 0;
  EXPECT_THAT(
      (std::vector{
          treadle_call(nullptr, nullptr, &call.args),
          treadle_workspace_size(nullptr, nullptr, &call.args, &size),
          treadle_workspace_size(op, nullptr, &call.args, nullptr),
          treadle_policy_get(nullptr, &policy),
          treadle_policy_get(&options, nullptr),
          treadle_policy_get(&short_options, &policy),
          treadle_providers(nullptr, nullptr, 0, ignore, nullptr),
          treadle_providers(op, nullptr, 0, nullptr, nullptr),
          treadle_providers(op, nullptr, 99, ignore, nullptr),
          treadle_explain(nullptr, nullptr, &call.args, ignore, nullptr),
          treadle_explain(op, nullptr, nullptr, ignore, nullptr),
          treadle_explain(op, nullptr, &call.args, nullptr, nullptr),
          treadle_call_counts(nullptr, nullptr),
          treadle_device_count(0, nullptr),
          treadle_device_count(-1, &count),
          treadle_device_describe(0, 0, nullptr, 8),
          treadle_device_allocate(0, 0, 8, nullptr),
          treadle_device_upload(0, 0, nullptr, &size, 8),
          treadle_device_download(0, 0, nullptr, &size, 8),
          treadle_stream_create(0, 0, nullptr),
          treadle_stream_synchronize(99, 0, nullptr),
          treadle_graph_end(0, 0, &size, nullptr),
          treadle_graph_begin(99, 0, &size),
          treadle_device_synchronize(99, 0)}),
      ::testing::Each(TREADLE_INVALID_ARGUMENT));
  EXPECT_EQ(treadle_operator_find(nullptr), nullptr);
  EXPECT_EQ(treadle_operator_field(nullptr, 0), nullptr);
  EXPECT_EQ(treadle_device_type_name(-1), nullptr);
  EXPECT_EQ(treadle_kind_name(-1), nullptr);
  EXPECT_EQ(treadle_verdict_name(99), nullptr);
}

TEST(ApiTest, MissingBackEndGivesItsReason) {
  int32_t count = 1;
  const Status status(treadle_device_count(TREADLE_DEVICE_CUDA, &count));
  EXPECT_THAT(status.message(), HasSubstr("cuda back end was not built"));
  EXPECT_EQ(count, 0);
}

}  // namespace
}  // namespace treadle::test
