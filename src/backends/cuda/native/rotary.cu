// The rotations. Neighbouring threads take the heads of one token, query and
// key alike, so that its row of the table is fetched once.
#include <type_traits>

#include "backends/cuda/native/loaded_float.cuh"
#include "backends/cuda/native/rotary.cuh"
#include "backends/cuda/native/rotary_sections.cuh"
#include "ops/rotary.h"

namespace treadle::cuda {
namespace {

struct Params : RotaryWithoutSections {
  // A row of the grid is a group of heads. A slot is one thread's two packs of
  // each.
  PackGrid grid;
  Divider groups_of_token;
  Divider tokens_of_batch;
  float inverse_width;
  int ahead_width;
  Lookahead ahead;  // Its rows are tokens.
};

struct SectionParams : Params {
  Sections sections;
};

template <bool kHasSections>
using ParamsFor = std::conditional_t<kHasSections, SectionParams, Params>;

// Where a token's cosines and sines lie.
struct Table {
  // If there are positions, moves to this token's. Returns whether it is inside
  // the table.
  TREADLE_DEVICE bool FollowPosition(const Params& p) {
    if (!p.positions) return true;
    const int64_t row = LoadIndex({position, p.positions.dtype}, 0);
    const bool inside = row >= 0 && row < p.max_position;
    cos = sin = (inside ? row : 0) * p.cos.token_stride;
    return inside;
  }

  int64_t cos, sin;
  char* position;
};

// What one thread works on.
struct Place {
  TREADLE_DEVICE Place(const Params& p, int heads_of_group) {
    exists = p.grid.Find(batch, slot);
    head = p.groups_of_token.Split(batch) * heads_of_group;
    prefetches = exists && p.ahead.Serves(batch);
    token = p.tokens_of_batch.Split(batch);
    side = head < p.query.heads ? &p.query : &p.key;
    if (head >= p.query.heads) head -= p.query.heads;
  }

  TREADLE_DEVICE int64_t Of(const Heads& heads) const {
    return heads.Offset(batch, token, head);
  }

  TREADLE_DEVICE Table TableOfToken(const Params& p) const {
    const int64_t bytes = p.positions.Offset(batch, token, 0) *
                          (p.positions.dtype == DataType::kInt64 ? 8 : 4);
    return {p.cos.Offset(batch, token, 0), p.sin.Offset(batch, token, 0),
            static_cast<char*>(p.positions.data) + bytes};
  }

