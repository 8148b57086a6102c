#include "json.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <stdexcept>

namespace generate {

class Json::Parser {
 public:
  explicit Parser(std::string_view text) : size_(text.size()), rest_(text) {}

  Json Document() {
    Json value = Value("the top level", 0);
    SkipSpace();
    if (!rest_.empty()) Fail("text after the end");
    return value;
  }

 private:
  static constexpr int kMaxDepth = 64;
  static constexpr size_t kMaxItemName = 64;

  [[noreturn]] void Fail(const std::string& problem) const {
    throw std::runtime_error("invalid JSON at byte " +
                             std::to_string(size_ - rest_.size()) + ": " +
                             (rest_.empty() ? "it ends early" : problem));
  }

  void SkipSpace() {
    rest_.remove_prefix(
        std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool Take(std::string_view token) {
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  bool Next(std::string_view token) {
    SkipSpace();
    return Take(token);
  }

  void Expect(std::string_view token) {
    if (!Next(token)) Fail("expected " + std::string(token));
  }

  Json Value(std::string_view name, int depth) {
    if (depth > kMaxDepth) Fail("nested too deeply");
    Json value;
    value.name_ = name;
    if (Next("{")) {
      value.type_ = Type::kObject;
      while (!Next("}")) {
        if (!value.children_.empty()) Expect(",");
        const std::string key = Text();
        Expect(":");
        value.children_.push_back(Value(key, depth + 1));
      }
    } else if (Take("[")) {
      value.type_ = Type::kArray;
      while (!Next("]")) {
        if (!value.children_.empty()) Expect(",");
        value.children_.push_back(
            Value(name.substr(0, kMaxItemName), depth + 1));
      }
    } else if (rest_.starts_with('"')) {
      value.type_ = Type::kString;
      value.string_ = Text();
    } else if (const bool truth = Take("true"); truth || Take("false")) {
      value.type_ = Type::kBool;
      value.number_ = truth ? 1 : 0;
    } else if (!Take("null")) {
      // This also takes NaN and Infinity, which Python writes.
      value.type_ = Type::kNumber;
      const auto [end, error] = std::from_chars(
          rest_.data(), rest_.data() + rest_.size(), value.number_);
      if (error != std::errc()) Fail("expected a value");
      rest_.remove_prefix(end - rest_.data());
    }
    return value;
  }

  std::string Text() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt";
    constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
    Expect("\"");
    std::string text;
    while (!Take("\"")) {
      if (Take("\\u")) {
        AppendCodePoint(&text);
        continue;
      }
      const bool escaped = Take("\\");
      if (rest_.empty() || static_cast<unsigned char>(rest_[0]) < ' ') {
        Fail("a control character in a string");
      }
      const size_t escape = kEscapes.find(rest_[0]);
      if (escaped && escape == std::string_view::npos) Fail("unknown escape");
      text += escaped ? kMeanings[escape] : rest_[0];
      rest_.remove_prefix(1);
    }
    return text;
  }

  uint32_t CodeUnit() {
    const std::string_view digits = rest_.substr(0, 4);
    uint32_t unit = 0;
    const char* end =
        std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16)
            .ptr;
    if (end - digits.data() != 4) Fail("expected four hexadecimal digits");
    rest_.remove_prefix(4);
    return unit;
  }

  void AppendCodePoint(std::string* text) {
    uint32_t code = CodeUnit();
    if (code >> 10 == 0xD800 >> 10 && Take("\\u")) {
      code = 0x10000 + ((code & 0x3FF) << 10) + (CodeUnit() & 0x3FF);
    }
    constexpr uint32_t kLeads[] = {0x00, 0xC0, 0xE0, 0xF0};
    int following = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *text += static_cast<char>(kLeads[following] | code >> (6 * following));
    while (following-- > 0) {
      *text += static_cast<char>(0x80 | (code >> (6 * following) & 0x3F));
    }
  }

  size_t size_;
  std::string_view rest_;
};

Json Json::Parse(std::string_view text) { return Parser(text).Document(); }

void Json::Require(bool holds, const std::string& expected) const {
  if (!holds) throw std::runtime_error(name_ + " must be " + expected);
}

bool Json::Bool() const {
  Require(type_ == Type::kBool, "true or false");
  return number_ != 0;
}

double Json::Number() const {
  Require(type_ == Type::kNumber && std::isfinite(number_), "a finite number");
  return number_;
}

int64_t Json::Integer(int64_t least, int64_t most) const {
  Require(type_ == Type::kNumber && number_ == std::floor(number_) &&
              number_ >= static_cast<double>(least) &&
              number_ <= static_cast<double>(most),
          "a whole number from " + std::to_string(least) + " to " +
              std::to_string(most));
  return static_cast<int64_t>(number_);
}

const std::string& Json::String() const {
  Require(type_ == Type::kString, "a string");
  return string_;
}

const std::vector<Json>& Json::Items() const {
  Require(type_ == Type::kArray, "an array");
  return children_;
}

const std::vector<Json>& Json::Members() const {
  Require(type_ == Type::kObject, "an object");
  return children_;
}

const Json* Json::Find(std::string_view key) const {
  const Json* found = nullptr;  // The last of equal keys counts, as in Python.
  for (const Json& member : Members()) {
    if (member.name_ == key) found = &member;
  }
  return found != nullptr && found->type_ != Type::kNull ? found : nullptr;
}

const Json& Json::At(std::string_view key) const {
  const Json* member = Find(key);
  if (member == nullptr) {
    throw std::runtime_error(name_ + " lacks " + std::string(key));
  }
  return *member;
}

}  // namespace generate
