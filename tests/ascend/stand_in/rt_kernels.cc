// Registers and launches generated kernels. A "binary" is what bin/hivmc makes:
// the lowered kernel's signature, which says how to read the argument block.
// What each program then computes is written again here.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "ascend/stand_in/state.h"
#include "ascend/stand_in/view.h"

extern "C" int aclrtGetDevice(int32_t* device);

namespace treadle::stand_in {
namespace {

constexpr int64_t kControlAddress = 0xC2C0000;
constexpr int kNotSupported = 207000;
constexpr int64_t kSwigluBlock = 1024;

struct RtBinary {
  uint32_t magic, version;
  const char* data;
  uint64_t length;
};

struct KernelImage {
  std::string signature;
  int32_t device = -1;
};

struct KernelTable {
  std::deque<KernelImage> binaries;
  std::map<const void*, const KernelImage*> by_stub;
  std::set<std::string> names;
};

KernelTable& TheKernels() {
  static auto* const kernels = new KernelTable;
  return *kernels;
}

bool HasControlAddress() { return !SocName().starts_with("Ascend950"); }

struct Argument {
  int pointee = -1;
  int64_t integer = 0;
  float real = 0;
};
using Arguments = std::deque<Argument>;

// Empty if the block is not of the signature's size.
Arguments Decode(const std::string& signature, const char* block, size_t size) {
  static const std::map<std::string, int> kPointees = {
      {"memref<?xf32", kF32}, {"memref<?xf16", kF16}, {"memref<?xbf16", kBF16}};
  Arguments arguments;
  size_t offset = 0;
  for (size_t at = 0; (at = signature.find("%arg", at)) != std::string::npos;) {
    at = signature.find(' ', at) + 1;
    const std::string type =
        signature.substr(at, signature.find_first_of(" ,)", at) - at);
    const size_t bytes = type == "f32" || type == "i32" ? 4 : 8;
    offset = (offset + bytes - 1) / bytes * bytes;
    if (offset + bytes > size) return {};
    Argument& argument = arguments.emplace_back();
    if (kPointees.contains(type)) argument.pointee = kPointees.at(type);
    std::memcpy(
        type == "f32" ? static_cast<void*>(&argument.real) : &argument.integer,
        block + offset, bytes);
    offset += bytes;
  }
  return size == (offset + 7) / 8 * 8 ? arguments : Arguments{};
}

Argument TakeArgument(Arguments& arguments) {
  const Argument first = arguments.at(0);
  arguments.pop_front();
  return first;
}

// A kernel's parameters are in the order of their names.
struct KernelRows {
  KernelRows(Arguments& arguments, const Shape& all_extents)
      : pointer(TakeArgument(arguments)),
        extents(all_extents.begin(), all_extents.end() - 1) {
    while (strides.size() < extents.size())
      strides.push_back(TakeArgument(arguments).integer);
  }

  View Piece(int64_t row, int64_t column, int64_t length) const {
    int64_t offset = column;
    for (size_t axis = extents.size(); axis-- > 0; row /= extents[axis]) {
      offset += row % extents[axis] * strides[axis];
    }
    const int64_t bytes = BytesOf(pointer.pointee);
    char* data = reinterpret_cast<char*>(pointer.integer + offset * bytes);
    const bool is_live =
        StandInRequireLive(data, length * bytes, "a generated kernel's row");
    return {data, pointer.pointee, {is_live ? length : 0}, {1}};
  }

  Argument pointer;
  Shape extents, strides;
};

Shape TakeExtents(Arguments& arguments) {
  Shape extents;
  while (arguments.at(0).pointee < 0)
    extents.push_back(TakeArgument(arguments).integer);
  return extents;
}

void RunRmsNorm(Arguments arguments, int64_t blocks) {
  const double eps = TakeArgument(arguments).real;
  const Shape extents = TakeExtents(arguments);
  const int64_t width = extents.back();
  const KernelRows out(arguments, extents), weight(arguments, {width}),
      x(arguments, extents);
  Values weights = weight.Piece(0, 0, TakeArgument(arguments).integer).Load();
  weights.resize(width, 1);
  const int64_t first = TakeArgument(arguments).integer;
  for (int64_t row = first; row < first + blocks; ++row) {
    Values values = x.Piece(row, 0, width).Load();
    values.resize(width);
    double squares = 0;
    for (const double value : values) squares += value * value;
    for (int64_t i = 0; i < width; ++i)
      values[i] *= weights[i] / std::sqrt(squares / width + eps);
    out.Piece(row, 0, width).Store(values);
  }
}

void RunSwiglu(Arguments arguments, int64_t blocks) {
  const Shape extents = TakeExtents(arguments);
  const KernelRows gate(arguments, extents), out(arguments, extents),
      x(arguments, extents);
  const int64_t first = TakeArgument(arguments).integer;
  const int64_t per_row = (extents.back() + kSwigluBlock - 1) / kSwigluBlock;
  for (int64_t block = first; block < first + blocks; ++block) {
    const int64_t row = block / per_row,
                  column = block % per_row * kSwigluBlock;
    const int64_t length = std::min(kSwigluBlock, extents.back() - column);
    Values gates = gate.Piece(row, column, length).Load();
    Values values = x.Piece(row, column, length).Load();
    gates.resize(length);
    values.resize(length);
    for (int64_t i = 0; i < length; ++i)
      values[i] *= gates[i] / (1 + std::exp(-gates[i]));
    out.Piece(row, column, length).Store(values);
  }
}

bool HasEntry(const KernelImage& binary, const std::string& name) {
  return binary.signature.find("@" + name + "(") != std::string::npos;
}

bool IsOfCurrentDevice(const KernelImage& binary) {
  int32_t device = -1;
  return aclrtGetDevice(&device) == 0 && device == binary.device;
}

}  // namespace

STAND_IN_API int rtGetC2cCtrlAddr(uint64_t* address, uint32_t* length) {
  const auto lock = Lock();
  if (const int error = RequireDevice(__func__)) return error;
  if (!HasControlAddress()) return Fail(kNotSupported, "no control address");
  *address = kControlAddress;
  *length = 32;
  return 0;
}

STAND_IN_API int rtDevBinaryRegister(const RtBinary* binary, void** handle) {
  const auto lock = Lock();
  if (const int error = RequireDevice(__func__)) return error;
  if (binary->magic != 0x41415246 || binary->version != 0) {
    return StandInFault("a binary that is not marked as a vector kernel");
  }
  KernelImage& added = TheKernels().binaries.emplace_back();
  added.signature.assign(binary->data, binary->length);
  aclrtGetDevice(&added.device);
  *handle = &added;
  return 0;
}

STAND_IN_API int rtFunctionRegister(void* handle, const void* stub,
                                    const char* unique_name, const void* entry,
                                    uint32_t mode) {
  const auto lock = Lock();
  const auto* binary = static_cast<const KernelImage*>(handle);
  if (!IsOfCurrentDevice(*binary) || mode != 0 ||
      !HasEntry(*binary, static_cast<const char*>(entry))) {
    return StandInFault(
        "rtFunctionRegister with a wrong device, mode or entry");
  }
  if (std::strlen(unique_name) > 49 ||
      !TheKernels().names.insert(unique_name).second ||
      !TheKernels().by_stub.emplace(stub, binary).second) {
    return StandInFault("%s is too long, or it or its stub is in use",
                        unique_name);
  }
  return 0;
}

STAND_IN_API int rtKernelLaunch(const void* stub, uint32_t blocks, void* block,
                                uint32_t size, void* /*cache_control*/,
                                void* stream) {
  const auto lock = Lock();
  const auto found = TheKernels().by_stub.find(stub);
  if (found == TheKernels().by_stub.end() ||
      !IsOfCurrentDevice(*found->second)) {
    return StandInFault("a kernel that was not registered on this device");
  }
  if (blocks == 0 || blocks > 65535)
    return StandInFault("a launch of %u blocks", blocks);
  const KernelImage& binary = *found->second;
  Arguments arguments =
      Decode(binary.signature, static_cast<const char*>(block), size);
  if (arguments.empty())
    return StandInFault("%u bytes of arguments do not fit the kernel", size);
  const size_t grid = arguments.size() - 3;
  if (arguments[0].integer != (HasControlAddress() ? kControlAddress : 0) ||
      arguments[1].integer != 0 || arguments[2].integer != 0 ||
      arguments[grid].integer != blocks || arguments[grid + 1].integer != 1 ||
      arguments[grid + 2].integer != 1) {
    return StandInFault("a wrong control address, lock, workspace or grid");
  }
  arguments.erase(arguments.begin(), arguments.begin() + 3);
  const auto run = HasEntry(binary, "rms_norm") ? RunRmsNorm : RunSwiglu;
  if (run == RunSwiglu && !HasEntry(binary, "swiglu")) {
    return StandInFault("the stand-in does not know this kernel");
  }
  return Enqueue(stream, [=] { run(arguments, blocks); });
}

}  // namespace treadle::stand_in
