#include "selftest/execution.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace treadle::selftest {
namespace {

// Only this much of a workspace is filled with NaN, since vendors ask for tens
// of megabytes that they seldom use.
constexpr size_t kMostPoison = size_t{4} << 20;

[[gnu::always_inline]] inline bool IsRight(double got, Approx expected,
                                           DataType dtype,
                                           bool has_infinities) {
  if (expected.error == AnyValue().error) return true;
  if (!std::isfinite(expected.value)) {
    if (has_infinities && expected.error != 0) return !std::isfinite(got);
    return std::isnan(expected.value) ? std::isnan(got) : got == expected.value;
  }
  // Nothing is known of a finite value that came from an infinite one.
  if (!std::isfinite(expected.error)) return has_infinities;
  return Round(expected.value - expected.error, dtype) <= got &&
         got <= Round(expected.value + expected.error, dtype);
}

Shape Coordinates(const Shape& shape, int64_t index) {
  Shape coordinates(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    coordinates[axis] = index % shape[axis];
    index /= shape[axis];
  }
  return coordinates;
}

// While it lives, AddressSanitizer reports even a read outside the tensors.
class ReadGuard {
#ifdef __SANITIZE_ADDRESS__
 public:
  ReadGuard(const Call& call, std::byte* arena)
      : arena_(arena), bytes_(call.image().size()) {
    if (arena == nullptr) return;
    ASAN_POISON_MEMORY_REGION(arena, bytes_);
    for (const auto& array : call.arrays()) {
      ForEachElement(*array, [&](int64_t, int64_t offset) {
        ASAN_UNPOISON_MEMORY_REGION(arena + call.BufferStart(*array) + offset,
                                    SizeOf(array->dtype));
      });
    }
  }
  ~ReadGuard() {
    if (arena_ != nullptr) ASAN_UNPOISON_MEMORY_REGION(arena_, bytes_);
  }

 private:
  std::byte* arena_;
  size_t bytes_;
#else
 public:
  ReadGuard(const Call& /*call*/, std::byte* /*arena*/) {}
#endif
};

bool IsPoison(const std::vector<std::byte>& bytes) {
  return std::ranges::count(bytes, std::byte{0xff}) == std::ssize(bytes);
}

}  // namespace

DeviceMemory::DeviceMemory(Device device, size_t bytes)
    : type_(static_cast<int32_t>(device.type)), index_(device.index) {
  void* data = nullptr;
  allocation_ = Status(treadle_device_allocate(type_, index_, bytes, &data));
  data_ = static_cast<std::byte*>(data);
}

DeviceMemory::~DeviceMemory() {
  if (data_ != nullptr) treadle_device_free(type_, index_, data_);
}

Status DeviceMemory::Upload(size_t offset, const void* host,
                            size_t bytes) const {
  if (!allocation_.ok()) return allocation_;
  return Status(
      treadle_device_upload(type_, index_, data_ + offset, host, bytes));
}

Status DeviceMemory::Download(size_t offset, void* host, size_t bytes) const {
  if (!allocation_.ok()) return allocation_;
  return Status(
      treadle_device_download(type_, index_, host, data_ + offset, bytes));
}

Execution::Execution(const Call& call, Device device)
    : call_(call),
      device_(device),
      op_(treadle_operator_find(call.op().c_str())),
      memory_(device, call.image().size()),
      image_(call.image().size()) {
  for (const auto& array : call.arrays()) {
    // Frameworks give an empty tensor no address.
    const bool placed = memory_.data() != nullptr && array->count() > 0;
    Tensor& tensor = tensors_.emplace_back(
        placed ? memory_.data() + call.BufferStart(*array) +
                     array->offset * SizeOf(array->dtype)
               : nullptr,
        array->dtype, array->shape, device);
    std::ranges::copy(array->strides, tensor.strides);
  }
  args_.resize(treadle_operator_args_size(op_) / sizeof(uint64_t));
  args_[0] = treadle_operator_args_size(op_);
  for (size_t i = 0; treadle_operator_field(op_, i) != nullptr; ++i) {
    BindField(*treadle_operator_field(op_, i));
  }
}

const Tensor* Execution::HostCopyFor(std::string_view host_field) {
  const Array* original = call_.OriginalOf(host_field);
  if (original == nullptr || device_.type != DeviceType::kAscend)
    return nullptr;
  HostCopy& copy = host_copies_.emplace_back();
  copy.values.assign(original->values.begin(), original->values.end());
  copy.tensor = Tensor(copy.values.data(), kI32, {original->count()});
  return &copy.tensor;
}

void Execution::BindField(const treadle_field& field) {
  uint64_t& member = args_[field.offset / sizeof(uint64_t)];
  if (field.is_host_copy != 0) {
    member = reinterpret_cast<uintptr_t>(HostCopyFor(field.name));
    return;
  }
  if (field.type == TREADLE_FIELD_REAL) {
    member = std::bit_cast<uint64_t>(call_.Scalar(field.name));
    return;
  }
  if (field.type != TREADLE_FIELD_TENSOR &&
      field.type != TREADLE_FIELD_TENSOR_LIST) {
    member = static_cast<int64_t>(call_.Scalar(field.name));
    return;
  }
  std::vector<const treadle_tensor*>& list = lists_.emplace_back();
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const Array& array = *call_.arrays()[i];
    if (array.field == field.name) {
      list.push_back(array.is_null ? nullptr : &tensors_[i]);
    }
  }
  if (list.empty()) return;
  member = field.type == TREADLE_FIELD_TENSOR
               ? reinterpret_cast<uintptr_t>(list[0])
               : reinterpret_cast<uintptr_t>(list.data());
}

