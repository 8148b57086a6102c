// The rotations, with or without a norm first, and their gradients.
#include "ops/rotary.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "backends/cpu/heads.h"
#include "backends/cpu/native/norm.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// A head is up to three regions: the two halves of the rotated channels, and
// those that pass through. Interleaved pairs all lie in the first. Gains and
// sums over heads leave a pack between regions, as the last pack of each may be
// partial.
int64_t RegionFloats(const RotaryProblem& p) {
  return RoundUp(p.head_size, kPack) + 3 * kPack;
}

// Tokens are taken in groups, whose tables are widened once for all heads. A
// token's table is its cosines and then its sines, each in whole packs. With
// sections, each pair's axis follows the tables. Each group restarts the
// streams of the query and the key, so it is as large as the stack allows.
struct TableLayout {
  explicit TableLayout(const RotaryProblem& p)
      : half(Half(p)),
        group(std::clamp<int64_t>(
            std::min(p.tokens,
                     (Scratch::kStackFloats - half - 2 * RegionFloats(p)) /
                         std::max<int64_t>(2 * half, 1)),
            1, 128)),
        axes(p.sections ? half : 0) {}

  static int64_t Half(const RotaryProblem& p) {
    return RoundUp(p.rotary_dim / 2, kPack) * (p.interleaved ? 2 : 1);
  }

  int64_t Floats() const { return 2 * half * group + axes; }

  int64_t half, group, axes;
};

// Takes each lane from the row of its pair's axis.
template <typename At>
Pack LoadByAxis(const AnyRows& first, const Token& token, const float* axes,
                At at) {
  const Pack axis = ReadPack(axes + at.index);
  const auto of = [&](int i) {
    return first.Offset(token.axis_offsets[i]).Load(at);
  };
  return IfLess(axis, 1.0F, of(0), IfLess(axis, 2.0F, of(1), of(2)));
}

// Interleaved tables have an entry for each channel, and signed sines.
template <Format F>
[[gnu::flatten]] void WidenTable(const RotaryProblem& p, const Token& token,
                                 int64_t half, const float* axes,
                                 float* table) {
  const AnyRows cosines(token.cos, 0, 0);
  const AnyRows sines(token.sin, 0, 0);
  const bool alike = F != Format::kAny && !p.interleaved && axes == nullptr &&
                     FormatOf(token.cos, token.sin) == F;
  ForPacks(p.rotary_dim / 2, [&](auto at) {
    cosines.LookAhead(at);
    sines.LookAhead(at);
    const auto load = [&](const AnyRows& row) {
      return axes == nullptr ? row.Load(at) : LoadByAxis(row, token, axes, at);
    };
    const Pack cos = alike ? Rows<F>(token.cos).Load(at) : load(cosines);
    Pack sin = alike ? Rows<F>(token.sin).Load(at) : load(sines);
    if (p.inverse) sin = -sin;
    const auto put = [&](int64_t index, Pack c, Pack s) {
      WritePack(table + index, c);
      WritePack(table + half + index, s);
    };
    if (alike) return put(at.index, cos, sin);
    if (!p.interleaved)
      return put(at.index, Arranged<F>(cos), Arranged<F>(sin));
    const auto paired = [](Vec even, Vec odd) {
      return F == Format::kBFloat16 ? Pack(even, odd) : Zip({even, odd});
    };
    put(2 * at.index, paired(cos.a, cos.a), paired(-sin.a, sin.a));
    put(2 * at.index + kPack, paired(cos.b, cos.b), paired(-sin.b, sin.b));
  });
}

// The position of one head in a HeadRun. The outer axis is the tokens or the
// heads, whichever is outer in memory.
struct Place {
  int64_t outer = 0, inner = 0;
};

template <Format F>
struct HeadRows {
  Rows<F> first;
  int64_t outer_stride;

  Rows<F> operator[](Place place) const {
    return first[place.inner].Offset(place.outer * outer_stride);
  }
};

