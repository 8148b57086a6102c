// Spoils valid calls of every operator through the C ABI. Each must fail with a
// message that names the operator, and write nothing.
#include <algorithm>
#include <bit>
#include <set>

#include "cpp/providers/support.h"

namespace treadle::selftest {
namespace {

struct TensorFault {
  const char* name;
  void (*apply)(Tensor&);
  treadle_status status = TREADLE_INVALID_ARGUMENT;
};

void ResizeFirstAxis(Tensor& t, int64_t extent, int64_t stride) {
  t.rank = std::max(t.rank, 1);
  t.shape[0] = extent;
  t.strides[0] = stride;
}

constexpr TensorFault kTensorFaults[] = {
    {"dtype -1", [](Tensor& t) { t.dtype = -1; }, TREADLE_INVALID_TYPE},
    {"dtype 13", [](Tensor& t) { t.dtype = 13; }, TREADLE_INVALID_TYPE},
    {"dtype 42", [](Tensor& t) { t.dtype = 42; }, TREADLE_INVALID_TYPE},
    {"float64", [](Tensor& t) { t.dtype = TREADLE_FLOAT64; },
     TREADLE_INVALID_TYPE},
    {"int16", [](Tensor& t) { t.dtype = TREADLE_INT16; }, TREADLE_INVALID_TYPE},
    {"rank -1", [](Tensor& t) { t.rank = -1; }},
    {"rank 9", [](Tensor& t) { t.rank = 9; }},
    {"null data", [](Tensor& t) { t.data = nullptr; }},
    {"negative extent", [](Tensor& t) { ResizeFirstAxis(t, -2, 1); }},
    {"most negative extent",
     [](Tensor& t) { ResizeFirstAxis(t, INT64_MIN, 1); }},
    {"count overflows", [](Tensor& t) { ResizeFirstAxis(t, INT64_MAX, 0); }},
    {"offset overflows", [](Tensor& t) { ResizeFirstAxis(t, 3, INT64_MAX); }},
    {"offset underflows", [](Tensor& t) { ResizeFirstAxis(t, 2, INT64_MIN); }},
    {"below address 0",
     [](Tensor& t) { ResizeFirstAxis(t, 2, -(int64_t{1} << 56)); }},
    {"unknown device", [](Tensor& t) { t.device_type = 99; }},
    {"negative device index", [](Tensor& t) { t.device_index = -1; }},
    {"another type of device", [](Tensor& t) { t.device_type ^= 1; }},
    {"another device index", [](Tensor& t) { t.device_index += 1; }},
    {"struct_size 0", [](Tensor& t) { t.struct_size = 0; }},
    {"short struct_size", [](Tensor& t) { t.struct_size -= 8; }},
    {"garbage struct_size", [](Tensor& t) { t.struct_size = SIZE_MAX; }}};

// A valid call, to be spoilt in one way at a time.
class Victim {
 public:
  Victim(const Case& c, Device device)
      : call_(Solved(c)), execution_(call_, device) {
    EXPECT_TRUE(execution_.Restore().ok());
  }
  ~Victim() {
    EXPECT_TRUE(execution_.ReadBack().ok() &&
                execution_.image() == call_.image())
        << call_.op() << " wrote something";
  }

  const Call& call() const { return call_; }
  Execution& execution() { return execution_; }

  void ExpectError(const std::string& what, const Context* context,
                   const void* args, treadle_status expected,
                   const std::string& named = "") {
    size_t size = 0;
    for (const Status& status :
         {Status(treadle_workspace_size(execution_.op(), context, args, &size)),
          Status(treadle_call(execution_.op(), context, args))}) {
      EXPECT_TRUE(status.code() == expected &&
                  status.message().starts_with(call_.op() + ":") &&
                  status.message().find(named) != std::string::npos)
          << call_.op() << ", " << named << ", " << what << ": status "
          << status.code() << ", " << status.message();
    }
  }

  template <typename Spoil>
  void SpoilTensor(size_t index, const std::string& what, Spoil spoil,
                   treadle_status expected = TREADLE_INVALID_ARGUMENT,
                   bool named = true) {
    Tensor& tensor = execution_.tensors()[index];
    const Tensor valid = tensor;
    spoil(tensor);
    ExpectError(what, nullptr, execution_.args().data(), expected,
                named ? call_.arrays()[index]->field : "");
    tensor = valid;
  }

  void SpoilMember(const treadle_field& field, uint64_t bits) {
    std::vector<uint64_t> args = execution_.args();
    args[field.offset / 8] = bits;
    ExpectError(std::to_string(bits), nullptr, args.data(),
                TREADLE_INVALID_ARGUMENT, field.name);
  }

