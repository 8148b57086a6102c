// Typed access to JSON, with errors that name the key.
#ifndef EXAMPLES_GENERATE_JSON_H_
#define EXAMPLES_GENERATE_JSON_H_

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace generate {

// A parsed text may take 80 times its size. A model's own are under 200 KB.
constexpr size_t kMaxJsonBytes = 4 << 20;

// Every function throws std::runtime_error for a value of the wrong type.
class Json {
 public:
  static Json Parse(std::string_view text);

  // Its key, or else that of the array that holds it.
  std::string name() const { return std::string(name_); }

  bool IsObject() const;
  bool IsArray() const;
  bool IsString() const;
  // Whether Python would take it for false, as it does {}, [], "" and 0.
  bool IsFalsy() const;

  bool Bool() const;
  double Number() const;
  int64_t Integer(int64_t least, int64_t most) const;
  std::string String() const;
  std::vector<Json> Items() const;
  std::vector<Json> Members() const;

  // Has is true of a member that is null; Find and At take it as missing.
  bool Has(const std::string& key) const;
  std::optional<Json> Find(const std::string& key) const;
  Json At(const std::string& key) const;

 private:
  Json(std::shared_ptr<const nlohmann::json> value, std::string_view name);

  Json Child(const nlohmann::json& value, std::string_view name) const;
  void Require(bool holds, const std::string& expected) const;

  // It shares the whole document. Copying a value would recurse, and so
  // overflow the stack on deep nesting, which parsing and freeing do not.
  std::shared_ptr<const nlohmann::json> value_;
  std::string_view name_;
};

}  // namespace generate

#endif  // EXAMPLES_GENERATE_JSON_H_
