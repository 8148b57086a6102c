// What the cases and the oracles of attention and paged_attention share.
#ifndef TREADLE_SELFTEST_ATTEND_H_
#define TREADLE_SELFTEST_ATTEND_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "selftest/formulas.h"

namespace treadle::selftest {

// [..., tokens, heads, columns]. With heads_first the heads lie outside the
// tokens in memory.
View PlaceHeads(Builder& b, DataType dtype, const Shape& shape,
                bool may_repeat = false);
// Likewise. With fused, those that have the same tokens are slices of one
// buffer.
std::vector<View> PlaceProjections(Builder& b, const std::vector<Shape>& shapes,
                                   bool may_repeat);
void AddIntegers(Builder& b, std::string_view field, const Shape& shape,
                 DataType dtype, const Shape& values);

// Where sequences of these lengths start, and the last one ends.
struct Packing {
  Shape starts;
  int64_t tokens = 0;
};
// With margins, some tokens lie before the first and after the last.
Packing Pack(const Builder& b, const Shape& lengths);
// Sets a bound on the lengths: right with hints, and wrong with low_hints.
void SetHint(Builder& b, std::string_view field, const Shape& lengths);
// Makes offsets that leave the tensor at both ends, and fall in between.
void SpoilOffsets(Builder& b, Shape& starts);

// Sets window, scale, softcap and sinks. Options: window, window_of_one,
// vast_window, softcap, sharp, negative_scale, sinks, f32_sinks, extreme_sinks.
void DescribeScores(Builder& b, int64_t heads, int64_t keys);

Approx Dot(Row a, Row b);
// sums += factor * row, as one of `terms` such steps.
void AddMultiple(Approx factor, Row row, int64_t terms, std::span<Approx> sums);

// A call's softmax(mask(cap(scale * query . key))) value.
class Attender {
 public:
  Attender(const Call& call, bool causal, double key_scale = 1);

  // Whether a query at the position of one key sees another.
  bool Sees(int64_t position, int64_t key) const;
  double Sink(int64_t head) const;
  // The score, and its derivative by the dot product.
  std::pair<Approx, Approx> Score(Row query, Row key) const;
  // A factor of a second product, which tensor cores take in the query's dtype.
  // It may be rounded before or after it is scaled.
  Approx AsOperand(Approx factor) const;
  // One query over the keys that it sees. Returns the denominator's logarithm.
  Approx Attend(Row query, int64_t head, const std::vector<Row>& keys,
                const std::vector<Row>& values, std::span<Approx> out) const;

 private:
  const Array* sinks_;
  DataType dtype_;
  bool causal_;
  double window_, softcap_;
  Approx scale_;
};

}  // namespace treadle::selftest

#endif  // TREADLE_SELFTEST_ATTEND_H_
