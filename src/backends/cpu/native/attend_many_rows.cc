// Attention of many rows. They stay in L2 while blocks of keys pass by, with an
// online softmax.
#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/attend.h"
#include "backends/cpu/native/attend_squares.h"
#include "backends/cpu/native/transcendental.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

struct ForwardMemory {
  ForwardMemory(Carver& carver, int64_t rows, int64_t block, int64_t key_width,
                int64_t value_width)
      : queries(carver.Take(rows, key_width)),
        sums(carver.Take(rows, value_width)),
        keys(carver.Take(block, key_width)),
        values(carver.Take(block, value_width)),
        scores(carver.Take(block, kPack)),
        tops(carver.Take(rows)),
        totals(carver.Take(rows)) {}

  Squares queries, sums;  // Each square is transposed.
  Squares keys, values;
  Squares scores;  // Of one pack of rows.
  float *tops, *totals;
};

[[gnu::flatten, gnu::noinline]] void CapSquare(float* scores, float softcap) {
  for (int64_t i = 0; i < kSquare; i += kPack) {
    WritePack(scores + i, Tanh(ReadPack(scores + i)) * softcap);
  }
}

// One step of the online softmax for a pack of rows: turns their scores into
// weights, and returns what their earlier sums are to be multiplied by.
[[gnu::flatten, gnu::noinline]] Pack WeighSquares(float* scores, int64_t count,
                                                  float* tops, float* totals) {
  const Pack old_top = ReadPack(tops);
  Pack top = old_top;
  Pack other_top = old_top;
  for (int64_t i = 0; i < count * kSquare; i += 2 * kPack) {
    top = Max(ReadPack(scores + i), top);
    other_top = Max(ReadPack(scores + i + kPack), other_top);
  }
  top = Max(top, other_top);
  Pack total = 0.0F;
  for (int64_t i = 0; i < count * kSquare; i += kPack) {
    const Pack weight = ExpOfBounded(ReadPack(scores + i) - top);
    WritePack(scores + i, weight);
    total = total + weight;
  }
  const Pack decay = ExpOfBounded(old_top - top);
  WritePack(tops, top);
  WritePack(totals, Fma(ReadPack(totals), decay, total));
  return decay;
}

Span AllKeysOf(const HeadGroup& g) {
  return g.sequence.TiledKeysOf(g.sequence.queries, g.scoring,
                                KeyBlocks::kSize);
}

class ManyRows {
 public:
  ManyRows(const HeadGroup& g, Span rows, const ForwardMemory& memory)
      : g_(g),
        rows_(rows),
        m_(memory),
        multiplier_(IsInBFloat16(g)),
        blocks_(g, AllKeysOf(g), rows),
        queries_(g.RowsOf(g.query, g.keys.width), rows),
        out_(g.RowsOf(g.out, g.values.width), rows) {}

  // Rows are loaded during the first block and stored during the last, while
  // they are in L1.
  void Attend() {
    for (bool first = true; first || !blocks_.done(); first = false) {
      const Span block = blocks_.Load(m_.keys, m_.values);
      multiplier_.Prepare(m_.keys, block.size(), Summed::kAcross);
      multiplier_.Prepare(m_.values, block.size(), Summed::kDown);
      for (int64_t pack = 0; pack * kPack < rows_.size(); ++pack) {
        if (first) Start(pack);
        AddBlock(pack, block);
        if (blocks_.done()) Finish(pack);
      }
    }
  }

 private:
  void Start(int64_t pack) {
    const Squares queries = m_.queries.From(pack);
    LoadSquares(queries_, PartOf(rows_, kPack, pack).size(), queries);
    TransposeEach(queries, queries);
    multiplier_.Prepare(queries, kPack, Summed::kDown);
    m_.sums.Clear(pack);
    for (int64_t i = pack * kPack; i < (pack + 1) * kPack; ++i) {
      g_.StartRow(rows_.begin + i, m_.tops + i, m_.totals + i);
    }
  }

  void AddBlock(int64_t pack, Span block) {
    const Span rows = PartOf(rows_, kPack, pack);
    const Span squares = PartsWith(block, kPack, g_.KeysOf(rows));
    if (squares.size() == 0) return;
    const PackMask mask(g_, rows);
    const float softcap = g_.scoring.softcap;
    const float scale = g_.scoring.scale / (softcap != 0 ? softcap : 1);
    for (int64_t i = squares.begin; i < squares.end; ++i) {
      float* const scores = m_.scores.At(i, 0);
      multiplier_.Multiply(m_.keys.Rightwards(i, 0),
                           m_.queries.Rightwards(pack, 0), m_.keys.columns,
                           {scores, scale, false});
      if (softcap != 0) CapSquare(scores, softcap);
      mask.Apply(scores, block.begin + i * kPack);
    }
    float* const weights = m_.scores.At(squares.begin, 0);
    const Pack decay =
        WeighSquares(weights, squares.size(), m_.tops + pack * kPack,
                     m_.totals + pack * kPack);
    multiplier_.Prepare(weights, squares.size(), Summed::kDown);
    for (int64_t j = 0; j < m_.values.columns; ++j) {
      multiplier_.MultiplyTransposed(m_.values.Downwards(squares.begin, j),
                                     m_.scores.Downwards(squares.begin, 0),
                                     squares.size(),
                                     {m_.sums.At(pack, j), decay, true});
    }
  }

  void Finish(int64_t pack) {
    const Span rows = PartOf(rows_, kPack, pack);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float& total = m_.totals[row - rows_.begin];
      total = g_.FinishRow(row, m_.tops[row - rows_.begin], total);
    }
    const Pack factor = g_.value_scale / ReadPack(m_.totals + pack * kPack);
    float* const sums = m_.sums.At(pack, 0);
    for (int64_t i = 0; i < m_.sums.columns * kSquare; i += kPack) {
      WritePack(sums + i, ReadPack(sums + i) * factor);
    }
    TransposeEach(m_.sums.From(pack), m_.sums.From(pack));
    StoreSquares(m_.sums.From(pack), rows.size(), out_);
  }

  const HeadGroup& g_;
  Span rows_;
  ForwardMemory m_;
  SquareMultiplier multiplier_;
  KeyBlocks blocks_;
  RowStream queries_, out_;
};

TREADLE_END_KERNELS
}  // namespace

TREADLE_BEGIN_KERNELS

int64_t MostManyRows(int64_t key_width, int64_t value_width) {
  // Their queries and their sums take 512 KiB.
  const int64_t floats =
      RoundUp(key_width, kPack) + RoundUp(value_width, kPack);
  return std::clamp<int64_t>(131072 / floats / kPack * kPack, 128, 1024);
}

int64_t ManyRowsFloats(int64_t rows, int64_t keys, int64_t key_width,
                       int64_t value_width) {
  Carver carver(nullptr);
  const ForwardMemory memory(carver, rows, std::min(keys, KeyBlocks::kSize),
                             key_width, value_width);
  return carver.used();
}

void AttendManyRows(const HeadGroup& group, Span rows, float* scratch) {
  Carver carver(scratch);
  const ForwardMemory memory(
      carver, rows.size(), std::min(AllKeysOf(group).size(), KeyBlocks::kSize),
      group.keys.width, group.values.width);
  ManyRows(group, rows, memory).Attend();
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA
