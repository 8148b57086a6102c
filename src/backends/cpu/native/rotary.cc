// The rotations, with or without a norm first, and their gradients.
#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "backends/cpu/heads.h"
#include "backends/cpu/native/norm.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// Tokens are taken in groups, whose tables are widened once for all heads. A
// token's table is its cosines and then its sines, each in whole packs.
struct TableLayout {
  explicit TableLayout(const RotaryProblem& p)
      : half(RoundUp(p.rotary_dim / 2, kPack) * (p.interleaved ? 2 : 1)),
        group(std::clamp<int64_t>(2048 / std::max<int64_t>(half, 1), 1, 32)) {}

  int64_t Floats() const { return 2 * half * group; }

  int64_t half, group;
};

// Interleaved tables have an entry for each channel, and signed sines.
template <Format F>
[[gnu::flatten]] void WidenTable(const RotaryProblem& p, const Token& token,
                                 int64_t half, float* table) {
  const AnyRows cosines(token.cos);
  const AnyRows sines(token.sin);
  ForPacks(p.rotary_dim / 2, [&](auto at) {
    const Pack cos = cosines.Load(at);
    const Pack sin = p.inverse ? -sines.Load(at) : sines.Load(at);
    const auto put = [&](int64_t index, Pack c, Pack s) {
      WritePack(table + index, c);
      WritePack(table + half + index, s);
    };
    if (!p.interleaved)
      return put(at.index, Arranged<F>(cos), Arranged<F>(sin));
    const auto paired = [](Vec even, Vec odd) {
      return F == Format::kBFloat16 ? Pack(even, odd) : Zip({even, odd});
    };
    put(2 * at.index, paired(cos.a, cos.a), paired(-sin.a, sin.a));
    put(2 * at.index + kPack, paired(cos.b, cos.b), paired(-sin.b, sin.b));
  });
}

// Evenly spaced heads: those of one token, or one head of several tokens.
struct HeadRun {
  const RotarySide& side;
  Token token;
  int64_t head, count;
  bool along_tokens;
  const float* table;
  int64_t table_half;

  template <Format F>
  Rows<F> Of(const Heads& heads, int64_t width, bool stream = false) const {
    return {token.Head(heads, head),
            along_tokens ? heads.token_stride : heads.head_stride, width,
            stream};
  }

  const float* Table(int64_t row) const {
    return table + (along_tokens ? row * 2 * table_half : 0);
  }
};

// Calls body(run) for runs that cover a range of tokens, in memory's order.
template <typename Body>
void ForHeadRuns(const RotaryProblem& p, Format format, Range tokens,
                 float* tables, const Body& body) {
  const TableLayout layout(p);
  const auto widen = TREADLE_INSTANCE(WidenTable, format);
  while (tokens.begin < tokens.end) {
    const Token first =
        TokenOf(p, tokens.begin / p.tokens, tokens.begin % p.tokens);
    const int64_t count = std::min(
        {layout.group, tokens.end - tokens.begin, p.tokens - first.index});
    const auto table = [&](int64_t i) { return tables + i * 2 * layout.half; };
    for (int64_t i = 0; i < count; ++i) {
      widen(p, TokenOf(p, first.batch, first.index + i), layout.half, table(i));
    }
    for (const RotarySide* side : {&p.query, &p.key}) {
      const bool along_tokens =
          count > 1 && (side->heads < 2 || std::abs(side->in.token_stride) <
                                               std::abs(side->in.head_stride));
      for (int64_t i = 0; i < (along_tokens ? side->heads : count); ++i) {
        HeadRun run{*side, first, i, count, along_tokens, tables, layout.half};
        if (!along_tokens) {
          run.token.index += i;
          run.head = 0;
          run.count = side->heads;
          run.table = table(i);
        }
        body(run);
      }
    }
    tokens.begin += count;
  }
}

// A head is up to three regions: the two halves of the rotated channels, and
// those that pass through. Sums over heads leave a pack between regions, as the
// last pack of each may be partial.
constexpr int64_t kRegionGaps = 3 * kPack;

struct HeadShape {
  explicit HeadShape(const RotaryProblem& p)
      : size(p.head_size), rotated(p.rotary_dim) {}

  int64_t size, rotated;
};

