// Parses any bytes as a policy. Its lines are per_op, prefer, allow_vendors and
// deny_vendors.
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "core/order.h"
#include "core/registry.h"
#include "core/rules.h"
#include "core/text.h"

namespace treadle {
namespace {

using Lines = std::vector<std::string>;

void Require(bool holds, const char* what, const Lines& lines) {
  if (holds) return;
  std::fprintf(stderr, "%s:\n%s\n", what, Join(lines, "\n").c_str());
  std::abort();
}

treadle_status Parse(const Lines& lines, Rules* rules) {
  return ParseRules({.prefer = lines[1].c_str(),
                     .per_op = lines[0].c_str(),
                     .allow_vendors = lines[2].c_str(),
                     .deny_vendors = lines[3].c_str()},
                    Registry::Get().identities(), rules);
}

Lines Print(const Rules& rules) {
  Lines per_op;
  for (const auto& [op, tokens] : rules.per_op) {
    per_op.push_back(op + " = " + Join(tokens, " | "));
  }
  return {Join(per_op, "; "), rules.prefer, Join(rules.allow_vendors),
          Join(rules.deny_vendors)};
}

void Check(const Lines& lines) {
  Rules rules;
  treadle_fail(TREADLE_OK, "%s", "");
  if (const treadle_status status = Parse(lines, &rules);
      status != TREADLE_OK) {
    Require(status == TREADLE_INVALID_ARGUMENT && *treadle_last_error() != '\0',
            "a rejection has another status, or no message", lines);
    return;
  }
  Rules again;
  Require(Parse(Print(rules), &again) == TREADLE_OK && again == rules,
          "the rules do not survive printing", lines);
  for (const auto& [name, tokens] : rules.per_op) {
    const treadle_operator* op = treadle_operator_find(name.c_str());
    Require(op != nullptr && !tokens.empty(), "a rule is unknown or empty",
            lines);
    Require(CompileOrder(rules, *op, TREADLE_DEVICE_CUDA).size() ==
                CompileOrder({}, *op, TREADLE_DEVICE_CUDA).size(),
            "an order lost or gained a provider", lines);
  }
}

}  // namespace
}  // namespace treadle

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::vector<std::string> lines =
      treadle::Split({reinterpret_cast<const char*>(data), size}, '\n');
  lines.resize(4);
  treadle::Check(lines);
  return 0;
}
