#include "json.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

namespace generate {

Json::Json(std::shared_ptr<const nlohmann::json> value, std::string_view name)
    : value_(std::move(value)), name_(name) {}

Json Json::Parse(std::string_view text) {
  if (text.size() > kMaxJsonBytes) {
    throw std::runtime_error("it has " + std::to_string(text.size()) +
                             " bytes of JSON, and the limit is " +
                             std::to_string(kMaxJsonBytes));
  }
  try {
    return {std::make_shared<nlohmann::json>(nlohmann::json::parse(text)),
            "the top level"};
  } catch (const nlohmann::json::exception& error) {
    // The message quotes the last token, however long that is.
    constexpr size_t kMaxMessage = 300;
    throw std::runtime_error("invalid JSON, or not UTF-8: " +
                             std::string(error.what()).substr(0, kMaxMessage));
  }
}

Json Json::Child(const nlohmann::json& value, std::string_view name) const {
  return {{value_, &value}, name};
}

void Json::Require(bool holds, const std::string& expected) const {
  if (!holds) throw std::runtime_error(name() + " must be " + expected);
}

bool Json::IsObject() const { return value_->is_object(); }

bool Json::IsString() const { return value_->is_string(); }
bool Json::IsArray() const { return value_->is_array(); }

bool Json::IsFalsy() const {
  if (value_->is_boolean()) return !Bool();
  if (value_->is_number()) return Number() == 0;
  return value_->is_string() ? String().empty() : value_->empty();
}

bool Json::Bool() const {
  Require(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

double Json::Number() const {
  Require(value_->is_number(), "a number");
  return value_->get<double>();
}

int64_t Json::Integer(int64_t least, int64_t most) const {
  const double number = value_->is_number() ? Number() : NAN;
  Require(number == std::floor(number) &&
              number >= static_cast<double>(least) &&
              number <= static_cast<double>(most),
          "a whole number from " + std::to_string(least) + " to " +
              std::to_string(most));
  return static_cast<int64_t>(number);
}

std::string Json::String() const {
  Require(value_->is_string(), "a string");
  return value_->get<std::string>();
}

std::vector<Json> Json::Items() const {
  Require(value_->is_array(), "an array");
  std::vector<Json> items;
  for (const nlohmann::json& item : *value_)
    items.push_back(Child(item, name_));
  return items;
}

std::vector<Json> Json::Members() const {
  Require(IsObject(), "an object");
  std::vector<Json> members;
  for (const auto& member : value_->items()) {
    members.push_back(Child(member.value(), member.key()));
  }
  return members;
}

bool Json::Has(const std::string& key) const {
  Require(IsObject(), "an object");
  return value_->contains(key);
}

std::optional<Json> Json::Find(const std::string& key) const {
  if (!Has(key)) return std::nullopt;
  const auto member = value_->find(key);
  if (member->is_null()) return std::nullopt;
  return Child(*member, member.key());
}

Json Json::At(const std::string& key) const {
  std::optional<Json> member = Find(key);
  if (!member) throw std::runtime_error(name() + " lacks " + key);
  return *std::move(member);
}

}  // namespace generate