// Rotates the channels that get(at) gives and hands them to set(at, gap,
// value). It reads both channels of a pair before it sets either.
template <Format F, typename Getter, typename Setter>
void RotateHalves(HeadShape shape, const float* table, int64_t table_half,
                  const Getter& get, const Setter& set) {
  const int64_t half = shape.rotated / 2;
  ForPacks(half, [&](auto at) {
    const Pack cos = ReadPack(table + at.index);
    const Pack sin = ReadPack(table + table_half + at.index);
    const Pack x = get(at);
    const Pack y = get(Shifted(at, half));
    set(at, 0, Fma(x, cos, -(y * sin)));
    set(Shifted(at, half), kPack, Fma(y, cos, x * sin));
  });
  ForPacks(shape.size - shape.rotated, [&](auto at) {
    const auto rest = Shifted(at, shape.rotated);
    set(rest, 2 * kPack, Quieted<F>(get(rest)));
  });
}

template <Format F>
Pack SwapNeighbours(Pack x) {
  if (F == Format::kBFloat16) return {x.b, x.a};
  return {Shuffle<Pattern::kSwap, 1>(x.a, x.a),
          Shuffle<Pattern::kSwap, 1>(x.b, x.b)};
}

// Stores that go around the cache must stay aligned in every region.
bool StreamsHeads(const RotaryProblem& p, const RotarySide& side) {
  return p.rotary_dim % (2 * kPack) == 0 &&
         Streams(p.batch * p.tokens * side.heads * p.head_size, side.out,
                 side.in);
}

template <Format F>
[[gnu::flatten]] void RotateRun(const RotaryProblem& p, const HeadRun& run) {
  const HeadShape shape(p);
  const int64_t table_half = run.table_half;
  const auto in = run.Of<F>(run.side.in, shape.size);
  const auto out =
      run.Of<F>(run.side.out, shape.size, StreamsHeads(p, run.side));
  for (int64_t row = 0; row < run.count; ++row) {
    const float* table = run.Table(row);
    if (!p.interleaved) {
      RotateHalves<F>(
          shape, table, table_half, [&](auto at) { return in[row].Fetch(at); },
          [&](auto at, int64_t /*gap*/, Pack y) { out[row].Store(at, y); });
      continue;
    }
    ForPacks(shape.rotated, [&](auto at) {
      const Pack x = in[row].Fetch(at);
      const Pack sin = ReadPack(table + table_half + at.index);
      out[row].Store(
          at, Fma(x, ReadPack(table + at.index), SwapNeighbours<F>(x) * sin));
    });
    ForPacks(shape.size - shape.rotated, [&](auto at) {
      const auto rest = Shifted(at, shape.rotated);
      out[row].Store(rest, Quieted<F>(in[row].Fetch(rest)));
    });
  }
}

template <Format F>
[[gnu::flatten]] void NormAndRotateRun(const RotaryProblem& p,
                                       const HeadRun& run) {
  const HeadShape shape(p);
  const bool rounds = p.round_before_weight;
  const Gain<F> gain(run.side.weight, p.weight_offset);
  const auto in = run.Of<F>(run.side.in, shape.size);
  const auto out =
      run.Of<F>(run.side.out, shape.size, StreamsHeads(p, run.side));
  InTwoPasses(
      run.count, shape.size,
      [&](int64_t row) {
        return RstdOf(shape.size, p.eps,
                      [&](auto at) { return in[row].Fetch(at); });
      },
      [&](int64_t row, float r) {
        RotateHalves<F>(
            shape, run.Table(row), run.table_half,
            [&](auto at) {
              Pack normal = in[row].Load(at) * r;
              if (rounds) normal = in.Round(normal);
              return out.Round(normal * gain.Load(at));
            },
            [&](auto at, int64_t /*gap*/, Pack y) { out[row].Store(at, y); });
      });
}

int64_t RotaryTasks(const Context& context, const RotaryProblem& p) {
  const int64_t tokens = p.batch * p.tokens;
  const int64_t elements = tokens * (p.query.heads + p.key.heads) * p.head_size;
  return TaskCount(context, tokens, elements * (p.normalize ? 3 : 1));
}

// The format of the heads, and of whatever else is given.
template <typename... Others>
Format FormatOfHeads(const RotaryProblem& p, const Others&... others) {
  return FormatOf(p.query.in, p.query.out, UnlessFloat32(p.query.weight),
                  p.key.in, p.key.out, UnlessFloat32(p.key.weight), others...);
}

struct Rotary : Provider {
  static Answer Accepts(const Context& context, const RotaryProblem& p) {
    return Tuned(Scratch::WorkspaceSize(RotaryTasks(context, p),
                                        TableLayout(p).Floats()));
  }

  static treadle_status Run(const Context& context, const RotaryProblem& p) {
    const Format format = FormatOfHeads(p);
    const auto kernel = p.normalize ? TREADLE_INSTANCE(NormAndRotateRun, format)
                                    : TREADLE_INSTANCE(RotateRun, format);
    ParallelFor(context, p.batch * p.tokens, RotaryTasks(context, p),
                [&](int64_t task, Range tokens) {
                  const Scratch tables(context, task, TableLayout(p).Floats());
                  ForHeadRuns(p, format, tokens, tables.data(),
                              [&](const HeadRun& run) { kernel(p, run); });
                });
    return TREADLE_OK;
  }
};

