// A model's folder: config.json, and safetensors in one file or in shards.
#ifndef EXAMPLES_GENERATE_CHECKPOINT_H_
#define EXAMPLES_GENERATE_CHECKPOINT_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "config.h"
#include "treadle/treadle.hpp"

namespace generate {

struct StoredTensor {
  treadle::DataType dtype;
  std::vector<int64_t> shape;
  std::string_view bytes;            // They may have any alignment.
  std::shared_ptr<void> owner = {};  // Of bytes that are in no file.
};

using Dtypes = std::vector<treadle::DataType>;
inline const Dtypes kFloatTypes = {treadle::DataType::kFloat32,
                                   treadle::DataType::kFloat16,
                                   treadle::DataType::kBFloat16};

// As in "[2, 3]".
std::string Describe(const std::vector<int64_t>& shape);
void RequireShape(const std::string& name, const StoredTensor& tensor,
                  const std::vector<int64_t>& shape);
bool IsAllZero(const StoredTensor& tensor);

using StoredTensors = std::map<std::string, StoredTensor>;

// The results point into `file`.
StoredTensors ParseSafetensors(std::string_view file);

// Throws std::runtime_error where files are damaged or do not fit each other.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  const Config& config() const { return config_; }
  bool Has(const std::string& name) const { return tensors_.contains(name); }

  // The tokens that end a text, from generation_config.json or else
  // config.json.
  std::vector<int32_t> EndTokens();

  // The result lasts as long as the checkpoint.
  StoredTensor Take(const std::string& name, const std::vector<int64_t>& shape,
                    const Dtypes& dtypes = kFloatTypes);
  StoredTensor TakeAnyShape(const std::string& name, const Dtypes& dtypes);
  // It need not be there.
  void Drop(const std::string& name) { tensors_.erase(name); }

  // A tensor left over means that config.json describes another model.
  void RequireAllTaken() const;

 private:
  std::string_view Map(const std::filesystem::path& path);
  // Puts the file's name before the message of an error.
  template <typename Parse>
  auto Read(const std::filesystem::path& path, Parse parse);

  std::filesystem::path folder_;
  std::vector<std::shared_ptr<void>> mappings_;
  Config config_;
  StoredTensors tensors_;
};

}  // namespace generate

#endif  // EXAMPLES_GENERATE_CHECKPOINT_H_