 private:
  Call call_;
  Execution execution_;
};

class InvalidCallTest : public TargetTest {
 protected:
  void ForEachVictim(void (*spoil)(Victim&)) {
    for (const std::string& op : AllOperators()) {
      for (const Case& c : CasesOfEveryTensor(op)) {
        Victim victim(c, device());
        // Unspoilt, it passes.
        size_t size = 0;
        Served(Status(treadle_workspace_size(victim.execution().op(), nullptr,
                                             victim.execution().args().data(),
                                             &size)));
        spoil(victim);
      }
    }
  }
};

TEST_P(InvalidCallTest, MalformedTensor) {
  ForEachVictim([](Victim& v) {
    const bool any_dtype = v.call().op() == "stream_probe";
    for (size_t i = 0; i < v.call().arrays().size(); ++i) {
      // An empty tensor may have any address.
      if (v.call().arrays()[i]->is_null ||
          (v.call().arrays()[i]->field == "others" &&
           v.call().arrays()[i]->count() == 0))
        continue;
      for (const TensorFault& fault : kTensorFaults) {
        if (any_dtype && fault.status == TREADLE_INVALID_TYPE) continue;
        // A lone tensor has no other to disagree with.
        if (v.call().arrays().size() == 1 &&
            std::string_view(fault.name).starts_with("another"))
          continue;
        v.SpoilTensor(i, fault.name, fault.apply, fault.status,
                      !std::string_view(fault.name).starts_with("another"));
      }
      if (SizeOf(v.call().arrays()[i]->dtype) == 1) continue;
      v.SpoilTensor(i, "odd address",
                    [](Tensor& t) { t.data = static_cast<char*>(t.data) + 1; });
    }
  });
}

TEST_P(InvalidCallTest, ShapesThatDisagree) {
  ForEachVictim([](Victim& v) {
    for (size_t i = 0;
         v.call().arrays().size() > 1 && i < v.call().arrays().size(); ++i) {
      const Array& array = *v.call().arrays()[i];
      // A table, logits or a matrix to be padded may have other numbers of
      // columns.
      if (array.is_null || array.count() == 0 || array.field == "block_table" ||
          array.field == "others" || array.field == "logits") {
        continue;
      }
      // Nothing else counts the sequences, and a device's offsets are not read.
      if (array.field == "query_starts" &&
          v.call().op().starts_with("attention") &&
          v.call().Find("key_starts") == nullptr) {
        continue;
      }
      v.SpoilTensor(
          i, "a longer last axis",
          [](Tensor& t) {
            if (t.rank == 0) return ResizeFirstAxis(t, 2, 1);
            t.shape[t.rank - 1] += 1;
            for (int axis = 0; axis + 1 < t.rank; ++axis) t.strides[axis] *= 2;
          },
          TREADLE_INVALID_ARGUMENT, false);
    }
  });
}

TEST_P(InvalidCallTest, OutputThatOverlaps) {
  ForEachVictim([](Victim& v) {
    const auto& arrays = v.call().arrays();
    for (size_t i = 0; i < arrays.size(); ++i) {
      if (arrays[i]->is_null || arrays[i]->count() == 0 ||
          !IsWritten(v.call(), *arrays[i]))
        continue;
      for (size_t axis = 0; axis < arrays[i]->shape.size(); ++axis) {
        if (arrays[i]->shape[axis] < 2) continue;
        v.SpoilTensor(i, "stride 0", [&](Tensor& t) { t.strides[axis] = 0; });
      }
      for (size_t j = 0; j < arrays.size(); ++j) {
        if (j == i || arrays[j]->is_null ||
            arrays[j]->count() * SizeOf(arrays[j]->dtype) <= 16)
          continue;
        v.SpoilTensor(i, "inside " + arrays[j]->field, [&](Tensor& t) {
          t.data = static_cast<char*>(v.execution().tensors()[j].data) + 16;
        });
      }
    }
  });
}

TEST_P(InvalidCallTest, NullOrSenselessMember) {
  ForEachVictim([](Victim& v) {
    for (size_t i = 0; const treadle_field* field =
                           treadle_operator_field(v.execution().op(), i);
         ++i) {
      const std::string_view name = field->name;
      if (field->type == TREADLE_FIELD_TENSOR ||
          field->type == TREADLE_FIELD_TENSOR_LIST) {
        if (field->is_optional == 0) v.SpoilMember(*field, 0);
      } else if (field->type == TREADLE_FIELD_REAL) {
        v.SpoilMember(*field, std::bit_cast<uint64_t>(kNaN));
        if (name == "limit") continue;  // An infinite one clamps nothing.
        v.SpoilMember(*field, std::bit_cast<uint64_t>(kInfinity));
        // Finite, but not as the f32 that kernels get.
        v.SpoilMember(*field, std::bit_cast<uint64_t>(1e300));
      } else if (field->type != TREADLE_FIELD_FLAG && name != "ignore_index" &&
                 (name != "step" || v.call().Find("steps") == nullptr)) {
        v.SpoilMember(*field, static_cast<uint64_t>(INT64_MIN));
        v.SpoilMember(*field, static_cast<uint64_t>(-9));
      }
    }
  });
}

TEST_P(InvalidCallTest, StructOfTheWrongSize) {
  ForEachVictim([](Victim& v) {
    std::vector<uint64_t> args = v.execution().args();
    const size_t size = args[0];
    v.ExpectError("null", nullptr, nullptr, TREADLE_INVALID_ARGUMENT);
    // A struct of the operator's first release is the smallest that is taken.
    size_t first_size = 8;
    for (size_t i = 0;
         const auto* field = treadle_operator_field(v.execution().op(), i);
         ++i) {
      if (field->is_appended == 0) first_size += 8;
    }
    args.push_back(1);
    for (const size_t wrong :
         {size_t{0}, first_size - 8, size + 1, size + 8, SIZE_MAX}) {
      args[0] = wrong;
      v.ExpectError(std::to_string(wrong), nullptr, args.data(),
                    TREADLE_INVALID_ARGUMENT, "struct_size");
    }
    for (const Context& context :
         {Context{.struct_size = 0},
          {.struct_size = offsetof(Context, thread_count)},
          {.provider = "nobody"},
          {.thread_count = -1}}) {
      v.ExpectError("the context", &context, v.execution().args().data(),
                    TREADLE_INVALID_ARGUMENT);
    }
  });
}

TEST_P(InvalidCallTest, DeviceThatDoesNotExist) {
  ForEachVictim([](Victim& v) {
    for (Tensor& tensor : v.execution().tensors()) tensor.device_index = 1000;
    v.ExpectError("index 1000", nullptr, v.execution().args().data(),
                  TREADLE_INVALID_ARGUMENT, "1000");
  });
}

TEST_P(ProviderTest, ShortWorkspaceIsAnError) {
  for (const Case& c : AcceptedCasesAndThoseOfEveryTensor()) {
    Victim victim(c, device());
    Execution& execution = victim.execution();
    Context with = context();
    size_t size = 0;
    if (!Served(Status(treadle_workspace_size(
            execution.op(), &with, execution.args().data(), &size))) ||
        size == 0) {
      continue;
    }
    const DeviceMemory workspace(device(), size);
    with.workspace = workspace.data();
    with.workspace_size = size - 1;
    const Status status(
        treadle_call(execution.op(), &with, execution.args().data()));
    EXPECT_EQ(status.code(), TREADLE_WORKSPACE_TOO_SMALL) << c.Name();
    EXPECT_THAT(status.message(), HasSubstr(c.op));
  }
}

TEST_P(DeviceTest, StructFromALaterReleaseWorksWhileItsNewMembersAreZero) {
  for (const std::string& op : AllOperators()) {
    const Call call = Solved(SmallCase(op));
    Execution execution(call, device());
    execution.args().push_back(0);
    execution.args()[0] += 8;
    if (Served(execution.Run())) {
      EXPECT_EQ(execution.FindFault(), "") << op;
    }
  }
}

TEST_P(ProviderTest, IndexOutOfRangeIsAnErrorOnTheCpuAndNaNOnADevice) {
  for (const std::string& op : Implemented()) {
    for (const char* options : {"out_of_range", "out_of_range int32"}) {
      Case c = SmallCase(op);
      c.options = options;
      if (!Describe(c).out_of_range) continue;
      for (c.seed = 0; c.seed < 6; ++c.seed) ExpectRight(c);
    }
  }
}

TEST(InvalidCallCoverageTest, EachTensorOfIndicesHasACaseOutOfRange) {
  // These hold codes, seeds, counts or any bytes.
  const std::set<std::string> others = {"weight",  "offsets", "seeds",
                                        "top_ks",  "source0", "source1",
                                        "source2", "source3"};
  std::set<std::string> unspoilt;
  for (const std::string& op : AllOperators()) {
    if (std::ranges::any_of(AllCases(), [&](const Case& c) {
          return c.quick && c.op == op && Describe(c).out_of_range;
        })) {
      continue;
    }
    for (const Case& c : CasesOfEveryTensor(op)) {
      const Call call = Describe(c);
      for (const auto& array : call.arrays()) {
        if ((array->dtype == kI32 || array->dtype == kI64) &&
            !IsWritten(call, *array) && !others.contains(array->field)) {
          unspoilt.insert(op + "." + array->field);
        }
      }
    }
  }
  EXPECT_THAT(unspoilt, ::testing::IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(, InvalidCallTest, ::testing::ValuesIn(kDevices),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace treadle::selftest