template <Format F>
[[gnu::flatten]] void NormRotaryBackwardRun(const RotaryProblem& p,
                                            const HeadRun& run,
                                            const Heads& inputs,
                                            ColumnSums* sums) {
  const HeadShape shape(p);
  const Gain<F> gain(run.side.weight, p.weight_offset);
  const auto x = run.Of<F>(inputs, shape.size);
  const auto upstream = run.Of<F>(run.side.in, shape.size);
  const auto dx =
      run.Of<F>(run.side.out, shape.size, StreamsHeads(p, run.side));
  ColumnSums grad_weight = *sums;
  InTwoPasses(
      run.count, shape.size,
      [&](int64_t row) {
        Pack squares = 0.0F;
        Pack dot = 0.0F;
        RotateHalves<F>(
            shape, run.Table(row), run.table_half,
            [&](auto at) { return upstream[row].Fetch(at); },
            [&](auto at, int64_t /*gap*/, Pack dy) {
              const Pack value = x[row].Fetch(at);
              squares = Fma(value, value, squares);
              dot = Fma(dy * gain.Load(at), value, dot);
            });
        const float r = ReciprocalRms(SumOf(squares), shape.size, p.eps);
        return RowGradient{r, SumOf(dot) * r / static_cast<float>(shape.size)};
      },
      [&](int64_t row, RowGradient whole) {
        RotateHalves<F>(
            shape, run.Table(row), run.table_half,
            [&](auto at) { return upstream[row].Load(at); },
            [&](auto at, int64_t gap, Pack dy) {
              const Pack normal = x[row].Load(at) * whole.rstd;
              grad_weight.Add(at.index + gap, dy, normal);
              dx[row].Store(at,
                            whole.InputGradient(dy * gain.Load(at), normal));
            });
        grad_weight.EndRow();
      });
  *sums = grad_weight;
}

struct QkNormRotaryBackward : Provider {
  // A task has the query's sums, the key's, and its tables.
  static int64_t SumsFloats(const RotaryProblem& p) {
    return ColumnSums::Floats(p.head_size + kRegionGaps);
  }
  static int64_t Floats(const RotaryProblem& p) {
    return 2 * SumsFloats(p) + TableLayout(p).Floats();
  }

  static Answer Accepts(const Context& context,
                        const QkNormRotaryBackwardProblem& p) {
    return Tuned(
        TaskBytes(RotaryTasks(context, p.rotation), Floats(p.rotation)));
  }

  static void StoreRegions(const RotaryProblem& p, Format format,
                           const float* sums, const Vector& out) {
    const auto store = TREADLE_INSTANCE(NarrowRow, format);
    const int64_t starts[] = {0, p.rotary_dim / 2, p.rotary_dim, p.head_size};
    for (int64_t i = 0; out && i < 3; ++i) {
      store(sums + starts[i] + i * kPack, From(out, starts[i]),
            starts[i + 1] - starts[i]);
    }
  }

  static treadle_status Run(const Context& context,
                            const QkNormRotaryBackwardProblem& problem) {
    const RotaryProblem& p = problem.rotation;
    const Format format = FormatOfHeads(p, problem.query, problem.key);
    const auto kernel = TREADLE_INSTANCE(NormRotaryBackwardRun, format);
    const int64_t tasks = RotaryTasks(context, p);
    const int64_t side = SumsFloats(p);
    ParallelFor(
        context, p.batch * p.tokens, tasks, [&](int64_t task, Range tokens) {
          float* memory = TaskFloats(context, task, Floats(p));
          ColumnSums query(memory, p.head_size + kRegionGaps);
          ColumnSums key(memory + side, p.head_size + kRegionGaps);
          ForHeadRuns(p, format, tokens, memory + 2 * side,
                      [&](const HeadRun& run) {
                        const bool is_key = &run.side == &p.key;
                        kernel(p, run, is_key ? problem.key : problem.query,
                               is_key ? &key : &query);
                      });
          query.Flush();
          key.Flush();
        });
    const float* sums = SumOverTasks(context, tasks, Floats(p), 2 * side);
    StoreRegions(p, format, sums, problem.grad_q_weight);
    StoreRegions(p, format, sums + side, problem.grad_k_weight);
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Rotary, RotaryOps> kRotary;
const IsaRegistration<QkNormRotaryBackward, QkNormRotaryBackwardOps>
    kQkNormRotaryBackward;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
