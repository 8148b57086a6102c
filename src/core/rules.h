// A policy's options, parsed.
#ifndef TREADLE_CORE_RULES_H_
#define TREADLE_CORE_RULES_H_

#include <map>
#include <string>
#include <vector>

#include "core/registry.h"

namespace treadle {

// Tokens and names are normalised and known.
struct Rules {
  std::string prefer;
  std::map<std::string, std::vector<std::string>> per_op;
  std::vector<std::string> allow_vendors;  // Empty allows all.
  std::vector<std::string> deny_vendors;
  bool strict = false;
  bool batch_invariant = false;

  bool operator==(const Rules&) const = default;
};

treadle_status ParseRules(const treadle_policy_options& options,
                          const std::vector<Identity>& known, Rules* rules);
treadle_status ParseRulesOfEnvironment(const std::vector<Identity>& known,
                                       Rules* rules);

bool Matches(const std::string& token, const Identity& identity);

// A variable that is set to 1, true, on or yes.
bool IsSwitchedOn(const char* variable);

}  // namespace treadle

#endif  // TREADLE_CORE_RULES_H_