  bool exists, prefetches;
  int64_t slot = 0;
  int64_t batch, token, head;
  const RotarySide* side;
};

// What a kernel is compiled for. In the interleaved two, a thread's packs lie
// half a head apart, as if the pairs did, which keeps each access coalesced.
// kPlain, kSections and kPartlyRotatedNorm read `interleaved` at run time, and
// then take two neighbouring packs.
enum class Variant {
  kPlain,
  kSections,
  kNorm,
  kInterleavedNorm,
  kInterleaved,
  kPartlyRotatedNorm
};

// With 0 the compiler chooses. For sections it would save registers by waiting
// for each row of the table in turn.
constexpr int ResidentBlocks(Variant variant) {
  return variant == Variant::kSections ? 3 : 0;
}

// A thread rotates the same channels of kHeads heads, which share its index
// arithmetic and its loads of the table.
template <typename A, Variant kVariant, int kHeads>
__global__ void __launch_bounds__(256, ResidentBlocks(kVariant)) RotaryKernel(
    const __grid_constant__ ParamsFor<kVariant == Variant::kSections> p,
    Overlap overlap) {
  constexpr bool kRotatesAll =
      kVariant == Variant::kNorm || kVariant == Variant::kInterleavedNorm;
  constexpr bool kNormalizes =
      kRotatesAll || kVariant == Variant::kPartlyRotatedNorm;
  constexpr bool kInterleaves = kVariant == Variant::kInterleaved ||
                                kVariant == Variant::kInterleavedNorm;
  if (kHeads == 1) LaunchNextEarly(overlap, 512);
  using Raw = typename A::Raw;
  const Place place(p, kHeads);
  if (!kNormalizes && !place.exists) return;
  const RotarySide& side = *place.side;
  const Vector in = A::At(side.in, place.Of(side.in));
  const Vector out = A::At(side.out, place.Of(side.out));
  const int slot = static_cast<int>(place.slot);
  const int rotating_slots = static_cast<int>(p.rotary_dim) / kTwoPacks;
  const bool rotates = slot < rotating_slots;
  const int width = !kNormalizes || (place.exists && (rotates || !kRotatesAll))
                        ? static_cast<int>(p.head_size)
                        : 0;
  const bool apart =
      kRotatesAll || (rotates && (kInterleaves || !p.interleaved));
  const int first = apart ? slot : 2 * slot;
  const int second = first + (apart ? rotating_slots : 1);
  if (place.prefetches) {
    TREADLE_UNROLLED (h, kHeads) {
      p.ahead.template Prefetch<A>(A::At(in, h * side.in.head_stride),
                                   side.in.token_stride, slot,
                                   min(width, p.ahead_width));
    }
  }
  Table table = place.TableOfToken(p);
  if constexpr (kHeads == 1) {
    WaitAndLaunchNext(overlap, p.inverse, p.inverse_width, side.weight.data,
                      A::Address(in, first), A::Address(in, second),
                      A::Address(out, first), table.position,
                      A::Address(A::At(p.cos, table.cos), slot),
                      A::Address(A::At(p.sin, table.sin), slot));
  } else {
    WaitAndLaunchNext(overlap);
  }

  AxisRows rows;
  if constexpr (kVariant == Variant::kSections)
    rows = AxisRows(p, table.position);
  const bool inside =
      kVariant == Variant::kSections ? rows.inside() : table.FollowPosition(p);
  Raw raw_x[kHeads];
  Raw raw_y[kHeads];
  TREADLE_UNROLLED (h, kHeads) {
    raw_x[h] = A::Load(A::At(in, h * side.in.head_stride), first, width);
    raw_y[h] = A::Load(A::At(in, h * side.in.head_stride), second, width);
  }

  Raw raw_cos;
  Raw raw_sin;
  if constexpr (kVariant == Variant::kSections) {
    const PackAxes axes(p.sections, slot);
    axes.Load<A>(p, rows, slot, rotates && inside ? width : 0, raw_cos,
                 raw_sin);
  } else if constexpr (kInterleaves) {
    raw_cos = LoadForNeighbours<A>(A::At(p.cos, table.cos), first, second,
                                   rotates && inside ? width : 0);
    raw_sin = LoadForNeighbours<A>(A::At(p.sin, table.sin), first, second,
                                   rotates && inside ? width : 0);
  } else {
    raw_cos =
        A::Load(A::At(p.cos, table.cos), slot, rotates && inside ? width : 0);
    raw_sin =
        A::Load(A::At(p.sin, table.sin), slot, rotates && inside ? width : 0);
  }
  const Raw x_weight =
      A::LoadWeight(side.weight, first, kNormalizes ? width : 0);
  const Raw y_weight =
      A::LoadWeight(side.weight, second, kNormalizes ? width : 0);
  const Floats cos = A::Widen(raw_cos, p.cos);
  Floats sin = A::Widen(raw_sin, p.sin);
  const float sign = !inside ? NotANumber() : p.inverse ? -1.0F : 1.0F;
  TREADLE_UNROLLED (j, kPack) sin[j] *= sign;

  TREADLE_UNROLLED (h, kHeads) {
    Floats x = A::Widen(raw_x[h], in);
    Floats y = A::Widen(raw_y[h], in);
    if constexpr (kNormalizes) {
      const auto lanes = static_cast<int>(p.grid.packs.divisor());
      const float squares =
          kRotatesAll
              ? HeadSquares(SumOfSquares(x), SumOfSquares(y), slot,
                            rotating_slots, lanes)
              : PartlyRotatedSquares(SumOfSquares(x), SumOfSquares(y), slot,
                                     p.interleaved ? 0 : rotating_slots, lanes);
      const float rstd = Rstd(squares, p.inverse_width, p.eps);
      x = A::Round(
          Normalized<A>(x, rstd,
                        A::Scale(x_weight, side.weight, p.weight_offset),
                        p.round_before_weight, in),
          out);
      y = A::Round(
          Normalized<A>(y, rstd,
                        A::Scale(y_weight, side.weight, p.weight_offset),
                        p.round_before_weight, in),
          out);
    }
    if (apart && !kInterleaves) {
      TREADLE_UNROLLED (j, kPack) RotatePair(x[j], y[j], cos[j], sin[j]);
    } else if (rotates) {
      RotateNeighbours(x, y, cos, sin);
    }
    A::Write(A::At(out, h * side.out.head_stride), first, width, x);
    A::Write(A::At(out, h * side.out.head_stride), second, width, y);
  }
}

// For a call with no sections.
template <typename A, int kHeads>
Kernel<Params> KernelFor(const RotaryProblem& p) {
  if constexpr (kHeads > 1) {
    // Only large calls gain from it.
    if (!p.normalize && p.interleaved)
      return RotaryKernel<A, Variant::kInterleaved, kHeads>;
  }
  if (!p.normalize) return RotaryKernel<A, Variant::kPlain, kHeads>;
  if (p.rotary_dim < p.head_size)
    return RotaryKernel<A, Variant::kPartlyRotatedNorm, kHeads>;
  return p.interleaved ? RotaryKernel<A, Variant::kInterleavedNorm, kHeads>
                       : RotaryKernel<A, Variant::kNorm, kHeads>;
}

// For any layout: one thread for each pair of channels, of kHeads heads.
template <typename A, bool kHasSections, int kHeads>
__global__ void __launch_bounds__(256)
    RotaryPairKernel(const __grid_constant__ ParamsFor<kHasSections> p,
                     Overlap overlap) {
  const Place place(p, kHeads);
  if (!place.exists) return;
  ChannelPair pair(p, place.slot);
  pair.second = min(pair.second, p.head_size - 1);
  const auto channel = [&](const Heads& heads, int head, int64_t column) {
    return A::At(heads, place.Of(heads) + head * heads.head_stride +
                            column * A::At(heads, 0).step);
  };
  WaitAndLaunchNext(overlap);
  float x[kHeads], y[kHeads];
  TREADLE_UNROLLED (h, kHeads) {
    x[h] = LoadFloat(channel(place.side->in, h, pair.first), 0);
    y[h] = LoadFloat(channel(place.side->in, h, pair.second), 0);
  }
  if (pair.rotates) {
    Table table = place.TableOfToken(p);
    bool inside;
    if constexpr (kHasSections) {
      const AxisRows rows(p, table.position);
      inside = rows.inside();
      table.cos = table.sin = rows.Offset(p.sections.AxisOf(place.slot));
    } else {
      inside = table.FollowPosition(p);
    }
    float cos = NotANumber(), sin = NotANumber();
    if (inside) {
      cos = LoadFloat(p.cos, table.cos + place.slot * p.cos.step);
      sin = LoadFloat(p.sin, table.sin + place.slot * p.sin.step);
    }
    TREADLE_UNROLLED (h, kHeads)
      RotatePair(x[h], y[h], cos, p.inverse ? -sin : sin);
  }
  TREADLE_UNROLLED (h, kHeads) {
    StoreFloat(channel(place.side->out, h, pair.first), 0, x[h]);
    StoreFloat(channel(place.side->out, h, pair.second), 0, y[h]);
  }
}

// The same with a norm, where all tensors have one 16-bit dtype: a warp takes
// kHeads heads, and a lane kPairs pairs of each.
template <typename A, int kPairs, int kHeads>
__global__ void __launch_bounds__(128)
    NormRotaryPairKernel(const __grid_constant__ Params p, Overlap overlap) {
  constexpr int kChannels = 2 * kPairs;
  const Place place(p, kHeads);
  if (!place.exists) return;
  const RotarySide& side = *place.side;
  const auto lane = static_cast<int>(place.slot);
  const auto [columns, exists] =
      LaneChannels<kPairs>(p, lane, static_cast<int>(p.head_size));
  const auto rotates = [&](int i) {
    return lane + i * kWarp < p.rotary_dim / 2;
  };
  const auto head_of = [&](const Heads& heads, int h) {
    return A::At(heads, place.Of(heads) + h * heads.head_stride);
  };
  const Table table = place.TableOfToken(p);
  const Vector weights = A::At(side.weight, 0),
               cosines = A::At(p.cos, table.cos),
               sines = A::At(p.sin, table.sin);
  WaitAndLaunchNext(overlap);

  LoadedFloat loaded[kHeads][kChannels], weight[kChannels], cos[kPairs],
      sin[kPairs];
  TREADLE_UNROLLED (h, kHeads) {
    TREADLE_UNROLLED (c, kChannels)
      loaded[h][c] = StartLoad(head_of(side.in, h), columns[c], exists[c]);
  }
  TREADLE_UNROLLED (c, kChannels)
    weight[c] = StartLoad(weights, columns[c], weights.data != nullptr);
  TREADLE_UNROLLED (i, kPairs) {
    cos[i] = StartLoad(cosines, lane + i * kWarp, rotates(i));
    sin[i] = StartLoad(sines, lane + i * kWarp, rotates(i));
  }
  const auto rounded = [&](float value) {
    return RoundedTo(A::Type(side.in), value);
  };
  TREADLE_UNROLLED (h, kHeads) {
    float x[kChannels], squares = 0;
    TREADLE_UNROLLED (c, kChannels) {
      x[c] = loaded[h][c].Of(head_of(side.in, h));
      squares = fmaf(x[c], x[c], squares);
    }
    const float rstd = Rstd(Sum::OverWarp(squares), p.inverse_width, p.eps);
    TREADLE_UNROLLED (c, kChannels) {
      const float normal = x[c] * rstd;
      const float scale =
          p.weight_offset + (weights ? weight[c].Of(weights) : 1.0F);
      x[c] =
          rounded((p.round_before_weight ? rounded(normal) : normal) * scale);
    }
    TREADLE_UNROLLED (i, kPairs) {
      if (rotates(i)) {
        RotatePair(x[2 * i], x[2 * i + 1], cos[i].Of(cosines),
                   sin[i].Of(sines));
      }
    }
    TREADLE_UNROLLED (c, kChannels) {
      if (exists[c]) StoreFloat(head_of(side.out, h), columns[c], x[c]);
    }
  }
}

Lookahead LookaheadOf(const RotaryProblem& p, int64_t width) {
  // Neighbouring heads would ask for the same lines.
  if (width * SizeOf(p.query.in.dtype) % 128 != 0) return {};
  for (const Heads* in : {&p.query.in, &p.key.in}) {
    if (*in && p.batch > 1 && in->batch_stride != p.tokens * in->token_stride)
      return {};
  }
  return {p.batch * p.tokens,
          (p.query.heads + p.key.heads) * width * SizeOf(p.query.in.dtype)};
}

struct Rotary : AlwaysTuned {
  static treadle_status Run(const Context& context, const RotaryProblem& p) {
    return RunRotary(context, p);
  }
};
const Registration<Rotary, RotaryOps> kRotary;

}  // namespace

treadle_status RunRotary(const Context& context, const RotaryProblem& p) {
  const Profile profile = ProfileOf(p);
  const int64_t heads = p.query.heads + p.key.heads;
  const bool in_place =
      p.query.in.data == p.query.out.data && p.key.in.data == p.key.out.data;
  const int64_t width = in_place && !p.normalize ? p.rotary_dim : p.head_size;
  const auto launch = [&]<typename P>(Kernel<P> kernel, int heads_of_group,
                                      int64_t slots) {
    const PackGrid grid(p.batch * p.tokens * heads / heads_of_group, slots);
    const SectionParams params{{p, grid, Divider(heads / heads_of_group),
                                Divider(p.tokens), InverseWidth(p.head_size),
                                static_cast<int>(width), LookaheadOf(p, width)},
                               p.sections};
    return Launch<P>(kernel, grid.ToLaunch(p.device, 128), context, p.device,
                     params);
  };
  // Whether a thread can take so many heads, and still leave enough threads on
  // each multiprocessor. The longer a head takes, the more that needs.
  const int64_t least_threads = !profile.packed() ? 1024
                                : p.normalize     ? 512
                                                  : 128;
  const auto groups_of = [&](int count, int64_t slots) {
    return p.batch * p.tokens * heads * slots >
               least_threads * InfoOf(p.device.index).sm_count &&
           p.query.heads % count == 0 && p.key.heads % count == 0;
  };
  if (p.normalize && !NormFuses(p, profile)) {
    return Profile(profile).RequireForPacks(false).Choose<kUnaligned>(
        [&]<typename A>(A) {
          if constexpr (A::kHalf && A::kSingles) {
            const auto with = [&]<int kPairs>() {
              constexpr int kHeads = kHeadsOfWarp<kPairs>;
              return groups_of(kHeads, kWarp)
                         ? launch(NormRotaryPairKernel<A, kPairs, kHeads>,
                                  kHeads, kWarp)
                         : launch(NormRotaryPairKernel<A, kPairs, 1>, 1, kWarp);
            };
            if (p.head_size <= kMostPairs * kWarp)
              return with.template operator()<kMostPairs / 2>();
            if (p.head_size <= 2 * kMostPairs * kWarp)
              return with.template operator()<kMostPairs>();
          }
          return NormalizeThenRotate(context, p);
        });
  }
  if (!profile.packed()) {
    const int64_t pairs = CeilDiv(width, 2);
    if (p.sections)
      return launch(RotaryPairKernel<GeneralAccess, true, 1>, 1, pairs);
    const Profile of_heads =
        Profile(p.head_size)
            .AddHeads({&p.query.in, &p.query.out, &p.key.in, &p.key.out})
            .RequireForPacks(false);
    return of_heads.Choose<kUnaligned>([&]<typename A>(A) {
      if constexpr (A::kHalf && A::kSingles) {
        if (groups_of(8, pairs / 4))
          return launch(RotaryPairKernel<A, false, 8>, 8, pairs);
        if (groups_of(2, pairs))
          return launch(RotaryPairKernel<A, false, 2>, 2, pairs);
      }
      return launch(RotaryPairKernel<GeneralAccess, false, 1>, 1, pairs);
    });
  }
  const int64_t slots =
      p.normalize ? LanesOfHead(width) : CeilDiv(width, kTwoPacks);
  return profile.ChoosePacked<kNoExtras>([&]<typename A>(A) {
    if constexpr (A::kHalf) {
      const auto groups = [&](int count) { return groups_of(count, slots); };
      if (p.sections && groups(4))
        return launch(RotaryKernel<A, Variant::kSections, 4>, 4, slots);
      if (p.sections && groups(2))
        return launch(RotaryKernel<A, Variant::kSections, 2>, 2, slots);
      if (groups(2)) return launch(KernelFor<A, 2>(p), 2, slots);
    }
    if (p.sections)
      return launch(RotaryKernel<A, Variant::kSections, 1>, 1, slots);
    return launch(KernelFor<A, 1>(p), 1, slots);
  });
}

}  // namespace treadle::cuda