// The query's or the key's heads for a group of tokens, in memory's order.
class HeadRun {
 public:
  HeadRun(const RotaryProblem& p, const RotarySide& side, const Token& first,
          int64_t tokens, const float* tables)
      : side_(side),
        first_(first),
        size_(p.head_size),
        tokens_inside_(side.heads < 2 ||
                       (tokens > 1 && std::abs(side.in.token_stride) <
                                          std::abs(side.in.head_stride))),
        inner_(tokens_inside_ ? tokens : side.heads),
        count_(tokens * side.heads),
        tables_(tables),
        table_half_(TableLayout::Half(p)),
        table_strides_(tokens_inside_ ? Place{0, 2 * table_half_}
                                      : Place{2 * table_half_, 0}) {
    // Non-temporal stores must stay aligned in every region.
    streams_ =
        p.rotary_dim % (2 * kPack) == 0 &&
        Output(p.batch * p.tokens * side.heads * size_, side.out, side.in)
            .streams &&
        OuterStride(side.out) * SizeOf(side.out.dtype) % kCacheLine == 0;
  }

  const RotarySide& side() const { return side_; }
  int64_t count() const { return count_; }
  int64_t table_half() const { return table_half_; }

  template <Format F>
  HeadRows<F> Of(const Heads& heads, Access access = {}) const {
    const int64_t stride =
        tokens_inside_ ? heads.token_stride : heads.head_stride;
    return {{first_.Head(heads, 0), stride, size_, access}, OuterStride(heads)};
  }

  // Without a norm, some values may only be copied, and so must not be flushed.
  template <Format F>
  HeadRows<F> Out(bool is_normalized) const {
    return Of<F>(side_.out,
                 {.streams = streams_,
                  .flushes = is_normalized && kHasPairs && PrefersPairs()});
  }

  // Returns *place, and advances it to the next head.
  Place Next(Place* place) const {
    const Place current = *place;
    if (++place->inner == inner_) *place = {current.outer + 1, 0};
    return current;
  }

  // Calls body(i, place) for `count` heads from *next on, and advances it.
  template <typename Body>
  void ForNext(Place* next, int64_t count, const Body& body) const {
    for (int64_t i = 0; i < count;) {
      const int64_t end = std::min(inner_, next->inner + count - i);
      Place place = *next;
      do body(i++, place);
      while (++place.inner < end);
      *next = end == inner_ ? Place{place.outer + 1, 0} : place;
    }
  }

  // Takes each group of heads through measure(lane, place), results =
  // conclude(count) and apply(lane, place, results). Heads are too short to
  // take turns as rows do, so a whole group is measured, and then the one
  // before it is applied while its results are computed.
  template <typename Measure, typename Conclude, typename Apply>
  void ForGroups(int64_t group, const Measure& measure,
                 const Conclude& conclude, const Apply& apply) const {
    Place measured;
    Place applied;
    decltype(conclude(0)) results[2];
    int64_t before = 0;
    for (int64_t left = count_, turn = 0; left > 0 || before > 0; turn ^= 1) {
      const int64_t heads = std::min(left, group);
      ForNext(&measured, heads, measure);
      if (heads > 0) results[turn] = conclude(heads);
      ForNext(&applied, before, [&](int64_t lane, Place place) {
        apply(lane, place, results[turn ^ 1]);
      });
      before = heads;
      left -= heads;
    }
  }

  const float* Table(Place place) const {
    return tables_ + place.outer * table_strides_.outer +
           place.inner * table_strides_.inner;
  }

 private:
  int64_t OuterStride(const Heads& heads) const {
    return tokens_inside_ ? heads.head_stride : heads.token_stride;
  }

  const RotarySide& side_;
  const Token& first_;
  int64_t size_;
  bool tokens_inside_, streams_;
  int64_t inner_, count_;
  const float* tables_;
  int64_t table_half_;
  Place table_strides_;
};

// Calls body(run, 0) for the query and body(run, 1) for the key, with runs that
// cover a range of tokens.
template <typename Body>
void ForHeadRuns(const RotaryProblem& p, Format format, Range tokens,
                 float* tables, const Body& body) {
  const TableLayout layout(p);
  const auto widen = TREADLE_INSTANCE(WidenTable, format);
  float* const axes =
      p.sections ? tables + layout.Floats() - layout.axes : nullptr;
  for (int64_t pair = 0; pair < layout.axes; ++pair)
    axes[pair] = static_cast<float>(p.sections.AxisOf(pair));
  while (tokens.begin < tokens.end) {
    const Token first =
        TokenOf(p, tokens.begin / p.tokens, tokens.begin % p.tokens);
    const int64_t count = std::min(
        {layout.group, tokens.end - tokens.begin, p.tokens - first.index});
    for (int64_t i = 0; i < count; ++i) {
      widen(p, TokenOf(p, first.batch, first.index + i), layout.half, axes,
            tables + i * 2 * layout.half);
    }
    if (p.query.heads > 0) body(HeadRun(p, p.query, first, count, tables), 0);
    if (p.key.heads > 0) body(HeadRun(p, p.key, first, count, tables), 1);
    tokens.begin += count;
  }
}

// Calls body(channel, width, place among RegionFloats) for each region.
template <typename Body>
void ForRegions(const RotaryProblem& p, const Body& body) {
  const int64_t starts[] = {0, p.interleaved ? p.rotary_dim : p.rotary_dim / 2,
                            p.rotary_dim, p.head_size};
  for (int64_t i = 0; i < 3; ++i) {
    body(starts[i], starts[i + 1] - starts[i], starts[i] + i * kPack);
  }
}

// The query's gain, and then the key's.
Floats WidenGains(const RotaryProblem& p, Format format, float* memory) {
  const auto widen = TREADLE_INSTANCE(WidenGain, format);
  const Floats gains{memory, RegionFloats(p)};
  ForRegions(p, [&](int64_t channel, int64_t width, int64_t place) {
    if (width == 0) return;
    widen(From(p.query.weight, channel), p.weight_offset, width,
          gains[0] + place);
    widen(From(p.key.weight, channel), p.weight_offset, width,
          gains[1] + place);
  });
  return gains;
}

// Whether RoundBounded can take normalised values times these gains.
bool AreBounded(const RotaryProblem& p, Floats gains) {
  Pack top = 0.0F;
  ForRegions(p, [&](int64_t /*channel*/, int64_t width, int64_t place) {
    for (int64_t i = place; i < place + width; i += kPack) {
      top = MaxAbs(ReadPack(gains[0] + i), MaxAbs(ReadPack(gains[1] + i), top));
    }
  });
  return MaxOf(top) < 0x1p64F;
}

// With kPlain, all channels rotate and each half is a whole number of packs.
// Most heads are like that, and are so short that testing for the other cases
// would add a third to their time.
template <bool kPlain>
struct HeadShape {
  explicit HeadShape(const RotaryProblem& p)
      : size(p.head_size), rotated(kPlain ? size : p.rotary_dim) {}

  template <typename Body>
  static void ForChannels(int64_t count, const Body& body) {
    if constexpr (kPlain) {
      Whole at{0};
      do body(at);
      while ((at.index += kPack) < count);
    } else {
      ForPacks(count, body);
    }
  }

  template <typename Body>
  void ForPassing(const Body& body) const {
    if constexpr (!kPlain) {
      ForPacks(rotated, size, body);
    }
  }

  int64_t size, rotated;
};

bool IsPlain(const RotaryProblem& p) {
  return p.rotary_dim == p.head_size && p.head_size > 0 &&
         p.head_size % (2 * kPack) == 0;
}

// The instance of a kernel that serves a format, and heads that are plain or
// not. More of its arguments may follow.
#define TREADLE_HEAD_INSTANCE(kernel, format, is_plain, ...)             \
  (kIsa == Isa::kBaseline || (format) == Format::kAny                    \
       ? &kernel<Format::kAny, false __VA_OPT__(, ) __VA_ARGS__>         \
   : (is_plain) ? TREADLE_TYPED_INSTANCE(                                \
                      kernel, format,                                    \
                      kIsa != Isa::kBaseline __VA_OPT__(, ) __VA_ARGS__) \
                : TREADLE_TYPED_INSTANCE(kernel, format,                 \
                                         false __VA_OPT__(, ) __VA_ARGS__))

