#include "selftest/sequences.h"

#include <utility>

#include "selftest/attend.h"

namespace treadle::selftest {

SequenceBuilder::SequenceBuilder(Builder& b)
    : b_(b), batch_{b.shape()[0], b.shape()[1]} {
  if (!b.Has("packed") && !b.Has("margins") && !b.Has("bad_offsets")) return;
  const int64_t most = batch_[1];
  const int64_t turns[] = {most, most / 2, 0, 1, most / 3, 2};
  Shape lengths(batch_[0]);
  for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = turns[i % 6];
  auto [starts, tokens] = Pack(b, lengths);
  batch_ = {1, tokens};
  first_ = starts.front();
  end_ = starts.back();
  if (b.Has("bad_offsets")) SpoilOffsets(b, starts);
  AddIntegers(b, "starts", {std::ssize(starts)}, kI32, starts);
}

void SequenceBuilder::Add(std::string_view field, const View& view,
                          Fill fill) const {
  const int64_t width = Product({view.shape.begin() + 2, view.shape.end()});
  // A repeated token would lie both inside and outside.
  if (view.strides[1] != 0) {
    fill = [inside = std::move(fill), width, first = first_,
            end = end_](int64_t i) {
      return i / width >= first && i / width < end ? inside(i) : kNaN;
    };
  }
  b_.call().Add(field, view, std::move(fill));
}

void SequenceBuilder::AddStates(const Shape& of_one, DataType dtype,
                                double size) const {
  const Shape shape = Join({b_.shape()[0]}, of_one);
  const Array* state = nullptr;
  if (b_.Has("state") || b_.Has("in_place"))
    state = &b_.Input("state", shape, dtype, b_.Uniform(-size, size));
  if (b_.Has("fewest_outputs") || b_.Has("no_new_state")) return;
  if (b_.Is("backward")) {
    b_.Input("grad_state_out", shape, dtype, b_.Uniform(-size, size));
    b_.Output("grad_state", shape, dtype);
  } else if (state != nullptr) {
    b_.OutputOver("state_out", *state, dtype);
  } else {
    b_.Output("state_out", shape, dtype);
  }
}

std::vector<TokenRange> SequencesOf(const Call& call, const Array& x) {
  std::vector<TokenRange> all;
  if (const Array* starts = call.Find("starts")) {
    const Shape offsets(starts->values.begin(), starts->values.end());
    for (size_t i = 1; i < offsets.size(); ++i)
      all.push_back({offsets[i - 1], offsets[i] - offsets[i - 1]});
    return all;
  }
  all.reserve(x.shape[0]);
  for (int64_t i = 0; i < x.shape[0]; ++i)
    all.push_back({i * x.shape[1], x.shape[1]});
  return all;
}

bool LeftOpenByBadOffsets(Call& call) {
  if (!call.out_of_range) return false;
  for (const auto& array : call.arrays()) {
    if (!array->fill) array->expected.assign(array->count(), AnyValue());
  }
  return true;
}

}  // namespace treadle::selftest
