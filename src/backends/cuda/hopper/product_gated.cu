// The epilogues with a gated activation, and with its gradient.
#include "backends/cuda/hopper/held_tile.cuh"
#include "backends/cuda/native/activation.cuh"

namespace treadle::cuda::hopper {
namespace {

// A tile is 128 columns of gate, and the same of up. hidden = act(gate) * up.
template <DataType kDtype, Activation kActivation>
class GatedEpilogue : public HeldTile<kDtype> {
 public:
  using Results = GatedResults;
  static constexpr bool kHasTwoWeights = true, kIsLinear = false,
                        kIsHeavy = true;
  static constexpr int kChores = kTileUnits / 2;

  TREADLE_DEVICE GatedEpilogue(const Results& p, InputQueue& /*inputs*/)
      : p_(p) {}

  TREADLE_DEVICE void Begin(const ProductPlan& plan, const ProductItem& item,
                            int warp) {
    this->next_ = UnitPlaces(plan.members[0], item, warp, kTileColumns / 2);
  }

  TREADLE_DEVICE void DoChore(int unit) {
    const uint4 gate = this->Unit(unit), up = this->Unit(kChores + unit);
    this->held_.Store(p_.gate, unit, gate);
    this->held_.Store(p_.up, unit, up);
    const Floats active = Activate<true>(WidenUnit<kDtype>(gate), kActivation);
    const Floats x = WidenUnit<kDtype>(up);
    this->held_.Store(p_.hidden, unit, NarrowUnit<kDtype>([&](int i) {
                        return active[i] * x[i];
                      }));
  }

 private:
  const Results& p_;
};

// The sums are the gradient of hidden = act(gate) * up, which is computed
// again.
template <DataType kDtype, Activation kActivation>
class GatedGradientEpilogue : public HeldTile<kDtype> {
 public:
  using Results = GatedGradientResults;
  static constexpr bool kHasTwoWeights = false, kIsLinear = false,
                        kIsHeavy = true;
  static constexpr int kChores = kTileUnits;

  TREADLE_DEVICE GatedGradientEpilogue(const Results& p, InputQueue& inputs)
      : p_(p), inputs_(inputs) {}

  TREADLE_DEVICE void Begin(const ProductPlan& plan, const ProductItem& item,
                            int warp) {
    this->next_ = UnitPlaces(plan.members[0], item, warp);
  }

  TREADLE_DEVICE void DoChore(int unit) {
    const UnitPlaces& held = this->held_;
    auto& slot = inputs_.units[unit % InputQueue::kDepth];
    WaitForOldestInputs();
    Floats active = WidenUnit<kDtype>(slot[0][Lane()]);
    const Floats up = WidenUnit<kDtype>(slot[1][Lane()]);
    // The last chores load for the next tile's first.
    const int later = unit + InputQueue::kDepth;
    const UnitPlaces coming = later < kTileUnits ? held : this->next_;
    coming.StartLoad(p_.gate, later % kTileUnits, slot[0][Lane()]);
    coming.StartLoad(p_.up, later % kTileUnits, slot[1][Lane()]);
    CommitInputs();
    const Floats grad = WidenUnit<kDtype>(this->Unit(unit));
    const Floats slope = ActivateWithSlope<true>(active, kActivation);
    held.Store(p_.grad_gate, unit, NarrowUnit<kDtype>([&](int i) {
                 return grad[i] * up[i] * slope[i];
               }));
    held.Store(p_.grad_up, unit,
               NarrowUnit<kDtype>([&](int i) { return grad[i] * active[i]; }));
    held.Store(p_.hidden, unit,
               NarrowUnit<kDtype>([&](int i) { return active[i] * up[i]; }));
  }

 private:
  const Results& p_;
  InputQueue& inputs_;
};

template <template <DataType, Activation> typename Epilogue, DenseAxes kAxes,
          typename Results>
treadle_status LaunchWith(const Context& context, const Product& product,
                          Activation activation, const Results& results) {
  using enum Activation;
  auto launch = LaunchProduct<kBF16, kAxes, Epilogue<kBF16, kSilu>>;
  if (product.dtype == kF16) {
    launch = activation == kSilu
                 ? LaunchProduct<kF16, kAxes, Epilogue<kF16, kSilu>>
                 : LaunchProduct<kF16, kAxes, Epilogue<kF16, kGeluTanh>>;
  } else if (activation == kGeluTanh) {
    launch = LaunchProduct<kBF16, kAxes, Epilogue<kBF16, kGeluTanh>>;
  }
  return launch(context, product, results);
}

}  // namespace

treadle_status LaunchGated(const Context& context, const Product& product,
                           Activation activation, const GatedResults& results) {
  return LaunchWith<GatedEpilogue, DenseAxes::kInnerInner>(context, product,
                                                           activation, results);
}

treadle_status LaunchGatedGradient(const Context& context,
                                   const Product& product,
                                   Activation activation,
                                   const GatedGradientResults& results) {
  return LaunchWith<GatedGradientEpilogue, DenseAxes::kInnerOuter>(
      context, product, activation, results);
}

}  // namespace treadle::cuda::hopper