#define TREADLE_TYPED_INSTANCE(kernel, format, ...)        \
  ((format) == Format::kBFloat16                           \
       ? &kernel<Compiled(Format::kBFloat16), __VA_ARGS__> \
   : (format) == Format::kFloat16                          \
       ? &kernel<Compiled(Format::kFloat16), __VA_ARGS__>  \
       : &kernel<Compiled(Format::kFloat32), __VA_ARGS__>)

// Likewise for a kernel with a norm, which is compiled apart for interleaved
// pairs.
#define TREADLE_NORM_INSTANCE(kernel, format, is_plain, p)                 \
  ((p).interleaved ? TREADLE_HEAD_INSTANCE(kernel, format, is_plain, true) \
                   : TREADLE_HEAD_INSTANCE(kernel, format, is_plain, false))

// Rotates the channels that get(at, gap) gives and hands them to set(at, gap,
// value). It reads both channels of a pair before it sets either.
template <Format F, typename Shape, typename Getter, typename Setter>
void RotateHalves(Shape shape, const float* table, int64_t table_half,
                  const Getter& get, const Setter& set) {
  const int64_t half = shape.rotated / 2;
  shape.ForChannels(half, [&](auto at) {
    const Pack cos = ReadPack(table + at.index);
    const Pack sin = ReadPack(table + table_half + at.index);
    const Pack x = get(at, 0);
    const Pack y = get(Shifted(at, half), kPack);
    set(at, 0, Fma(x, cos, -(y * sin)));
    set(Shifted(at, half), kPack, Fma(y, cos, x * sin));
  });
  shape.ForPassing([&](auto rest) {
    set(rest, 2 * kPack, Quieted<F>(get(rest, 2 * kPack)));
  });
}

template <Format F>
Pack SwapNeighbours(Pack x) {
  if (F == Format::kBFloat16) return {x.b, x.a};
  return {Shuffle<Pattern::kSwap, 1>(x.a, x.a),
          Shuffle<Pattern::kSwap, 1>(x.b, x.b)};
}

// As RotateHalves, for pairs of neighbours.
template <Format F, typename Shape, typename Getter, typename Setter>
void RotateNeighbours(Shape shape, const float* table, int64_t table_half,
                      const Getter& get, const Setter& set) {
  shape.ForChannels(shape.rotated, [&](auto at) {
    const Pack x = get(at, 0);
    const Pack sin = ReadPack(table + table_half + at.index);
    set(at, 0, Fma(x, ReadPack(table + at.index), SwapNeighbours<F>(x) * sin));
  });
  shape.ForPassing([&](auto rest) {
    set(rest, 2 * kPack, Quieted<F>(get(rest, 2 * kPack)));
  });
}

template <Format F, bool kInterleaved, typename... Arguments>
void Rotate(const Arguments&... arguments) {
  if constexpr (kInterleaved) {
    RotateNeighbours<F>(arguments...);
  } else {
    RotateHalves<F>(arguments...);
  }
}

template <Format F, bool kPlain>
[[gnu::flatten]] void RotateRun(const RotaryProblem& p, const HeadRun run,
                                const float* /*gain*/) {
  const HeadShape<kPlain> shape(p);
  const bool interleaved = p.interleaved;
  const auto ins = run.Of<F>(run.side().in, {.runs = 1});
  const auto outs = run.Out<F>(/*is_normalized=*/false);
  Place next;
  run.ForNext(&next, run.count(), [&](int64_t /*i*/, Place place) {
    const float* table = run.Table(place);
    const auto in = ins[place];
    const auto out = outs[place];
    const auto get = [&](auto at, int64_t /*gap*/) { return in.Fetch(at); };
    const auto set = [&](auto at, int64_t /*gap*/, Pack y) {
      out.Store(at, y);
    };
    if (interleaved) {
      RotateNeighbours<F>(shape, table, run.table_half(), get, set);
    } else {
      RotateHalves<F>(shape, table, run.table_half(), get, set);
    }
  });
}

// Two groups must lie well within the prefetch distance, since the prefetches
// are spread over the longer pass, which is the later one.
int64_t HeadsAtOnce(int64_t size) {
  return std::clamp<int64_t>(1024 / std::max<int64_t>(size, 1), 1, kLanes);
}

