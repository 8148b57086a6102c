// sample. The oracle sorts each row, and leaves a draw open where f32 could
// turn one of its choices.
#include <algorithm>
#include <array>
#include <functional>
#include <string>
#include <utility>

#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

// Of a sum of weights, relative to the total: the exponents' roundings, up to
// about 20, and those of the sums.
constexpr double kMassError = 64 * kUlp;

// The first 53 bits of Philox4x32-10.
double PhiloxUniform(uint64_t key, uint64_t offset, uint64_t round) {
  constexpr uint64_t kWord = 0xffffffff;
  std::array<uint64_t, 4> c = {offset & kWord, offset >> 32, round, 0};
  for (uint64_t i = 0; i < 10; ++i) {
    const uint64_t first = 0xd2511f53 * c[0], second = 0xcd9e8d57 * c[2];
    c = {(second >> 32 ^ c[1] ^ (key + i * 0x9e3779b9)) & kWord, second & kWord,
         (first >> 32 ^ c[3] ^ ((key >> 32) + i * 0xbb67ae85)) & kWord,
         first & kWord};
  }
  return std::ldexp(static_cast<double>(c[0] << 21 | c[1] >> 11), -53);
}

Approx DrawOfRow(Call& call, int64_t index) {
  const auto option = [&](const std::string& name) -> double {
    const Array* own = call.Find(name + "s");
    return own != nullptr ? own->values[index]
                          : static_cast<float>(call.Scalar(name));
  };
  const Row row = RowOf(call["logits"].values, index, call["logits"].width());
  auto best = std::ranges::find_if(row, [](double x) { return std::isnan(x); });
  if (best == row.end()) best = std::ranges::max_element(row);
  const double top = *best, temperature = option("temperature");
  if (temperature == 0 || !std::isfinite(top))
    return static_cast<double>(best - row.begin());

  const auto weight = [&](double x) {
    return std::exp((x - top) / temperature);
  };
  const auto mass_from = [&](double floor) {
    double mass = 0;
    for (const double x : row) mass += x >= floor ? weight(x) : 0;
    return mass;
  };
  std::vector<double> sorted(row.begin(), row.end());
  std::ranges::sort(sorted, std::greater());
  const double k = std::min(option("top_k"), static_cast<double>(row.size()));
  double floor = k > 0 ? sorted[static_cast<size_t>(k) - 1] : -kInfinity;
  const double whole = mass_from(floor), limit = option("top_p") * whole;
  const double least = top + temperature * std::log(option("min_p"));
  const auto is_near_least = [&](double x) {
    return x < top &&
           std::abs(x - least) < 8 * kUlp * (std::abs(top) + top - least);
  };
  if (std::isfinite(least) && std::ranges::any_of(row, is_near_least))
    return AnyValue();
  floor = std::max(floor, least);

  for (uint64_t round = 0;; ++round) {
    const auto bits = [&](const char* name) {
      return static_cast<uint64_t>(static_cast<int64_t>(option(name)));
    };
    const double total = mass_from(floor);
    double rest = total * PhiloxUniform(bits("seed"), bits("offset"), round);
    size_t at = 0;
    for (; at + 1 < row.size() && (row[at] < floor || rest >= weight(row[at]));
         ++at)
      rest -= row[at] >= floor ? weight(row[at]) : 0;
    if (std::min(rest, weight(row[at]) - rest) < kMassError * total)
      return AnyValue();
    if (option("top_p") == 1 || row[at] == top) return static_cast<double>(at);
    floor = std::nextafter(row[at], kInfinity);
    const double above = mass_from(floor);
    if (std::abs(above - limit) < kMassError * whole) return AnyValue();
    if (above < limit) return static_cast<double>(at);
  }
}

void SolveSample(Call& call) {
  Values out;
  for (int64_t i = 0; i < call["logits"].rows(); ++i)
    out.push_back(DrawOfRow(call, i));
  call.Expect("out", std::move(out));
}

void DescribeSample(Builder& b) {
  const Shape rows =
      b.shape().size() > 1 ? Shape{Product(Leading(b.shape()))} : Shape{};
  const int64_t width = std::max<int64_t>(b.shape().back(), 1);
  Array& logits = b.Activation("logits", Join(rows, {width}), b.Dtype(),
                               b.Has("flat") ? 1 : 24);
  if (std::ranges::count(logits.strides, 0) == 0) {
    logits.fill = [fill = logits.fill, ties = b.Has("ties"),
                   masks = b.Has("masked")](int64_t i) {
      if (masks && i % 701 > 2) return -kInfinity;
      return ties ? std::round(fill(i) / 16) : fill(i);
    };
  }
  for (const char* field : {"seeds", "offsets"})
    b.Input(field, rows, kI64, b.Uniform(-0x1p50, 0x1p50));
  b.Set("temperature", b.Has("greedy") ? 0 : b.Has("cold") ? 0.3 : 1.25);
  b.Set("top_k", b.Has("top_k") ? 20 : b.Has("vast_k") ? 1500 : 0);
  b.Set("top_p", b.Has("top_p") ? 0.6 : b.Has("tiny_p") ? 0.001 : 1);
  b.Set("min_p", b.Has("min_p") ? 0.2 : 0);
  if (b.Has("by_row")) {
    // Some rows get an end of the range.
    const auto clamped = [&](double most) -> Fill {
      return [fill = b.Uniform(-most / 4, 1.25 * most), most](int64_t i) {
        return std::clamp(fill(i), 0.0, most);
      };
    };
    b.Input("temperatures", rows, kF32, clamped(3));
    b.Input("top_ks", rows, b.IndexType(), clamped(60));
    b.Input("top_ps", rows, kF32, clamped(1));
    b.Input("min_ps", rows, kF32, clamped(0.5));
  }
  b.Output("out", rows, b.IndexType());
}

void AddSampleFamilies(std::vector<Family>& families) {
  families.push_back(RowFamily(
      "sample", "", DescribeSample, SolveSample,
      "top_k,top_p,min_p,top_k top_p cold,top_p min_p flat,tiny_p flat,greedy "
      "ties,by_row,by_row int32,top_k top_p ties,top_k masked,nan,infinity"));
  families.back().chosen = {Quick({16, 8003}, kBF16, "top_k top_p"),
                            Chosen({32, 20000}, kF32, "by_row"),
                            Chosen({16, 9000}, kF16, "top_k masked min_p"),
                            Quick({16, 6000}, kF32, "vast_k flat"),
                            Chosen({64, 3000}, kF16, "by_row"),
                            Chosen({16, 9000}, kBF16, "top_k ties"),
                            Chosen({16, 9000}, kF32, "vast_k masked top_p"),
                            Chosen({8, 50257}, kF32, "tiny_p"),
                            // On CUDA a warp reads each chunk in two steps.
                            Chosen({3, 262152}, kBF16, "top_k top_p min_p"),
                            Chosen({3, 262152}, kF32, "top_p cold"),
                            Chosen({2, 262152}, kF16, "greedy ties")};
}
const FamilyRegistration kSampleFamilies(AddSampleFamilies);

}  // namespace
}  // namespace treadle::selftest