Tensor& Execution::tensor(std::string_view field) {
  size_t i = 0;
  while (call_.arrays().at(i)->field != field) ++i;
  return tensors_[i];
}

Status Execution::Restore() {
  return memory_.Upload(0, call_.image().data(), image_.size());
}

Status Execution::ReadBack() {
  return memory_.Download(0, image_.data(), image_.size());
}

Status Execution::Run(Context context,
                      const std::function<void()>& just_before) {
  if (Status restored = Restore(); !restored.ok()) return restored;
  size_t size = 0;
  Status status(treadle_workspace_size(op_, &context, args_.data(), &size));
  if (status.code() == TREADLE_UNSUPPORTED) return status;
  status = size > 0 ? RunWithWorkspace(context, size, just_before)
                    : Launch(context, just_before);
  Status read = ReadBack();
  return status.ok() ? read : status;
}

Status Execution::Launch(const Context& context,
                         const std::function<void()>& just_before) {
  if (just_before) just_before();
  const ReadGuard guard(
      call_, device_.type == DeviceType::kCpu ? memory_.data() : nullptr);
  return Status(treadle_call(op_, &context, args_.data()));
}

Status Execution::RunWithWorkspace(Context context, size_t size,
                                   const std::function<void()>& just_before) {
  // An odd address, since a workspace may have any alignment.
  constexpr size_t kBefore = Call::kGuardBytes + 1;
  static const std::vector<std::byte> poison(kMostPoison, std::byte{0xff});
  std::vector<std::byte> before(kBefore);
  std::vector<std::byte> after(Call::kGuardBytes);
  const DeviceMemory workspace(device_, kBefore + size + after.size());
  Status status =
      workspace.Upload(0, poison.data(), std::min(kBefore + size, kMostPoison));
  if (status.ok()) {
    status = workspace.Upload(kBefore + size, poison.data(), after.size());
  }
  if (!status.ok()) return status;
  context.workspace = workspace.data() + kBefore;
  context.workspace_size = size;
  status = Launch(context, just_before);
  if (status.ok()) status = workspace.Download(0, before.data(), kBefore);
  if (status.ok()) {
    status = workspace.Download(kBefore + size, after.data(), after.size());
  }
  if (!status.ok() || (IsPoison(before) && IsPoison(after))) return status;
  return Status(treadle_fail(TREADLE_INTERNAL_ERROR,
                             "wrote outside its workspace of %zu bytes", size));
}

std::vector<double> Execution::Read(const View& view) const {
  return ReadElements(image_.data() + call_.BufferStart(view), view);
}

std::string Execution::FindWrongElement(const Array& array) const {
  const std::vector<double> got = Read(array);
  size_t first = 0;
  size_t wrong = 0;
  WithDtype(array.dtype, [&](auto dtype) {
    for (size_t i = got.size(); i-- > 0;) {
      if (!IsRight(got[i], array.expected[i], dtype, call_.has_infinities)) {
        first = i;
        ++wrong;
      }
    }
  });
  if (wrong == 0) return "";
  char text[200];
  std::snprintf(text, sizeof(text),
                " is %.9g, not the %s rounding of %.9g +- %.2g (%zu of %zu "
                "wrong; strides ",
                got[first],
                IsInteger(array.dtype) ? "integer" : FormatOf(array.dtype).name,
                array.expected[first].value, array.expected[first].error, wrong,
                got.size());
  return array.field +
         ToString(Coordinates(array.shape, static_cast<int64_t>(first))) +
         text + ToString(array.strides) + ")";
}

std::string Execution::FindStrayWrite() const {
  std::vector<std::byte> allowed = call_.image();
  for (const auto& array : call_.arrays()) {
    if (array->expected.empty()) continue;
    const size_t start = call_.BufferStart(*array);
    const int64_t size = SizeOf(array->dtype);
    std::byte* const to = allowed.data() + start;
    const std::byte* const from = image_.data() + start;
    if (array->strides == DenseStrides(array->shape)) {
      const int64_t first = array->offset * size;
      std::memcpy(to + first, from + first, array->count() * size);
      continue;
    }
    ForEachElement(*array, [&](int64_t, int64_t offset) {
      std::memcpy(to + offset, from + offset, size);
    });
  }
  if (std::memcmp(allowed.data(), image_.data(), image_.size()) == 0) return "";
  const int64_t at =
      std::ranges::mismatch(allowed, image_).in1 - allowed.begin();
  const auto distance = [&](const auto& array) {
    return at - static_cast<int64_t>(call_.BufferStart(*array));
  };
  // The last buffer that starts before the byte, or within half a guard of it.
  const Array& nearest =
      **std::ranges::min_element(call_.arrays(), {}, [&](const auto& array) {
        return static_cast<uint64_t>(distance(array)) + Call::kGuardBytes / 2;
      });
  return "wrote outside the outputs, at byte " +
         std::to_string(distance(&nearest)) + " of the buffer of " +
         nearest.field;
}

std::string Execution::FindFault() const {
  for (const auto& array : call_.arrays()) {
    if (array->expected.empty()) continue;
    std::string fault = FindWrongElement(*array);
    if (!fault.empty()) return fault;
  }
  return FindStrayWrite();
}

}  // namespace treadle::selftest
