// The sequences of the operators that carry a state. A shape starts with
// [sequences, tokens].
#ifndef TREADLE_SELFTEST_SEQUENCES_H_
#define TREADLE_SELFTEST_SEQUENCES_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "selftest/formulas.h"

namespace treadle::selftest {

// With the option packed, margins or bad_offsets, the sequences have unequal
// lengths, and this adds their `starts`.
class SequenceBuilder {
 public:
  explicit SequenceBuilder(Builder& b);

  Shape OfTokens(const Shape& rest) const { return Join(batch_, rest); }
  // The tokens in no sequence hold NaN.
  void Add(std::string_view field, const View& view, Fill fill) const;
  // The state, its gradient and the new one's. Options: state, in_place,
  // fewest_outputs, no_new_state.
  void AddStates(const Shape& of_one, DataType dtype, double size) const;

 private:
  Builder& b_;
  Shape batch_;
  int64_t first_ = 0, end_ = INT64_MAX;
};

// Tokens count through the whole batch.
struct TokenRange {
  int64_t first, count;
};
std::vector<TokenRange> SequencesOf(const Call& call, const Array& x);

// Bad offsets leave all results open. Returns whether the call has them.
bool LeftOpenByBadOffsets(Call& call);

}  // namespace treadle::selftest

#endif  // TREADLE_SELFTEST_SEQUENCES_H_
