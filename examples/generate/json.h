// Reads JSON, as config.json and the header of a safetensors file hold it.
#ifndef EXAMPLES_GENERATE_JSON_H_
#define EXAMPLES_GENERATE_JSON_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace generate {

// Every function throws std::runtime_error for a value of the wrong type, and
// gives its name.
class Json {
 public:
  static Json Parse(std::string_view text);

  // Its key, or else that of the array that holds it.
  const std::string& name() const { return name_; }

  bool Bool() const;
  double Number() const;
  int64_t Integer(int64_t least, int64_t most) const;
  const std::string& String() const;
  const std::vector<Json>& Items() const;
  const std::vector<Json>& Members() const;

  // Null if the member is missing or null.
  const Json* Find(std::string_view key) const;
  const Json& At(std::string_view key) const;

 private:
  class Parser;
  enum class Type { kNull, kBool, kNumber, kString, kArray, kObject };

  void Require(bool holds, const std::string& expected) const;

  Type type_ = Type::kNull;
  std::string name_;
  double number_ = 0;
  std::string string_;
  std::vector<Json> children_;
};

}  // namespace generate

#endif  // EXAMPLES_GENERATE_JSON_H_
