// The tiles and the buffers of attention's kernels, for each head size. Above
// 64, each set fills the 227 KB of shared memory, or nearly.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_SHAPES_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_SHAPES_CUH_

#include "backends/cuda/hopper/attention_backward.cuh"
#include "backends/cuda/hopper/attention_forward.cuh"

namespace treadle::cuda::hopper {

template <int kKey, int kValue, bool kHasCap>
struct ForwardShape {
  static constexpr int kKeyWidth = kKey, kValueWidth = kValue;
  static constexpr bool kCapped = kHasCap;
  static constexpr int kGroups =
      kKey == 64 ? 3 : 2;  // Warpgroups that compute.
  static constexpr int kQueries = kGroups * kGroupRows;
  static constexpr int kKeys = kKey == 256 ? 64 : 128;
  static constexpr bool kHoldsQuery = kKey == 128;  // In registers.
  static constexpr int kQueryStages = kKey == 64 ? 2 : 1;
  static constexpr int kKeyStages = kKey == 64 ? 3 : 2;
  static constexpr int kValueStages = kKey <= 128 ? 3 : 2;
  static constexpr int kStagedColumns = kKey == 128 || kKey == 256 ? 128 : 64;
  static constexpr bool kWritesFloat8 = false;
  static constexpr int kHeadsOfItem = 1;
};

// Two heads of 64 share their scales, so one block takes both in turn.
template <typename Shape>
struct WithFloat8 : Shape {
  static constexpr bool kWritesFloat8 = true;
  static constexpr int kHeadsOfItem = kScaleBlock / Shape::kStagedColumns;
};

// Tiles of 192 queries would be much masked in short causal sequences, and too
// few to fill the GPU in small calls.
struct ShortForwardShape : ForwardShape<64, 64, false> {
  static constexpr int kGroups = 2, kQueries = kGroups * kGroupRows;
  static constexpr bool kHoldsQuery = true;

  static bool Suits(const AttentionProblem& p) {
    if (p.key_width != kKeyWidth || p.value_width != kValueWidth ||
        p.scoring.softcap != 0)
      return false;
    const int64_t tokens = p.query_tokens * p.batch();
    const int64_t items = CeilDiv(tokens, kQueries) * p.heads;
    const int blocks = InfoOf(p.device.index).sm_count;
    if (!p.scoring.causal) return items <= blocks;
    return tokens < 1536 * p.sequences || 2 * items <= 5 * blocks;
  }
};

// For so few queries that a second warpgroup would mostly have none, as in
// decoding. It has the same tiles of keys, and so gives the same bits.
template <int kWidth>
struct FewQueriesShape : ForwardShape<kWidth, kWidth, false> {
  static constexpr int kGroups = 1, kQueries = kGroupRows;
  static constexpr int kKeyStages = kWidth == 64 ? 6 : 3;
  static constexpr int kValueStages = kKeyStages;

