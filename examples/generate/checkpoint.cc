#include "checkpoint.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <set>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "json.h"

namespace generate {
namespace {

using treadle::DataType;

// Up to here a JSON number is exact.
constexpr int64_t kMaxExact = int64_t{1} << 53;

[[noreturn]] void Fail(const std::string& problem) {
  throw std::runtime_error(problem);
}

constexpr std::pair<const char*, DataType> kDtypeNames[] = {
    {"F32", DataType::kFloat32},   {"F16", DataType::kFloat16},
    {"BF16", DataType::kBFloat16}, {"F8_E4M3", DataType::kFloat8E4M3FN},
    {"I8", DataType::kInt8},       {"I32", DataType::kInt32},
    {"I64", DataType::kInt64}};

// As in "F32 or F16".
std::string NamesOf(const Dtypes& dtypes) {
  std::string text;
  for (const auto& [name, dtype] : kDtypeNames) {
    if (std::ranges::count(dtypes, dtype) > 0)
      text += (text.empty() ? "" : " or ") + std::string(name);
  }
  return text;
}

DataType ParseDtype(const Json& entry) {
  const std::string stored = entry.At("dtype").String();
  for (const auto& [name, dtype] : kDtypeNames) {
    if (stored == name) return dtype;
  }
  Fail(entry.name() + " has dtype " + stored + ", which is not supported");
}

StoredTensor ParseTensor(const Json& entry, std::string_view data) {
  StoredTensor tensor{ParseDtype(entry), {}, {}};
  int64_t bytes = SizeOf(tensor.dtype);
  bool overflows = false;
  for (const Json& extent : entry.At("shape").Items()) {
    tensor.shape.push_back(extent.Integer(0, kMaxExact));
    overflows |= __builtin_mul_overflow(bytes, tensor.shape.back(), &bytes);
  }
  const std::vector<Json> offsets = entry.At("data_offsets").Items();
  if (offsets.size() != 2) Fail(entry.name() + " must have two data_offsets");
  const int64_t begin = offsets[0].Integer(0, kMaxExact);
  const int64_t end = offsets[1].Integer(begin, kMaxExact);
  if (overflows || end - begin != bytes) {
    Fail(entry.name() + " has " + std::to_string(end - begin) +
         " bytes, which do not fit its shape " + Describe(tensor.shape));
  }
  if (std::cmp_greater(end, data.size())) {
    Fail("the file is truncated: " + entry.name() + " ends at byte " +
         std::to_string(end) + " of data that has " +
         std::to_string(data.size()));
  }
  tensor.bytes = data.substr(begin, bytes);
  return tensor;
}

std::set<std::string> ParseShardNames(std::string_view text) {
  const Json index = Json::Parse(text);
  std::set<std::string> names;
  for (const Json& shard : index.At("weight_map").Members()) {
    if (shard.String().find('/') != std::string::npos) {
      Fail("the shard " + shard.String() + " is not in the model's folder");
    }
    names.insert(shard.String());
  }
  return names;
}

}  // namespace

std::string Describe(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t extent : shape) {
    text += (text.empty() ? "" : ", ") + std::to_string(extent);
  }
  return "[" + text + "]";
}

void RequireShape(const std::string& name, const StoredTensor& tensor,
                  const std::vector<int64_t>& shape) {
  if (tensor.shape == shape) return;
  Fail(name + " has shape " + Describe(tensor.shape) +
       ", but config.json implies " + Describe(shape));
}

bool IsAllZero(const StoredTensor& tensor) {
  return tensor.bytes.find_first_not_of('\0') == std::string_view::npos;
}