// With kPlain, the gains must be bounded too.
template <Format F, bool kPlain, bool kInterleaved>
[[gnu::flatten]] void NormAndRotateRun(const RotaryProblem& p,
                                       const HeadRun run, const float* gain) {
  const HeadShape<kPlain> shape(p);
  const bool rounds = p.round_before_weight;
  const auto ins = run.Of<F>(run.side().in, {.runs = 1});
  const auto outs = run.Out<F>(/*is_normalized=*/true);
  Sums squares;
  const auto measure = [&](int64_t lane, Place place) {
    Pack sum = 0.0F;
    shape.ForChannels(shape.size, [&, in = ins[place]](auto at) {
      const Pack value = in.Load(at);
      sum = Fma(value, value, sum);
    });
    squares.Set(lane, sum);
  };
  const auto conclude = [&](int64_t count) {
    return RstdOf(squares.Results(count), shape.size, p.eps);
  };
  const auto apply = [&](int64_t lane, Place place, const Vec& rstd) {
    const auto in = ins[place];
    const auto out = outs[place];
    const Pack r = rstd[lane];
    Rotate<F, kInterleaved>(
        shape, run.Table(place), run.table_half(),
        [&](auto at, int64_t gap) {
          Pack normal = in.Fetch(at) * r;
          if (rounds) normal = in.RoundBounded(normal);
          normal = normal * ReadPack(gain + at.index + gap);
          return kPlain ? out.RoundBounded(normal) : out.Round(normal);
        },
        [&](auto at, int64_t /*gap*/, Pack y) { out.Store(at, y); });
  };
  run.ForGroups(HeadsAtOnce(shape.size), measure, conclude, apply);
}

int64_t RotaryTasks(const Context& context, const RotaryProblem& p) {
  const int64_t tokens = p.batch * p.tokens;
  const int64_t elements = tokens * (p.query.heads + p.key.heads) * p.head_size;
  return TaskCount(context, tokens, elements * (p.normalize ? 3 : 1));
}

// The format of the heads, and of whatever else is given.
template <typename... Others>
Format FormatOfHeads(const RotaryProblem& p, const Others&... others) {
  return FormatOf(p.query.in, p.query.out, p.key.in, p.key.out, others...);
}

// A task's scratch holds its tables, and then its gains.
int64_t RotaryFloats(const RotaryProblem& p) {
  return TableLayout(p).Floats() + (p.normalize ? 2 * RegionFloats(p) : 0);
}

struct Rotary : Provider {
  static Answer Accepts(const Context& context, const RotaryProblem& p) {
    return Tuned(
        Scratch::WorkspaceSize(RotaryTasks(context, p), RotaryFloats(p)));
  }

  static treadle_status Run(const Context& context, const RotaryProblem& p) {
    const Format format = FormatOfHeads(p);
    ParallelFor(
        context, p.batch * p.tokens, RotaryTasks(context, p),
        [&](int64_t task, Range tokens) {
          const Scratch scratch(context, task, RotaryFloats(p));
          Floats gains{};
          auto kernel = TREADLE_HEAD_INSTANCE(RotateRun, format, IsPlain(p));
          if (p.normalize) {
            gains =
                WidenGains(p, format, scratch.data() + TableLayout(p).Floats());
            const bool is_plain = IsPlain(p) && AreBounded(p, gains);
            kernel =
                TREADLE_NORM_INSTANCE(NormAndRotateRun, format, is_plain, p);
          }
          ForHeadRuns(p, format, tokens, scratch.data(),
                      [&](const HeadRun& run, int side) {
                        kernel(p, run, gains[side]);
                      });
        });
    return TREADLE_OK;
  }
};