  static bool Suits(const AttentionProblem& p) {
    return p.key_width == kWidth && p.value_width == kWidth &&
           p.scoring.softcap == 0 && !p.float8.values &&
           p.query_tokens <= (p.packed() ? p.sequences : kQueries);
  }
};

template <int kKey, int kValue, bool kHasCap, Gradients kGradients>
struct BackwardShape : PassOf<kGradients> {
  static constexpr int kKeyWidth = kKey, kValueWidth = kValue;
  static constexpr bool kCapped = kHasCap;
  // Registers hold the gradients, and two tiles of scores or one.
  static constexpr bool kHasRoom =
      (kKey == 64 && !(kHasCap && kGradients == Gradients::kKeyAndValue)) ||
      (kKey == 128 && !kHasCap && kGradients == Gradients::kQuery) ||
      (kKey == 192 && kGradients == Gradients::kValue);
  static constexpr int kColumns = kHasRoom ? 128 : 64;
  static constexpr int kScoreStages =
      kHasRoom || kGradients == Gradients::kAll || kKey == 256 ? 2
      : kKey == 192                                            ? 3
                                                               : 4;
  static constexpr bool kIsCramped =
      kKey == 256 && kGradients != Gradients::kValue;
  static constexpr int kValueStages = kIsCramped ? 1 : kScoreStages;
  // With one stage, a group that waits for its turn holds up the loads.
  static constexpr bool kTakesTurns = !kIsCramped;
};

template <DataType kDtype, typename Shape>
ForwardKernelChoice ForwardKernelOf(const AttentionProblem& p) {
  // Keys of 192 leave no shared memory to stage a scale block in, and
  // FewQueriesShape suits no call with FP8.
  if constexpr (!Shape::kWritesFloat8 && Shape::kGroups > 1 &&
                Shape::kKeyWidth == Shape::kValueWidth) {
    if (p.float8.values) return ForwardKernelOf<kDtype, WithFloat8<Shape>>(p);
  }
  return {LaunchForward<Shape, kDtype>, Shape::kQueries, Shape::kHeadsOfItem};
}

template <DataType kDtype, typename Shape>
BackwardKernelChoice BackwardKernelOf() {
  return {LaunchBackward<Shape, kDtype>, Shape::kColumns,
          (Shape::kSumsGradScores ? Shape::kKeyWidth : 0) +
              (Shape::kSumsWeights ? Shape::kValueWidth : 0)};
}

template <int kKey, int kValue, bool kHasCap>
struct Sizes {};

// Returns choose(the problem's Sizes), or an empty choice if no kernel has
// them.
template <typename Choice, typename Choose>
Choice WithSizes(const AttentionProblem& p, Choose choose) {
  const auto with_cap =
      [&]<int kKey, int kValue>(Sizes<kKey, kValue, false> plain) -> Choice {
    if (p.value_width != kValue) return {};
    return p.scoring.softcap == 0 ? choose(plain)
                                  : choose(Sizes<kKey, kValue, true>{});
  };
  switch (p.key_width) {
    case 64:
      return with_cap(Sizes<64, 64, false>{});
    case 128:
      return with_cap(Sizes<128, 128, false>{});
    case 192:
      return with_cap(Sizes<192, 128, false>{});
    case 256:
      return with_cap(Sizes<256, 256, false>{});
    default:
      return {};
  }
}

template <DataType kDtype>
ForwardKernelChoice ChooseForward(const AttentionProblem& p) {
  if (FewQueriesShape<64>::Suits(p))
    return ForwardKernelOf<kDtype, FewQueriesShape<64>>(p);
  if (FewQueriesShape<128>::Suits(p))
    return ForwardKernelOf<kDtype, FewQueriesShape<128>>(p);
  if (ShortForwardShape::Suits(p))
    return ForwardKernelOf<kDtype, ShortForwardShape>(p);
  return WithSizes<ForwardKernelChoice>(
      p, [&]<int kKey, int kValue, bool kHasCap>(Sizes<kKey, kValue, kHasCap>) {
        return ForwardKernelOf<kDtype, ForwardShape<kKey, kValue, kHasCap>>(p);
      });
}

template <DataType kDtype, Gradients kGradients>
BackwardKernelChoice ChoosePass(const AttentionProblem& p) {
  return WithSizes<BackwardKernelChoice>(
      p, []<int kKey, int kValue, bool kHasCap>(Sizes<kKey, kValue, kHasCap>) {
        using Shape = BackwardShape<kKey, kValue, kHasCap, kGradients>;
        constexpr bool kHasBoth = Shape::kSumsGradScores && Shape::kSumsWeights;
        if constexpr (Shape::kRowsAreQueries ||
                      kHasBoth == (kKey <= kWidestInOnePass)) {
          return BackwardKernelOf<kDtype, Shape>();
        } else {
          return BackwardKernelChoice{};
        }
      });
}

template <DataType kDtype>
BackwardKernelChoice ChooseBackward(const AttentionProblem& p,
                                    Gradients gradients) {
  switch (gradients) {
    case Gradients::kQuery:
      return ChoosePass<kDtype, Gradients::kQuery>(p);
    case Gradients::kKey:
      return ChoosePass<kDtype, Gradients::kKey>(p);
    case Gradients::kValue:
      return ChoosePass<kDtype, Gradients::kValue>(p);
    case Gradients::kKeyAndValue:
      return ChoosePass<kDtype, Gradients::kKeyAndValue>(p);
    default:
      return ChoosePass<kDtype, Gradients::kAll>(p);
  }
}

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_SHAPES_CUH_
