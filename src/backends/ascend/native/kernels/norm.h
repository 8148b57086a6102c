// The norms and their gradients. Each makes two passes over a row's chunks, and
// a row of one chunk stays in the buffer between them. A gradient that is not
// given rstd finds it in one more pass.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_NORM_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_NORM_H_

#include "backends/ascend/native/kernels/normalizer.h"
#include "backends/ascend/native/kernels/swish.h"

namespace treadle::ascend::native {

// Reads x, or its rounded sum with the residual.
AICORE inline void ReadNormInput(Core& core, const NormArgs& a,
                                 const Normalizer& norm, const Place& place,
                                 Buffer x) {
  const Region tile = place.region();
  core.Read(tile, x, place.In(a.x, a.axes));
  if (!IsGiven(a.residual)) return;
  core.Read(tile, norm.spare(), place.In(a.residual, a.axes));
  tile.Add(x, x, norm.spare());
  tile.Round(x, a.sum.first.dtype, norm.scratch());
}

// Leaves the SiLU of the gate in norm.spare().
AICORE inline Swish ReadGate(Core& core, const Normalizer& norm,
                             const Region& tile, const Strip& gate) {
  core.Read(tile, norm.spare(), gate);
  return Swish(tile, norm.spare(), norm.spare(), norm.spare(), norm.scratch());
}

AICORE inline void Run(Core& core, const NormArgs& a) {
  const Tiling& tiling = a.tiling;
  const Buffer x = core.AllocateTile();
  Normalizer norm(core, a.settings, tiling.pitch);
  const int32_t dtype = IsGiven(a.sum) ? a.sum.first.dtype : a.x.first.dtype;
  if (tiling.chunks == 1) norm.ReadWeight(a.weight, 0, tiling.width);

  for (int64_t i = core.index(); i < tiling.tiles; i += core.count()) {
    const Place first(tiling, i);
    const int rows = first.region().rows();
    norm.ClearSums(rows);
    for (int64_t chunk = 0; chunk < tiling.chunks; ++chunk) {
      const Place place = first.Chunk(chunk);
      ReadNormInput(core, a, norm, place, x);
      norm.AddDots(place.region(), x, x);
    }
    norm.FindRstd(rows);
    core.Write(Region(rows), first.In(a.rstd, a.axes), norm.rstd());

    for (int64_t chunk = 0; chunk < tiling.chunks; ++chunk) {
      const Place place = first.Chunk(chunk);
      const Region tile = place.region();
      if (tiling.chunks > 1) {
        ReadNormInput(core, a, norm, place, x);
        norm.ReadWeight(a.weight, place.column(), tile.columns());
      }
      core.Write(tile, place.In(a.sum, a.axes), x);
      norm.Normalize(tile, x, dtype);
      if (IsGiven(a.gate)) {
        ReadGate(core, norm, tile, place.In(a.gate, a.axes));
        tile.Mul(x, x, norm.spare());
      }
      core.Write(tile, place.In(a.out, a.axes), x);
    }
  }
}

class NormBackwardKernel {
 public:
  AICORE NormBackwardKernel(Core& core, const NormBackwardArgs& args)
      : core_(core),
        a_(args),
        norm_(core, args.settings, args.tiling.pitch),
        dy_(core.AllocateTile()),
        x_(core.AllocateTile()),
        grad_gate_(core.AllocateTile()),
        share_(core.Allocate(args.tiling.pitch)),
        stored_share_(Offset(args.shares, core.index(), 0)),
        wide_(args.tiling.chunks > 1) {}

  AICORE void Run() {
    const Tiling& tiling = a_.tiling;
    const Region row(Min<int64_t>(tiling.width, tiling.pitch));
    if (!wide_) {
      norm_.ReadWeight(a_.weight, 0, row.columns());
      row.Fill(share_, 0);
    }
    for (int64_t i = core_.index(); i < tiling.tiles; i += core_.count()) {
      const Place first(tiling, i);
      const int rows = first.region().rows();
      const bool resumes = i != core_.index();
      if (wide_ && resumes && IsGiven(stored_share_)) Core::AwaitStores();
      if (IsGiven(a_.rstd)) {
        core_.Read(Region(rows), norm_.rstd(), first.In(a_.rstd, a_.axes));
      } else {
        FindRstd(first);
      }
      norm_.ClearSums(rows);
      for (int64_t chunk = 0; chunk < tiling.chunks; ++chunk) {
        Reduce(first.Chunk(chunk), resumes);
      }
      for (int64_t chunk = 0; chunk < tiling.chunks; ++chunk) {
        WriteGradient(first.Chunk(chunk));
      }
    }
    if (!wide_) core_.Write(row, stored_share_, share_);
  }

