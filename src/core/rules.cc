#include "core/rules.h"

#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "core/text.h"

namespace treadle {
namespace {

using Names = std::vector<std::string>;

// What messages call the options.
struct Labels {
  const char* prefer;
  const char* per_op;
  const char* allow_vendors;
  const char* deny_vendors;
};

class Parser {
 public:
  explicit Parser(const std::vector<Identity>& known) {
    for (int kind = 0; treadle_kind_name(kind) != nullptr; ++kind)
      kinds_.emplace_back(treadle_kind_name(kind));
    for (const Identity& identity : known) {
      AddOnce(providers_, identity.name);
      if (!identity.vendor.empty()) AddOnce(vendors_, identity.vendor);
    }
  }

  treadle_status Parse(const treadle_policy_options& options,
                       const Labels& labels, Rules* rules) const {
    rules->prefer = Normalized(options.prefer);
    rules->strict = options.strict != 0;
    rules->batch_invariant = options.batch_invariant != 0;
    if (!rules->prefer.empty())
      TREADLE_RETURN_IF_ERROR(CheckToken(labels.prefer, rules->prefer));
    for (const std::string& rule : Split(Normalized(options.per_op), ';')) {
      if (!rule.empty())
        TREADLE_RETURN_IF_ERROR(ParseOperatorRule(labels.per_op, rule, rules));
    }
    TREADLE_RETURN_IF_ERROR(ParseVendors(
        labels.allow_vendors, options.allow_vendors, &rules->allow_vendors));
    return ParseVendors(labels.deny_vendors, options.deny_vendors,
                        &rules->deny_vendors);
  }

 private:
  treadle_status CheckVendor(const char* label,
                             const std::string& vendor) const {
    if (Contains(vendors_, vendor)) return TREADLE_OK;
    return treadle_fail(TREADLE_INVALID_ARGUMENT,
                        "%s: unknown vendor '%.100s', expected one of: %s",
                        label, vendor.c_str(), Join(vendors_).c_str());
  }

  treadle_status CheckToken(const char* label, const std::string& token) const {
    if (token.starts_with("vendor:"))
      return CheckVendor(label, token.substr(token.find(':') + 1));
    if (Contains(kinds_, token) || Contains(providers_, token))
      return TREADLE_OK;
    return treadle_fail(TREADLE_INVALID_ARGUMENT,
                        "%s: unknown kind or provider '%.100s', expected a "
                        "kind (%s), a provider (%s) or vendor:NAME (%s)",
                        label, token.c_str(), Join(kinds_).c_str(),
                        Join(providers_).c_str(), Join(vendors_).c_str());
  }

  treadle_status ParseOperatorRule(const char* label, const std::string& rule,
                                   Rules* rules) const {
    const Names sides = Split(rule, '=');
    if (sides.size() != 2 || sides[1].empty()) {
      return treadle_fail(TREADLE_INVALID_ARGUMENT,
                          "%s: got '%.200s', expected OPERATOR=TOKEN|TOKEN..., "
                          "with ';' between operators",
                          label, rule.c_str());
    }
    if (treadle_operator_find(sides[0].c_str()) == nullptr) {
      return treadle_fail(TREADLE_INVALID_ARGUMENT, "%s: %s", label,
                          treadle_last_error());
    }
    Names tokens = Split(sides[1], '|');
    for (const std::string& token : tokens)
      TREADLE_RETURN_IF_ERROR(CheckToken(label, token));
    if (!rules->per_op.emplace(sides[0], std::move(tokens)).second) {
      return treadle_fail(TREADLE_INVALID_ARGUMENT,
                          "%s: %s is given twice, expected one list for it",
                          label, sides[0].c_str());
    }
    return TREADLE_OK;
  }

  treadle_status ParseVendors(const char* label, const char* text,
                              Names* vendors) const {
    for (const std::string& vendor : Split(Normalized(text), ',')) {
      if (vendor.empty()) continue;
      TREADLE_RETURN_IF_ERROR(CheckVendor(label, vendor));
      AddOnce(*vendors, vendor);
    }
    return TREADLE_OK;
  }

  Names kinds_, providers_, vendors_;
};

treadle_status ReadSwitch(const char* variable, int64_t* flag) {
  *flag = IsSwitchedOn(variable) ? 1 : 0;
  const std::string text = Normalized(std::getenv(variable));
  if (*flag != 0 || Contains({"", "0", "false", "off", "no"}, text))
    return TREADLE_OK;
  return treadle_fail(TREADLE_INVALID_ARGUMENT,
                      "%s is '%.100s', expected 0 or 1", variable,
                      text.c_str());
}

}  // namespace

treadle_status ParseRules(const treadle_policy_options& options,
                          const std::vector<Identity>& known, Rules* rules) {
  return Parser(known).Parse(
      options, {"prefer", "per_op", "allow_vendors", "deny_vendors"}, rules);
}

treadle_status ParseRulesOfEnvironment(const std::vector<Identity>& known,
                                       Rules* rules) {
  constexpr Labels kVariables{"TREADLE_PREFER", "TREADLE_PER_OP",
                              "TREADLE_ALLOW_VENDORS", "TREADLE_DENY_VENDORS"};
  treadle_policy_options options{
      .prefer = std::getenv(kVariables.prefer),
      .per_op = std::getenv(kVariables.per_op),
      .allow_vendors = std::getenv(kVariables.allow_vendors),
      .deny_vendors = std::getenv(kVariables.deny_vendors)};
  TREADLE_RETURN_IF_ERROR(ReadSwitch("TREADLE_STRICT", &options.strict));
  TREADLE_RETURN_IF_ERROR(
      ReadSwitch("TREADLE_BATCH_INVARIANT", &options.batch_invariant));
  return Parser(known).Parse(options, kVariables, rules);
}

bool Matches(const std::string& token, const Identity& identity) {
  return token == identity.name || token == treadle_kind_name(identity.kind) ||
         (!identity.vendor.empty() && token == "vendor:" + identity.vendor);
}

bool IsSwitchedOn(const char* variable) {
  return Contains({"1", "true", "on", "yes"},
                  Normalized(std::getenv(variable)));
}

}  // namespace treadle
