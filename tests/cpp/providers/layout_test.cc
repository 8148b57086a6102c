// Layouts and sizes on which other libraries have gone wrong, for every
// operator.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "cpp/providers/support.h"

namespace treadle::selftest {
namespace {

// A rotation that writes FP8 tiles takes matrices.
bool RotatesHeads(const std::string& op) {
  return op.find("rotary") != std::string::npos && !op.ends_with("_tiles");
}

// The operators whose cases' shapes are plain rows.
std::vector<std::string> RowOperators() {
  std::vector<std::string> ops;
  for (const std::string& op : AllOperators()) {
    if (SmallCase(op).shape == SmallCase("rms_norm").shape) ops.push_back(op);
  }
  return ops;
}

// More than 32 bits of addresses, of which a test touches a few pages.
class VastMemory {
 public:
  VastMemory(Device device, size_t bytes) : device_(device), bytes_(bytes) {
    if (device.type != DeviceType::kCpu) {
      data_ = owned_.emplace(device, bytes).data();
      return;
    }
    void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped != MAP_FAILED) data_ = static_cast<std::byte*>(mapped);
  }
  ~VastMemory() {
    if (!owned_ && data_ != nullptr) munmap(data_, bytes_);
  }

  std::byte* data() const { return data_; }
  void Upload(size_t at, const std::byte* host, size_t bytes) const {
    ASSERT_EQ(
        treadle_device_upload(type(), device_.index, data_ + at, host, bytes),
        TREADLE_OK);
  }
  void Download(size_t at, std::byte* host, size_t bytes) const {
    ASSERT_EQ(
        treadle_device_download(type(), device_.index, host, data_ + at, bytes),
        TREADLE_OK);
  }

 private:
  int32_t type() const { return static_cast<int32_t>(device_.type); }

  Device device_;
  size_t bytes_;
  std::optional<DeviceMemory> owned_;
  std::byte* data_ = nullptr;
};

class LayoutTest : public TargetTest {
 protected:
  // Runs with one axis of one dense tensor stretched over `reach` elements.
  // Each entry of the axis lies in its own copy of the tensor.
  void ExpectRightWhenStretched(const Call& call, size_t index, size_t axis,
                                int64_t reach, const VastMemory& vast) {
    const Array& array = *call.arrays()[index];
    SCOPED_TRACE(call.op() + ", axis " + std::to_string(axis) + " of " +
                 array.field);
    const int64_t extent = array.shape[axis];
    const int64_t size = SizeOf(array.dtype);
    const int64_t stretch = (reach / (extent - 1) + 255) / 256 * 256;
    const size_t start = call.BufferStart(array);
    std::vector<std::byte> copy(array.count() * size);
    for (int64_t i = 0; i < extent; ++i) {
      vast.Upload(i * stretch * size, &call.image()[start], copy.size());
    }
    Execution execution(call, device());
    execution.tensors()[index].data = vast.data();
    execution.tensors()[index].strides[axis] += stretch;
    if (!Served(execution.Run(context()))) return;
    const size_t run = array.strides[axis] * size;
    for (int64_t i = 0; i < extent; ++i) {
      vast.Download(i * stretch * size, copy.data(), copy.size());
      for (size_t at = i * run; at < copy.size(); at += extent * run) {
        std::memcpy(&execution.image()[start + at], &copy[at], run);
      }
    }
    EXPECT_EQ(execution.FindFault(), "");
  }