template <Format F, bool kPlain, bool kInterleaved>
[[gnu::flatten]] void NormRotaryBackwardRun(const RotaryProblem& p,
                                            const HeadRun run,
                                            const Heads& inputs,
                                            const float* gain,
                                            ColumnSums* sums) {
  const HeadShape<kPlain> shape(p);
  const auto xs = run.Of<F>(inputs);
  const auto upstreams = run.Of<F>(run.side().in);
  const auto dxs = run.Out<F>(/*is_normalized=*/true);
  ColumnSums grad_weight = *sums;
  Place started;
  Place finished;
  Sums squares;
  Sums dots;
  float rstd[kLanes];
  float means[kLanes];
  const auto measure = [&](Place place, int64_t lane) {
    Pack square = 0.0F;
    Pack dot = 0.0F;
    Rotate<F, kInterleaved>(
        shape, run.Table(place), run.table_half(),
        [upstream = upstreams[place]](auto at, int64_t /*gap*/) {
          return upstream.Fetch(at);
        },
        [&, x = xs[place]](auto at, int64_t gap, Pack dy) {
          const Pack value = x.Fetch(at);
          square = Fma(value, value, square);
          dot = Fma(dy * ReadPack(gain + at.index + gap), value, dot);
        });
    squares.Set(lane, square);
    dots.Set(lane, dot);
  };
  const auto apply = [&](Place place, RowGradient whole) {
    Rotate<F, kInterleaved>(
        shape, run.Table(place), run.table_half(),
        [upstream = upstreams[place]](auto at, int64_t /*gap*/) {
          return upstream.Load(at);
        },
        [&, x = xs[place], dx = dxs[place]](auto at, int64_t gap, Pack dy) {
          const Pack normal = x.Load(at) * whole.rstd;
          grad_weight.Add(at.index + gap, dy, normal);
          dx.Store(at, whole.InputGradient(dy * ReadPack(gain + at.index + gap),
                                           normal));
        });
  };
  ForGroups(
      run.count(), RowsAtOnce(2 * shape.size),
      [&](Turn turn) {
        if (turn.starts) measure(run.Next(&started), turn.lane);
        if (turn.finishes)
          apply(run.Next(&finished), {rstd[turn.lane], means[turn.lane]});
      },
      [&](int64_t /*first*/, int64_t count) {
        const Vec r = RstdOf(squares.Results(count), shape.size, p.eps);
        Write(rstd, r);
        Write(means, dots.Results(count) * r / static_cast<float>(shape.size));
        grad_weight.EndRows(count);
      });
  *sums = grad_weight;
}

struct QkNormRotaryBackward : Provider {
  // A task's scratch holds the query's sums, the key's, its gains and its
  // tables.
  static int64_t SumsFloats(const RotaryProblem& p) {
    return ColumnSums::Floats(RegionFloats(p));
  }
  static int64_t Floats(const RotaryProblem& p) {
    return 2 * (SumsFloats(p) + RegionFloats(p)) + TableLayout(p).Floats();
  }

  static Answer Accepts(const Context& context,
                        const QkNormRotaryBackwardProblem& p) {
    return Tuned(
        TaskBytes(RotaryTasks(context, p.rotation), Floats(p.rotation)));
  }

  static void StoreRegions(const RotaryProblem& p, Format format,
                           const float* sums, const Vector& out) {
    const auto store = TREADLE_INSTANCE(NarrowRow, format);
    ForRegions(p, [&](int64_t channel, int64_t width, int64_t place) {
      if (out) store(sums + place, From(out, channel), width);
    });
  }

  static treadle_status Run(const Context& context,
                            const QkNormRotaryBackwardProblem& problem) {
    const RotaryProblem& p = problem.rotation;
    const Format format = FormatOfHeads(p, problem.query, problem.key);
    const auto kernel =
        TREADLE_NORM_INSTANCE(NormRotaryBackwardRun, format, IsPlain(p), p);
    const int64_t tasks = RotaryTasks(context, p);
    const int64_t side = SumsFloats(p);
    ParallelFor(
        context, p.batch * p.tokens, tasks, [&](int64_t task, Range tokens) {
          float* memory = TaskFloats(context, task, Floats(p));
          ColumnSums sums[] = {{memory, RegionFloats(p)},
                               {memory + side, RegionFloats(p)}};
          const auto gains = WidenGains(p, format, memory + 2 * side);
          ForHeadRuns(p, format, tokens, gains[2],
                      [&](const HeadRun& run, int i) {
                        kernel(p, run, i == 0 ? problem.query : problem.key,
                               gains[i], &sums[i]);
                      });
          for (const ColumnSums& each : sums) each.Flush();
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
