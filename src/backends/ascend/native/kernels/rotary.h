// The rotations, with or without a norm of each head, and their gradients.
//
// A channel becomes x * cos + partner(x) * sin, where the sine carries the
// sign. Gathers find the partner and spread the tables, so one path serves both
// pairings, and halves that do not start on a 32-byte boundary. With sections,
// the same gather also picks each pair's angle from one of three rows.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_ROTARY_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_ROTARY_H_

#include "backends/ascend/native/kernels/normalizer.h"

namespace treadle::ascend::native {

class RotaryKernel {
 public:
  AICORE RotaryKernel(Core& core, const RotaryArgs& args, int pitch)
      : core_(core),
        a_(args),
        norm_(core, args.settings, pitch),
        heads_(core.AllocateTile()),
        x_(core.AllocateTile()),
        partners_(core.Allocate(pitch)),
        entries_(core.Allocate(pitch)),
        signs_(core.Allocate(pitch)),
        cos_(core.Allocate(pitch)),
        sin_(core.Allocate(pitch)),
        share_(core.Allocate(pitch)),
        rotated_(2 * args.pairs),
        table_width_((args.pairs - 1) * args.table_step + 1),
        table_pitch_((table_width_ + 7) / 8 * 8) {
    DescribeChannels();
  }

  AICORE void Run(const RotaryHeads& side) {
    const Tiling& tiling = side.tiling;
    const Region row(tiling.width);
    if (a_.norm != HeadNorm::kNone && tiling.tiles > 0) {
      norm_.ReadWeight(side.weight, 0, row.columns());
    }
    if (IsGiven(side.shares)) row.Fill(share_, 0);
    for (int64_t i = core_.Deal(tiling.tiles); i < tiling.tiles;
         i += core_.count()) {
      const Place place(tiling, i);
      const Region tile = place.region();
      core_.Read(tile, heads_, place.In(side.in, a_.axes));
      if (a_.norm == HeadNorm::kBefore) {
        FindRstd(tile, heads_);
        norm_.Normalize(tile, heads_, side.in.first.dtype);
        tile.Round(heads_, side.out.first.dtype, norm_.scratch());
      }
      if (rotated_ > 0) Rotate(place);
      if (a_.norm == HeadNorm::kGradientAfter) Differentiate(side, place);
      core_.Write(tile, place.In(side.out, a_.axes), heads_);
    }
    core_.Write(row, Offset(side.shares, core_.index(), 0), share_);
  }

 private:
  static constexpr int kMaxAxes = RotarySections::kMaxAxes;

  // Which of a token's positions a pair follows.
  AICORE int AxisOf(int pair) const {
    const RotarySections& sections = a_.sections;
    if (sections.axes == 1) return 0;
    if (sections.interleaved) {
      const int axis = pair % kMaxAxes;
      return pair / kMaxAxes < sections.pairs[axis] ? axis : 0;
    }
    if (pair < sections.pairs[0]) return 0;
    return pair < sections.pairs[0] + sections.pairs[1] ? 1 : 2;
  }

  AICORE void DescribeChannels() const {
    if (rotated_ == 0) return;
    auto partners = TileAt<FlatTile<int32_t>>(partners_, 1, rotated_);
    auto entries = TileAt<FlatTile<int32_t>>(entries_, 1, rotated_);
    auto signs = TileAt<FlatTile<float>>(signs_, 1, rotated_);
    for (int pair = 0; pair < a_.pairs; ++pair) {
      const int first = a_.interleaved ? 2 * pair : pair;
      const int second = first + (a_.interleaved ? 1 : a_.pairs);
      partners.SetValue(first, second);
      partners.SetValue(second, first);
      const int entry = AxisOf(pair) * table_pitch_ + pair * a_.table_step;
      entries.SetValue(first, entry);
      entries.SetValue(second, entry);
      signs.SetValue(first, a_.inverse ? 1.0F : -1.0F);
      signs.SetValue(second, a_.inverse ? -1.0F : 1.0F);
    }
    Core::AwaitScalars();
  }

