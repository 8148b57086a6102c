// Quantised weights: their contents in a case, and what they stand for.
#ifndef TREADLE_SELFTEST_CODES_H_
#define TREADLE_SELFTEST_CODES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "selftest/formulas.h"

namespace treadle::selftest {

// Of the options such as group32, or 0.
int64_t GroupOf(const Builder& b);

// Every whole number from low to high.
Fill WholeNumbers(Builder& b, double low, double high);

// Of every exponent, the subnormal ones included. Options: nan_weight.
Fill Float8Codes(Builder& b, int64_t k);

// W [..., n, k], exactly. Its other members' names start with `prefix`.
struct Dequantized {
  explicit Dequantized(const Call& call, const std::string& codes = "weight",
                       const std::string& prefix = "");

  int64_t n, k;
  std::vector<double> values;
};

}  // namespace treadle::selftest

#endif  // TREADLE_SELFTEST_CODES_H_
