// sample, lowered to rows, and the method that every provider follows.
//
// top_k and min_p each set a floor under the logits. top_p would need them in
// order, so it rejects instead: a draw with too much probability above it
// raises the floor past itself, and the next round draws again. A round takes
// the first index at which the probabilities pass its random number.
#ifndef TREADLE_OPS_SAMPLE_H_
#define TREADLE_OPS_SAMPLE_H_

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/rows.h"
#include "ops/op_list.h"
#include "treadle/ops/sample.h"

namespace treadle {

// What one row asks for. Values out of range count as the nearest in it.
struct SampleOptions {
  // In [0, 1): the first 53 bits of Philox4x32-10.
  TREADLE_HOST_DEVICE double Uniform(uint32_t round) const {
    uint32_t x[4] = {static_cast<uint32_t>(offset),
                     static_cast<uint32_t>(offset >> 32), round, 0};
    uint32_t key[2] = {static_cast<uint32_t>(seed),
                       static_cast<uint32_t>(seed >> 32)};
    for (int i = 0; i < 10; ++i) {
      const uint64_t low = uint64_t{0xd2511f53} * x[0],
                     high = uint64_t{0xcd9e8d57} * x[2];
      x[0] = static_cast<uint32_t>(high >> 32) ^ x[1] ^ key[0];
      x[1] = static_cast<uint32_t>(high);
      x[2] = static_cast<uint32_t>(low >> 32) ^ x[3] ^ key[1];
      x[3] = static_cast<uint32_t>(low);
      key[0] += 0x9e3779b9;
      key[1] += 0xbb67ae85;
    }
    return static_cast<double>((uint64_t{x[0]} << 32 | x[1]) >> 11) * 0x1p-53;
  }

  // `largest` is the row's, or NaN if it has one.
  TREADLE_HOST_DEVICE bool IsGreedy(float largest) const {
    return !(temperature > 0 && std::abs(largest) <= FLT_MAX);
  }

  // The bounds keep 0 * infinity out of a weight's exponent.
  TREADLE_HOST_DEVICE float InverseTemperature() const {
    return 1 / std::min(std::max(temperature, 1e-30F), 1e30F);
  }

  TREADLE_HOST_DEVICE float FloorOfMinP(float largest) const {
    if (!(min_p > 0)) return -FLT_MAX;
    const float drop = std::log(std::min(min_p, 1.0F)) / InverseTemperature();
    const float floor = std::max(largest + drop, -FLT_MAX);
    // Rounded down, it would keep a logit that is too small.
    return floor - largest < drop ? nextafterf(floor, FLT_MAX) : floor;
  }

  uint64_t seed, offset;
  float temperature, top_p, min_p;
  int top_k;  // 0 unless it is less than the width.
};

struct SampleProblem {
  TREADLE_HOST_DEVICE SampleOptions OptionsOf(int64_t row) const {
    const int64_t k = top_ks.dtype == DataType::kInt32
                          ? Own<int32_t>(top_ks, row, top_k)
                          : Own<int64_t>(top_ks, row, top_k);
    return {Own<uint64_t>(seeds, row, uint64_t{0}),
            Own<uint64_t>(offsets, row, uint64_t{0}),
            Own<float>(temperatures, row, temperature),
            Own<float>(top_ps, row, top_p),
            Own<float>(min_ps, row, min_p),
            static_cast<int>(k > 0 && k < width ? k : 0)};
  }

  template <typename Stored, typename T>
  TREADLE_HOST_DEVICE T Own(const Operand& of_rows, int64_t row,
                            T shared) const {
    return of_rows ? static_cast<const Stored*>(
                         of_rows.data)[row * of_rows.strides[0]]
                   : shared;
  }

  Device device;
  RowShape rows;  // Of rank 1.
  int width = 0;  // At least 1.
  Operand logits, seeds, offsets, temperatures, top_ks, top_ps, min_ps, out;
  int64_t top_k = 0;
  float temperature = 1, top_p = 1, min_p = 0;
};

inline SampleProblem Lower(const SampleArgs& a) {
  SampleProblem p;
  p.device = DeviceOf(*a.logits);
  BindRows(*a.logits, a.logits->rank - 1,
           {{a.logits, &p.logits},
            {a.seeds, &p.seeds},
            {a.offsets, &p.offsets},
            {a.temperatures, &p.temperatures},
            {a.top_ks, &p.top_ks},
            {a.top_ps, &p.top_ps},
            {a.min_ps, &p.min_ps},
            {a.out, &p.out}},
           &p.rows);
  p.width = static_cast<int>(Extent(*a.logits, -1));
  p.top_k = a.top_k;
  p.temperature = static_cast<float>(a.temperature);
  p.top_p = static_cast<float>(a.top_p);
  p.min_p = static_cast<float>(a.min_p);
  return p;
}

// For a row that is not greedy. `Row` has its logits. A weight is exp((logit -
// largest) / temperature).
//
//   largest()      The largest logit.
//   KthLargest(k)
//   Weigh(floor)   The sum of the weights of the logits from `floor` up.
//   Pick(uniform)  An index, drawn from what was last weighed.
//   At(index)      That logit.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Row>
TREADLE_HOST_DEVICE int DrawFrom(Row& row, const SampleOptions& options) {
  const float of_top_k = options.top_k > 0
                             ? std::max(row.KthLargest(options.top_k), -FLT_MAX)
                             : -FLT_MAX;
  const float of_min_p = options.FloorOfMinP(row.largest());
  const bool has_top_p = options.top_p < 1;
  // top_p is a share of what top_k has left, whatever min_p then removes.
  const double limit = has_top_p ? options.top_p * row.Weigh(of_top_k) : 0;
  if (!has_top_p || of_min_p > of_top_k)
    row.Weigh(std::max(of_top_k, of_min_p));
  for (uint32_t round = 0;; ++round) {
    const int index = row.Pick(options.Uniform(round));
    if (!has_top_p) return index;
    const float logit = row.At(index);
    if (logit == row.largest()) return index;
    // A thread that flushes subnormals would take the float after 0 for 0.
    const float next = logit == 0 ? FLT_MIN : nextafterf(logit, FLT_MAX);
    if (row.Weigh(std::min(next, row.largest())) < limit) return index;
  }
}

using SampleOps = OpList<SampleArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_SAMPLE_H_
