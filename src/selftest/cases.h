// The one list of cases that every provider on every device must pass.
#ifndef TREADLE_SELFTEST_CASES_H_
#define TREADLE_SELFTEST_CASES_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "selftest/call.h"

namespace treadle::selftest {

// How a case lays out each of its tensors.
enum class Layout {
  kDense,
  kPadded,      // Gaps after every axis, which keep rows aligned.
  kRagged,      // Gaps that do not.
  kUnaligned,   // Dense, one element past an aligned address.
  kPermuted,    // The outer axes in reverse order.
  kReversed,    // Negative outer strides.
  kBroadcast,   // Inputs repeat along their first axis.
  kTransposed,  // The last two axes swapped.
  kStepped,     // Inner stride 2.
  kBackwards,   // Every stride negative.
  kRandom,      // Each tensor has its own mix of all these.
};

struct Case {
  std::string op;
  Shape shape;  // The operator's family says what the numbers mean.
  DataType dtype = kF32;
  Layout layout = Layout::kDense;
  std::string options = "";  // NOLINT: lets an initialiser leave it out.
  bool quick = false;
  uint64_t seed = 0;

  // As in "rms_norm [3,64] bf16 padded in_place".
  std::string Name() const;
};

// Splits at any of the separators, dropping empty pieces.
std::vector<std::string> Split(std::string_view text, char separator);

// The listed cases of every operator. The seed chooses the tensors' contents.
std::vector<Case> ListedCases(uint64_t seed = 0);
// `count` cases with random shapes, layouts, dtypes and options.
std::vector<Case> RandomCases(int64_t count, uint64_t seed);

// The case's call, not yet materialised.
Call Describe(const Case& c);
// Materialises a call, and has the float64 oracle set its expected values.
void Solve(Call& call);

}  // namespace treadle::selftest

#endif  // TREADLE_SELFTEST_CASES_H_