  // Runs some rows of a batch alone, and compares them with the whole's.
  void ExpectSameRows(const Case& c, const Call& call, const Execution& whole,
                      int64_t start, int64_t length) {
    const int64_t batch = c.shape[0];
    Execution part(call, device());
    for (Tensor& tensor : part.tensors()) {
      if (tensor.shape[0] == batch) tensor = tensor.Slice(0, start, length);
    }
    if (!Served(part.Run(context()))) return;
    for (const auto& array : call.arrays()) {
      if (array->shape[0] != batch) continue;
      const int64_t row = array->strides[0] * SizeOf(array->dtype);
      const size_t first = call.BufferStart(*array) + start * row;
      EXPECT_EQ(std::memcmp(&part.image()[first], &whole.image()[first],
                            length * row),
                0)
          << c.Name() << ": " << length << " rows of " << array->field
          << " from " << start;
    }
  }
};

TEST_P(LayoutTest, OffsetsPassThirtyTwoBits) {
  // A GPU must really hold the memory, so it gets only past the signed range.
  const int64_t reach = int64_t{1} << (OnCpu() ? 32 : 31);
  const int64_t widest = OnCpu() ? 8 : 4;
  const VastMemory vast(device(), reach * widest + (1 << 24));
  if (vast.data() == nullptr) GTEST_SKIP() << "too little memory";
  for (const std::string& op : Implemented()) {
    for (const Case& c : CasesOfEveryTensor(op)) {
      const Call call = Solved(c);
      for (size_t i = 0; i < call.arrays().size(); ++i) {
        const Array& array = *call.arrays()[i];
        const bool must_be_dense =
            op == "stream_probe" || array.field.starts_with("raw_") ||
            (op.starts_with("attention_fp8") && array.field == "out");
        if (must_be_dense || SizeOf(array.dtype) > widest) continue;
        for (size_t axis = 0; axis < array.shape.size(); ++axis) {
          if (array.shape[axis] < 2) continue;
          ASSERT_NO_FATAL_FAILURE(
              ExpectRightWhenStretched(call, i, axis, reach, vast));
        }
      }
    }
  }
}

TEST_P(LayoutTest, PagesOffsetPassesThirtyTwoBits) {
  constexpr int64_t kStride = int64_t{1} << 20;
  constexpr int64_t kPage = 4097;
  constexpr int64_t kWidth = 64;
  if (Implemented({"paged_attention"}).empty()) return;
  const VastMemory vast(device(), (kPage + 1) * kStride);
  if (vast.data() == nullptr) GTEST_SKIP() << "too little memory";
  // Page 1 is where the offset lands if it wraps.
  for (const auto& [page, value] : {std::pair{kPage, 1}, {1, 2}}) {
    std::byte row[kWidth];
    for (std::byte& element : row) Store(value, kFp8, &element);
    vast.Upload(page * kStride, row, kWidth);
  }
  Given given("paged_attention");
  given.In("query", kBF16, {1, 1, kWidth}, Numbers{0.0})
      .In("key_cache", kFp8, {1, 16, 1, kWidth}, Numbers{0.0})
      .In("value_cache", kFp8, {1, 16, 1, kWidth}, Numbers{0.0})
      .In("block_table", kI32, {1, 1}, Numbers{kPage})
      .In("lengths", kI32, {1}, Numbers{1.0})
      .Out("out", kBF16, {1, 1, kWidth});
  given.call().Materialize();
  Execution execution(given.call(), device());
  for (const char* field : {"key_cache", "value_cache"}) {
    Tensor& cache = execution.tensor(field);
    cache.data = vast.data();
    cache.shape[0] = kPage + 1;
    cache.strides[0] = kStride;
  }
  if (Served(execution.Run(context()))) {
    EXPECT_THAT(execution.Read(given.call()["out"]), Each(1));
  }
}

TEST_P(LayoutTest, UnalignedStorage) {
  for (const std::string& op : Implemented()) {
    for (Case c : CasesOfEveryTensor(op)) {
      c.layout = Layout::kUnaligned;
      ExpectRight(c);
    }
  }
}

TEST_P(LayoutTest, StoresStopAtTheEndOfAnOddRow) {
  for (const std::string& op : Implemented(RowOperators())) {
    ExpectRight({op, {7, 769}, kF16});
    ExpectRight({op, {7, 769}, kF16, Layout::kRagged});
  }
}

TEST_P(LayoutTest, SlicesOfAFusedQkv) {
  for (const std::string& op : Implemented()) {
    if (!RotatesHeads(op)) continue;
    ExpectRight({op, {1, 2, 2, 1, 8}, kBF16, Layout::kDense, "fused in_place"});
  }
  // Strides (32, 8, 1): the heads of two tokens do not flatten into rows.
  Given given("rms_norm");
  Call& call = given.call();
  const View query = call.Allocate(kBF16, {2, 2, 8}, {32, 8, 1});
  call.Add("x", query,
           [](int64_t i) { return i / 8 % 2 == 0 ? 2 + i / 8 : -i / 8; });
  call.Add("out", query);
  given.In("weight", kBF16, {8}, Numbers{1.0});
  std::vector<double> signs(16, 1);
  std::fill(signs.begin() + 8, signs.end(), -1);
  ExpectValues(given, {{"out", signs}});
}

TEST_P(LayoutTest, StrideOfAnAxisOfOneEntryMeansNothing) {
  std::vector<Case> cases = {{"multi_tensor_adam", {1, 2, 1, 100}},
                             {"linear", {1, 1, 8, 16}},
                             {"gemm", {1, 8, 1, 16}},
                             {"gemm", {2, 1, 8, 1}},
                             {"linear_backward", {1, 1, 8, 16}},
                             {"gemm_backward", {1, 8, 1, 16}},
                             {"linear_cross_entropy", {1, 16, 8}},
                             {"linear_log_probs", {1, 16, 8}},
                             {"linear_log_probs_backward", {1, 16, 8}},
                             {"decode_attention", {1, 1, 1, 1, 64}},
                             {"attention", {1, 1, 1, 1, 1, 64, 64}},
                             {"attention", {1, 20, 20, 1, 1, 64, 64}},
                             {"attention_backward", {1, 1, 1, 1, 1, 64, 64}},
                             {"attention_backward", {1, 20, 20, 1, 1, 64, 64}},
                             {"write_cache", {1, 1, 64, 64, 1}},
                             {"paged_attention", {1, 1, 1, 1, 1, 64, 64, 1}}};
  for (const std::string& op : AllOperators()) {
    if (RotatesHeads(op)) cases.push_back({op, {1, 1, 1, 1, 64}});
  }
  for (const std::string& op : RowOperators())
    cases.push_back({op, {2, 1, 128}});
  for (const Case& c : cases) {
    const Call call = Solved(c);
    Execution execution(call, device());
    if (!Served(execution.Run(context()))) continue;
    const std::vector<std::byte> usual = execution.image();
    const char* provider = context().provider;
    const bool may_vary =
        provider != nullptr && !PromisesSameBits(call, provider);
    for (const int64_t stride :
         {int64_t{0}, int64_t{1}, int64_t{-3}, int64_t{1} << 50}) {
      for (Tensor& tensor : execution.tensors()) {
        for (int axis = 0; axis < tensor.rank; ++axis) {
          if (tensor.shape[axis] == 1) tensor.strides[axis] = stride;
        }
      }
      const Status status = execution.Run(context());
      EXPECT_TRUE(status.ok() && (may_vary ? execution.FindFault().empty()
                                           : execution.image() == usual))
          << c.Name() << ", stride " << stride << ": " << status.message()
          << execution.FindFault();
    }
  }
}

TEST_P(LayoutTest, RowsBitsDoNotDependOnTheBatch) {
  constexpr int64_t kBatch = 257;
  std::vector<Case> cases;
  for (const std::string& op : Implemented(RowOperators())) {
    // f32 results show a change of order that 16 bits would mostly hide.
    if (op.find("rms_norm") != std::string::npos ||
        op.find("softmax") != std::string::npos) {
      cases.push_back({op, {kBatch, 1, 4096}, kBF16, Layout::kDense, "rstd"});
      cases.push_back({op, {kBatch, 1, 512}, kF32});
    }
    if (op.find("softmax") != std::string::npos && !OnCpu()) {
      // On a GPU so many rows get one warp each, and fewer get four.
      cases.push_back({op, {1100, 1, 1500}, kF16});
      cases.push_back({op, {1100, 1, 1504}, kF16});
    }
    // There a thread holds four packs of so many odd rows, and two of fewer.
    if (!OnCpu() &&
        (op.find("softmax") != std::string::npos || op.ends_with("_fp8")))
      cases.push_back({op, {1100, 1, 2001}, kF16});
    // The gated norm has other kernels for a million values than for a few
    // rows.
    if (!OnCpu() && op.starts_with("gated_rms_norm")) {
      for (const int64_t width : {128, 512, 896, 5120})
        cases.push_back({op, {1000000 / width + kBatch, 1, width}, kF16});
    }
    cases.push_back(
        {op, {kBatch, 1, 128}, kBF16, Layout::kDense, "rstd f32_out"});
    cases.push_back({op, {kBatch, 1, 40}, kF32});
  }
  for (const std::string& op : Implemented()) {
    if (!RotatesHeads(op)) continue;
    cases.push_back({op, {kBatch, 1, 2, 1, 128}, kF32});
  }
  for (const Case& c : cases) {
    Call call = Describe(c);
    call.Materialize();
    Execution whole(call, device());
    if (!Served(whole.Run(context()))) continue;
    const std::pair<int64_t, int64_t> windows[] = {
        {0, 1}, {256, 1}, {1, 7}, {2, 255}, {0, 256}};
    for (const auto& [start, length] : windows) {
      ExpectSameRows(c, call, whole, start, length);
    }
  }
}

TEST_P(LayoutTest, SizesAtWhichAGpuChangesItsKernel) {
  if (device().type != DeviceType::kCuda) GTEST_SKIP() << "it is for a GPU";
  for (const std::string& op : Implemented(RowOperators())) {
    if (op.ends_with("norm_backward")) {
      // Few rows take one kernel, whose blocks fit both the rows and the width.
      for (const int64_t rows : {1, 2, 32, 33, 100, 128, 129}) {
        for (const int64_t width : {8, 136, 1280, 8192, 8200})
          ExpectRight({op, {rows, width}, kBF16});
      }
      ExpectRight({op, {900, 2880}, kF16});  // Its blocks prefetch.
    }
    // So many odd rows are prefetched, or taken four packs at a time.
    ExpectRight({op, {1, 1100, 4099}, kF16});
  }
  ExpectRight({"qk_norm_rotary_backward", {2, 2100, 16, 8, 64}, kF16});
}

TEST_P(LayoutTest, GradientsRepeatTheirBits) {
  for (const std::string& op : Implemented(RowOperators())) {
    if (op.ends_with("norm_backward")) ExpectRight({op, {4096, 64}, kF32});
  }
  ExpectRight({"qk_norm_rotary_backward", {1, 2048, 1, 1, 64}, kF32});
  ExpectRight({"linear_backward", {4096, 8, 64}, kF32, Layout::kDense, "bias"});
}

// As the gradient of a sum is. The roundings of equal terms do not cancel.
TEST_P(LayoutTest, BiasGradientOfOneRepeatedRow) {
  for (const int64_t rows : {80, 250, 1000}) {
    ExpectRight({"linear_backward",
                 {rows, 64, 0},
                 kF32,
                 Layout::kBroadcast,
                 "bias no_right_grad"});
  }
}

// Takes 16 GiB of a GPU's memory.
TEST_P(DeviceTest, MoreThanTwoToTheThirtyOneElements) {
  if (OnCpu()) GTEST_SKIP() << "too much memory for the CPU";
  constexpr int64_t kCount = (int64_t{1} << 31) + 8;
  constexpr int64_t kSpan = 2 * kCount + 240;
  const DeviceMemory memory(device(), 4 * kSpan);
  if (memory.data() == nullptr) GTEST_SKIP() << "too little memory";
  const auto part = [&](int index, const Shape& shape) {
    return Tensor(memory.data() + index * kSpan, kBF16, shape, device());
  };
  // Only the ends are set and read: no element depends on a distant one.
  constexpr int64_t kEnds[] = {0, 2 * (kCount - 16)};
  std::byte bytes[32];
  const auto set_ends = [&](int index, double value) {
    for (int i = 0; i < 16; ++i) Store(value, kBF16, bytes + 2 * i);
    for (const int64_t end : kEnds) {
      Served(memory.Upload(index * kSpan + end, bytes, sizeof(bytes)));
    }
  };
  const auto expect_ends = [&](int index, double value) {
    for (const int64_t end : kEnds) {
      Served(memory.Download(index * kSpan + end, bytes, sizeof(bytes)));
      EXPECT_THAT(ReadElements(bytes, {kBF16, {16}, {1}}), Each(value)) << end;
    }
  };
  const DeviceMemory workspace(device(), 1 << 24);
  const Context context{.workspace = workspace.data(),
                        .workspace_size = 1 << 24};
  const Tensor flat[] = {part(0, {kCount}), part(1, {kCount}),
                         part(2, {kCount}), part(3, {kCount})};
  const treadle_tensor* const lists[] = {&flat[0], &flat[1], &flat[2],
                                         &flat[3]};
  for (int i = 0; i < 4; ++i) set_ends(i, i < 2 ? 1 : 0);
  Served(MultiTensorAdam(context, {.count = 1,
                                   .grads = &lists[0],
                                   .params = &lists[1],
                                   .exp_avgs = &lists[2],
                                   .exp_avg_sqs = &lists[3],
                                   .lr = 0.1}));
  expect_ends(1, 0.8984375);

  set_ends(1, 32);
  Served(Swiglu(context, {.x = lists[0], .gate = lists[1], .out = lists[2]}));
  expect_ends(2, 32);

  const Tensor rows = part(2, {kCount / 8, 8});
  Served(RmsNorm(context, {.x = &rows, .out = &rows}));
  expect_ends(2, 1);
}

INSTANTIATE_TEST_SUITE_P(, LayoutTest, ::testing::ValuesIn(kProviders),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace treadle::selftest