  // The row of each position goes to one tile, table_pitch_ after the last.
  AICORE void ReadTable(Buffer out, const Strip& table,
                        const int64_t* positions) {
    const Region rows(a_.sections.axes, table_width_, table_pitch_);
    for (int axis = 0; axis < rows.rows(); ++axis) {
      core_.Read(Region(table_width_), rows.RowOf(norm_.spare(), axis),
                 Offset(table, positions[axis], 0));
    }
    Region(rotated_).Gather(out, norm_.spare(), rows.span(), entries_,
                            norm_.scratch());
  }

  // Returns whether all are in the table.
  AICORE bool ReadPositions(const Place& place, int64_t* positions) const {
    const Strip token = place.RunOf(a_.positions, a_.axes);
    for (int axis = 0; axis < a_.sections.axes; ++axis) {
      const uint64_t address = Offset(token, axis, 0).address;
      const int64_t position = token.dtype == TREADLE_INT64
                                   ? ReadScalar<int64_t>(address)
                                   : ReadScalar<int32_t>(address);
      if (position < 0 || position >= a_.max_position) return false;
      positions[axis] = position;
    }
    return true;
  }

  AICORE void ReadTables(const Place& place) {
    const Region row(rotated_);
    int64_t positions[kMaxAxes] = {};
    if (IsGiven(a_.positions) && !ReadPositions(place, positions)) {
      row.Fill(cos_, __builtin_nanf(""));
      row.Fill(sin_, 0);
      return;
    }
    ReadTable(cos_, place.RunOf(a_.cos, a_.axes), positions);
    ReadTable(sin_, place.RunOf(a_.sin, a_.axes), positions);
    row.Mul(sin_, sin_, signs_);
  }

  AICORE void Rotate(const Place& place) {
    ReadTables(place);
    const Region tile = place.region();
    const Region pairs(tile.rows(), rotated_, tile.pitch());
    const Buffer swapped = norm_.spare();
    // Adding -0 changes nothing, not even a zero's sign.
    if (rotated_ < tile.columns()) pairs.Fill(swapped, -0.0F);
    for (int row = 0; row < tile.rows(); ++row) {
      Region(rotated_).Gather(tile.RowOf(swapped, row), tile.RowOf(heads_, row),
                              rotated_, partners_, norm_.scratch());
    }
    pairs.MulByRow(heads_, cos_);
    pairs.MulByRow(swapped, sin_);
    pairs.Add(heads_, heads_, swapped);
  }

  AICORE void FindRstd(const Region& tile, Buffer x) const {
    norm_.ClearSums(tile.rows());
    norm_.AddDots(tile, x, x);
    norm_.FindRstd(tile.rows());
  }

  AICORE void Differentiate(const RotaryHeads& side, const Place& place) {
    const Region tile = place.region();
    core_.Read(tile, x_, place.In(side.x, a_.axes));
    FindRstd(tile, x_);
    norm_.BeginGradient(tile, heads_, x_, IsGiven(side.shares), share_);
    norm_.ClearSums(tile.rows());
    norm_.AddDots(tile, heads_, x_);
    norm_.EndGradient(tile, heads_, x_);
  }

  Core& core_;
  const RotaryArgs& a_;
  Normalizer norm_;
  Buffer heads_, x_;
  Buffer partners_, entries_, signs_, cos_, sin_, share_;
  int rotated_;
  int table_width_, table_pitch_;  // The pitch is whole blocks of 32 bytes.
};

AICORE inline void Run(Core& core, const RotaryArgs& args) {
  RotaryKernel kernel(core, args, args.sides[0].tiling.pitch);
  for (const RotaryHeads& side : args.sides) kernel.Run(side);
}

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_ROTARY_H_