 private:
  AICORE void FindRstd(const Place& first) {
    const int rows = first.region().rows();
    norm_.ClearSums(rows);
    for (int64_t chunk = 0; chunk < a_.tiling.chunks; ++chunk) {
      const Place place = first.Chunk(chunk);
      core_.Read(place.region(), x_, place.In(a_.x, a_.axes));
      norm_.AddDots(place.region(), x_, x_);
    }
    norm_.FindRstd(rows);
  }

  AICORE void Read(const Place& place, bool add_to_share) {
    const Region tile = place.region();
    core_.Read(tile, dy_, place.In(a_.grad_out, a_.axes));
    const bool has_x = !wide_ && !IsGiven(a_.rstd);  // From FindRstd.
    if (!has_x) core_.Read(tile, x_, place.In(a_.x, a_.axes));
    if (wide_) norm_.ReadWeight(a_.weight, place.column(), tile.columns());
    if (IsGiven(a_.gate)) {
      ReadGate(core_, norm_, tile, place.In(a_.gate, a_.axes))
          .FindSlope(grad_gate_);
      tile.Mul(grad_gate_, grad_gate_, dy_);
      tile.Mul(dy_, dy_, norm_.spare());
    }
    norm_.BeginGradient(tile, dy_, x_, add_to_share, share_);
  }

  // The share of a wide row does not fit the buffer, and grows in the
  // workspace.
  AICORE void Reduce(const Place& place, bool resumes) {
    const Region row(place.region().columns());
    const Strip stored = Offset(stored_share_, 0, place.column());
    if (wide_ && IsGiven(stored)) {
      if (resumes) {
        core_.Read(row, share_, stored);
      } else {
        row.Fill(share_, 0);
      }
    }
    Read(place, IsGiven(stored));
    if (wide_) core_.Write(row, stored, share_);
    norm_.AddDots(place.region(), dy_, x_);
  }

  AICORE void WriteGradient(const Place& place) {
    const Region tile = place.region();
    if (wide_) Read(place, false);
    if (IsGiven(a_.gate)) {
      tile.Mul(grad_gate_, grad_gate_, x_);
      norm_.MulByWeight(tile, grad_gate_);
      core_.Write(tile, place.In(a_.grad_gate, a_.axes), grad_gate_);
    }
    norm_.EndGradient(tile, dy_, x_);
    if (IsGiven(a_.grad_sum)) {
      core_.Read(tile, x_, place.In(a_.grad_sum, a_.axes));
      tile.Add(dy_, dy_, x_);
    }
    core_.Write(tile, place.In(a_.grad_x, a_.axes), dy_);
    core_.Write(tile, place.In(a_.grad_residual, a_.axes), dy_);
  }

  Core& core_;
  const NormBackwardArgs& a_;
  Normalizer norm_;
  Buffer dy_, x_, grad_gate_, share_;
  Strip stored_share_;
  bool wide_;
};

AICORE inline void Run(Core& core, const NormBackwardArgs& args) {
  NormBackwardKernel(core, args).Run();
}

// Cores share out the columns. With no rows the sum is zero.
AICORE inline void Run(Core& core, const SumRowsArgs& a) {
  const Tiling& tiling = a.tiling;
  const Buffer rows = core.AllocateTile();
  const Buffer sum = core.Allocate(tiling.pitch);
  for (int64_t chunk = core.index(); chunk < tiling.chunks;
       chunk += core.count()) {
    const int64_t column = chunk * tiling.pitch;
    const Region row(Min<int64_t>(tiling.pitch, tiling.width - column));
    row.Fill(sum, 0);
    for (int64_t i = 0; i < tiling.tiles; ++i) {
      const Place place(tiling, i, chunk);
      core.Read(place.region(), rows, place.In(a.in));
      place.region().AddRowsTo(sum, rows);
    }
    core.Write(row, Offset(a.out, 0, column), sum);
  }
}

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_NORM_H_