StoredTensors ParseSafetensors(std::string_view file) {
  uint64_t header_size = 0;
  if (file.size() < sizeof(header_size))
    Fail("the file is truncated: it has no header");
  std::memcpy(&header_size, file.data(), sizeof(header_size));
  file.remove_prefix(sizeof(header_size));
  if (header_size > kMaxJsonBytes) {
    Fail("the file is not safetensors, or its header exceeds the limit of " +
         std::to_string(kMaxJsonBytes) + " bytes");
  }
  if (header_size > file.size()) {
    Fail("the file is truncated: its header needs " +
         std::to_string(header_size) + " bytes, and " +
         std::to_string(file.size()) + " follow");
  }
  const Json header = Json::Parse(file.substr(0, header_size));
  StoredTensors tensors;
  for (const Json& entry : header.Members()) {
    if (entry.name() == "__metadata__") continue;
    tensors[entry.name()] = ParseTensor(entry, file.substr(header_size));
  }
  return tensors;
}

std::string_view Checkpoint::Map(const std::filesystem::path& path) {
  std::error_code error;
  const size_t size = std::filesystem::file_size(path, error);
  if (error) Fail(error.message());
  if (size == 0) return "";
  const int file = open(path.c_str(), O_RDONLY);
  if (file < 0) Fail(std::strerror(errno));
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  const int failure = errno;
  close(file);
  if (data == MAP_FAILED) Fail(std::strerror(failure));
  mappings_.emplace_back(data, [size](void* start) { munmap(start, size); });
  return {static_cast<const char*>(data), size};
}

template <typename Parse>
auto Checkpoint::Read(const std::filesystem::path& path, Parse parse) {
  try {
    const std::string_view file = Map(path);
    if (file.starts_with("version https://git-lfs")) {
      Fail("it is a Git LFS pointer: fetch the file with `git lfs pull`");
    }
    return parse(file);
  } catch (const std::runtime_error& error) {
    Fail(path.string() + ": " + error.what());
  }
}

Checkpoint::Checkpoint(const std::filesystem::path& folder)
    : folder_(folder), config_(Read(folder / "config.json", ParseConfig)) {
  if (exists(folder / "adapter_config.json")) {
    Fail("adapter_config.json is not supported: merge the adapter first");
  }
  std::set<std::string> files = {"model.safetensors"};
  const auto index = folder / "model.safetensors.index.json";
  if (!exists(folder / *files.begin()) && exists(index)) {
    files = Read(index, ParseShardNames);
  }
  for (const std::string& file : files) {
    StoredTensors shard = Read(folder / file, ParseSafetensors);
    tensors_.merge(shard);
    if (!shard.empty()) Fail(shard.begin()->first + " is in two shards");
  }
}

std::vector<int32_t> Checkpoint::EndTokens() {
  for (const char* name : {"generation_config.json", "config.json"}) {
    if (!exists(folder_ / name)) continue;
    std::vector<int32_t> tokens = Read(folder_ / name, ParseEndTokens);
    if (!tokens.empty()) return tokens;
  }
  Fail("neither generation_config.json nor config.json has an eos_token_id");
}

StoredTensor Checkpoint::Take(const std::string& name,
                              const std::vector<int64_t>& shape,
                              const Dtypes& dtypes) {
  StoredTensor tensor = TakeAnyShape(name, dtypes);
  RequireShape(name, tensor, shape);
  return tensor;
}

StoredTensor Checkpoint::TakeAnyShape(const std::string& name,
                                      const Dtypes& dtypes) {
  auto node = tensors_.extract(name);
  if (node.empty())
    Fail("the checkpoint lacks " + name + ", which config.json implies");
  if (std::ranges::count(dtypes, node.mapped().dtype) == 0) {
    Fail(name + " has dtype " + NamesOf({node.mapped().dtype}) + ", expected " +
         NamesOf(dtypes));
  }
  return std::move(node.mapped());
}

void Checkpoint::RequireAllTaken() const {
  for (const auto& [name, tensor] : tensors_) {
    // Old checkpoints store these, and transformers ignores them too.
    if (name.ends_with("rotary_emb.inv_freq")) continue;
    Fail("the checkpoint has " + name + ", which config.json does not imply");
  }
}

}  // namespace generate
