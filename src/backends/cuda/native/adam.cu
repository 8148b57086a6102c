// Adam over many tensors. Their addresses travel in the kernel's parameters, so
// a call copies nothing to the device and can be captured in a graph.
#include <algorithm>
#include <array>
#include <cmath>
#include <memory>

#include "backends/cuda/native/rows.cuh"
#include "ops/adam.h"

namespace treadle::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = kThreads * kPack;  // A pack for each thread of a block.
// A block's set-up costs over half as much as its chunk. So in a large call it
// takes several, unless it reads the dtypes at run time, which would need too
// many registers.
constexpr int kManyElements = 1 << 25;
constexpr int kChunksOfMany = 4;
constexpr int kSpans = 320;  // To a launch; parameters may take 32 KB.

struct Settings {
  explicit Settings(const MultiTensorAdamArgs& a)
      : lr_tensor(VectorOf(a.lr_tensor)),
        grad_scale(VectorOf(a.grad_scale)),
        skip(VectorOf(a.skip)),
        log_beta1(a.no_bias_correction != 0 ? -INFINITY : std::log(a.beta1)),
        log_beta2(a.no_bias_correction != 0 ? -INFINITY : std::log(a.beta2)),
        step(static_cast<double>(a.step)),
        lr(static_cast<float>(a.lr)),
        eps(static_cast<float>(a.eps)),
        beta1(static_cast<float>(a.beta1)),
        beta2(static_cast<float>(a.beta2)),
        rest1(static_cast<float>(1 - a.beta1)),
        rest2(static_cast<float>(1 - a.beta2)),
        l2_decay(a.l2_decay != 0 ? static_cast<float>(a.weight_decay) : 0),
        decoupled_decay(a.l2_decay != 0 ? 0
                                        : static_cast<float>(a.weight_decay)) {}

  TREADLE_DEVICE bool Skips() const {
    return skip && (skip.dtype == kF32 ? LoadFloat(skip, 0) != 0
                                       : LoadIndex(skip, 0) != 0);
  }

  Vector lr_tensor, grad_scale, skip;
  double log_beta1, log_beta2;
  double step;
  float lr, eps;
  float beta1, beta2;
  float rest1, rest2;  // 1 - beta, formed before rounding.
  float l2_decay, decoupled_decay;
};

struct Rows {
  Vector grad, param, exp_avg, exp_avg_sq, master;
  AdamRounding rounding;
  uint32_t first_place;  // Of column 0 in the tensor, for the noise.
};

// The Access of the parameter and its gradient, and those of the two moments.
template <typename OfParam, typename OfMean = OfParam,
          typename OfSquare = OfMean>
struct Accesses {
  using Param = OfParam;
  using Mean = OfMean;
  using Square = OfSquare;
  using Master =
      std::conditional_t<Param::kFixed, Access<kF32, Param::kLayout>, Param>;
  // The kernel for one 16-bit dtype gets no slot that has one.
  static constexpr bool kMayHaveMaster = !Square::kHalf;
};

// Each is within two units in the last place, and has no slow path.
TREADLE_DEVICE float SquareRoot(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
TREADLE_DEVICE float Quotient(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// One tensor's step.
class Step {
 public:
  TREADLE_DEVICE Step(const Settings& s, const float* steps_taken) : s_(s) {
    const double number = steps_taken != nullptr ? *steps_taken + 1.0 : s.step;
    lr_ = s.lr_tensor ? LoadFloat(s.lr_tensor, 0) : s.lr;
    unscale_ = s.grad_scale ? 1 / LoadFloat(s.grad_scale, 0) : 1;
    uncorrect1_ = -1 / expm1f(static_cast<float>(number * s.log_beta1));
    uncorrect2_ = -1 / expm1f(static_cast<float>(number * s.log_beta2));
    noise_seed_ = NoiseSeed(number);
  }

  template <typename All, typename I>
  TREADLE_DEVICE void Update(const Rows& rows, I pack, I width) const {
    using A = typename All::Param;
    using Mean = typename All::Mean;
    using Square = typename All::Square;
    using Master = typename All::Master;
    const bool has_master = All::kMayHaveMaster && rows.master;
    const bool refreshes = has_master && rows.rounding.refreshes_master;
    const auto raw_g = A::Load(rows.grad, pack, width);
    const auto raw_m = Mean::Load(rows.exp_avg, pack, width);
    const auto raw_v = Square::Load(rows.exp_avg_sq, pack, width);
    const auto raw_p =
        A::Load(rows.param, pack, has_master && !refreshes ? 0 : width);
    const auto raw_master =
        Master::Load(rows.master, pack, has_master ? width : 0);
    const Floats grad = A::Widen(raw_g, rows.grad);
    Floats p = A::Widen(raw_p, rows.param);
    if (has_master) {
      const Floats master = Master::Widen(raw_master, rows.master);
      const Floats rounded = A::Round(master, rows.param);
      TREADLE_UNROLLED (j, kPack)
        p[j] = !refreshes || rounded[j] == p[j] ? master[j] : p[j];
    }
    Floats m = Mean::Widen(raw_m, rows.exp_avg);
    Floats v = Square::Widen(raw_v, rows.exp_avg_sq);
    TREADLE_UNROLLED (j, kPack) {
      float g = grad[j] * unscale_;
      if (s_.l2_decay != 0) g = fmaf(s_.l2_decay, p[j], g);
      m[j] = fmaf(s_.beta1, m[j], s_.rest1 * g);
      v[j] = fmaf(s_.beta2, v[j], s_.rest2 * g * g);
      float u =
          Quotient(m[j] * uncorrect1_, SquareRoot(v[j] * uncorrect2_) + s_.eps);
      if (s_.decoupled_decay != 0) u = fmaf(s_.decoupled_decay, p[j], u);
      p[j] = fmaf(-lr_, u, p[j]);
    }
    if (rows.rounding.stochastic()) {
      uint32_t hashes[kPack];
      TREADLE_UNROLLED (j, kPack) {
        hashes[j] = noise_seed_ + rows.first_place +
                    static_cast<uint32_t>(A::Column(pack, j));
        MixBits(hashes[j]);
      }
      if (Mean::Type(rows.exp_avg) != kF32 && rows.rounding.exp_avg)
        Round(m, rows.exp_avg, hashes, kExpAvgNoise);
      if (Square::Type(rows.exp_avg_sq) != kF32 && rows.rounding.exp_avg_sq)
        Round(v, rows.exp_avg_sq, hashes, kExpAvgSqNoise);
      if (A::Type(rows.param) != kF32 && rows.rounding.param)
        Round(p, rows.param, hashes, kParamNoise);
    }
    A::Write(rows.param, pack, width, p);
    Mean::Write(rows.exp_avg, pack, width, m);
    Square::Write(rows.exp_avg_sq, pack, width, v);
    if (has_master) Master::Write(rows.master, pack, width, p);
  }

 private:
  static TREADLE_DEVICE void Round(Floats& x, const Vector& row,
                                   const uint32_t (&hashes)[kPack],
                                   uint32_t factor) {
    // A branch for each dtype leaves bf16 a few instructions.
    if (row.dtype == kBF16) {
      TREADLE_UNROLLED (j, kPack)
        x[j] = RoundStochastically(x[j], kBF16, hashes[j] * factor);
    } else {
      TREADLE_UNROLLED (j, kPack)
        x[j] = RoundStochastically(x[j], kF16, hashes[j] * factor);
    }
  }

  const Settings& s_;
  float lr_, unscale_, uncorrect1_, uncorrect2_;
  uint32_t noise_seed_;
};

// Dense elements of one parameter, in the order of Rows.
struct Span {
  void* data[5];
  const float* steps_taken;
  int64_t size;
  uint32_t first_place;
  AdamRounding rounding;
  uint8_t dtypes[5];
};

struct SpanParams {
  Settings settings;
  int chunk = 0;  // Elements to a block.
  int count = 0;
  int first_block[kSpans + 1] = {};
  Span spans[kSpans];
};

template <typename All>
__global__ void __launch_bounds__(kThreads)
    AdamKernel(const __grid_constant__ SpanParams p, Overlap overlap) {
  using A = typename All::Param;
  const int block = blockIdx.x;
  int index = 0;
  for (int end = p.count; end - index > 1;) {
    const int middle = (index + end) / 2;
    (p.first_block[middle] <= block ? index : end) = middle;
  }
  const Span& span = p.spans[index];
  const int chunk = A::kFixed ? p.chunk : kChunk;
  const int64_t first = int64_t{block - p.first_block[index]} * chunk;
  const int width = static_cast<int>(min(span.size - first, int64_t{chunk}));
  const auto row = [&]<typename Of>(Of, int i) {
    return Of::At({span.data[i], static_cast<DataType>(span.dtypes[i])}, first);
  };
  const Rows rows{
      row(A(), 0),
      row(A(), 1),
      row(typename All::Mean(), 2),
      row(typename All::Square(), 3),
      span.data[4] != nullptr ? row(typename All::Master(), 4) : Vector(),
      span.rounding,
      span.first_place + static_cast<uint32_t>(first)};
  WaitAndLaunchNext(overlap);
  if (p.settings.Skips()) return;
  const Step step(p.settings, span.steps_taken);
  if constexpr (A::kFixed) {
#pragma unroll 1
    for (int pack = threadIdx.x; pack < A::PackCount(width); pack += kThreads)
      step.Update<All>(rows, pack, width);
  } else {
    step.Update<All>(rows, static_cast<int>(threadIdx.x), width);
  }
}

struct StridedParams {
  Settings settings;
  AdamSlot slot;
  AdamRounding rounding;
  PackGrid grid;
};

__global__ void __launch_bounds__(kThreads)
    StridedAdamKernel(const __grid_constant__ StridedParams p,
                      Overlap overlap) {
  using A = GeneralAccess;
  const AdamSlot& s = p.slot;
  int64_t row;
  int64_t pack;
  if (!p.grid.Find(row, pack)) return;
  const auto [grad_at, param_at, exp_avg_at, exp_avg_sq_at, master_at] =
      RowOffsets(s.rows, row, s.grad, s.param, s.exp_avg, s.exp_avg_sq,
                 s.master);
  WaitAndLaunchNext(overlap);
  if (p.settings.Skips()) return;
  Step(p.settings, s.step)
      .Update<Accesses<A>>(
          {A::At(s.grad, grad_at), A::At(s.param, param_at),
           A::At(s.exp_avg, exp_avg_at), A::At(s.exp_avg_sq, exp_avg_sq_at),
           A::At(s.master, master_at), p.rounding,
           static_cast<uint32_t>(row * s.width)},
          pack, s.width);
}

struct CountParams {
  Settings settings;
  int count = 0;
  float* steps[kMostThreads];
};

__global__ void CountStepKernel(const __grid_constant__ CountParams p,
                                Overlap overlap) {
  WaitAndLaunchNext(overlap);
  if (static_cast<int>(GlobalThread()) < p.count && !p.settings.Skips())
    *p.steps[GlobalThread()] += 1;
}

// Gathers spans for one kernel, and launches it whenever it is full.
class Batch {
 public:
  Batch(Kernel<SpanParams> kernel, const Context& context, Device device,
        const Settings& settings, int chunk)
      : kernel_(kernel),
        context_(context),
        device_(device),
        params_{settings, chunk, 0, {}, {}} {}

  treadle_status Add(const AdamSlot& slot, AdamRounding rounding, int64_t first,
                     int64_t size) {
    const int64_t blocks = CeilDiv(size, params_.chunk);
    if (params_.count == kSpans ||
        params_.first_block[params_.count] + blocks > INT32_MAX)
      TREADLE_RETURN_IF_ERROR(Flush());
    Span& span = params_.spans[params_.count];
    int i = 0;
    for (const Operand* tensor : {&slot.grad, &slot.param, &slot.exp_avg,
                                  &slot.exp_avg_sq, &slot.master}) {
      span.data[i] = *tensor ? static_cast<char*>(tensor->data) +
                                   first * SizeOf(tensor->dtype)
                             : nullptr;
      span.dtypes[i++] = static_cast<uint8_t>(tensor->dtype);
    }
    span.steps_taken = slot.step;
    span.size = size;
    span.first_place = static_cast<uint32_t>(first);
    span.rounding = rounding;
    params_.first_block[params_.count + 1] =
        params_.first_block[params_.count] + static_cast<int>(blocks);
    ++params_.count;
    return TREADLE_OK;
  }

  treadle_status Flush() {
    const treadle_status status =
        Launch(kernel_, {params_.first_block[params_.count], dim3(kThreads)},
               context_, device_, params_);
    params_.count = 0;
    return status;
  }

 private:
  Kernel<SpanParams> kernel_;
  const Context& context_;
  Device device_;
  SpanParams params_;
};

// A kernel for aligned tensors of these dtypes. The gradient has the
// parameter's.
struct TunedKernel {
  DataType param, exp_avg, exp_avg_sq;
  Kernel<SpanParams> kernel;

  bool Takes(const AdamSlot& s) const {
    return s.param.dtype == param && s.grad.dtype == param &&
           s.exp_avg.dtype == exp_avg && s.exp_avg_sq.dtype == exp_avg_sq &&
           (!s.master || exp_avg_sq == kF32);
  }
};

template <DataType kParam, DataType kMean, DataType kSquare>
TunedKernel KernelOf() {
  constexpr Layout kLayout =
      kParam == kF32 || kSquare == kF32 ? Layout::kQuads : Layout::kPacks;
  return {kParam, kMean, kSquare,
          AdamKernel<Accesses<Access<kParam, kLayout>, Access<kMean, kLayout>,
                              Access<kSquare, kLayout>>>};
}

const std::array kTunedKernels = {
    KernelOf<kBF16, kBF16, kBF16>(), KernelOf<kF16, kF16, kF16>(),
    KernelOf<kBF16, kF32, kF32>(),   KernelOf<kF16, kF16, kF32>(),
    KernelOf<kF16, kF32, kF32>(),    KernelOf<kF32, kF32, kF32>(),
    KernelOf<kF32, kBF16, kBF16>(),  KernelOf<kF32, kF16, kF32>()};

treadle_status CountSteps(const Context& context, Device device,
                          const Settings& settings,
                          const MultiTensorAdamArgs& a) {
  CountParams p{settings, 0, {}};
  for (int64_t first = 0; a.steps != nullptr && first < a.count;
       first += p.count) {
    p.count =
        static_cast<int>(std::min<int64_t>(a.count - first, kMostThreads));
    for (int i = 0; i < p.count; ++i)
      p.steps[i] = static_cast<float*>(a.steps[first + i]->data);
    TREADLE_RETURN_IF_ERROR(Launch(CountStepKernel,
                                   {CeilDiv(p.count, kWarp), dim3(kWarp)},
                                   context, device, p));
  }
  return TREADLE_OK;
}

struct Adam : AlwaysTuned {
  static treadle_status Run(const Context& context,
                            const MultiTensorAdamArgs& a) {
    if (a.count == 0) return TREADLE_OK;
    const Device device = DeviceOf(*a.params[0]);
    const Settings settings(a);
    int64_t elements = 0;
    for (int64_t i = 0; i < a.count && elements < kManyElements; ++i)
      elements += ElementCount(*a.params[i]);
    const int chunk = kChunk * (elements < kManyElements ? 1 : kChunksOfMany);
    // A batch is large, so each is made at its first use.
    constexpr size_t kMixed = kTunedKernels.size(), kUnalignedRest = kMixed + 1;
    std::array<std::unique_ptr<Batch>, kUnalignedRest + 1> batches;
    const auto add = [&](size_t index, const AdamSlot& slot, int64_t first,
                         int64_t size) {
      if (size == 0) return TREADLE_OK;
      if (batches[index] == nullptr) {
        const Kernel<SpanParams> kernel =
            index < kMixed    ? kTunedKernels[index].kernel
            : index == kMixed ? AdamKernel<Accesses<QuadAccess>>
                              : AdamKernel<Accesses<GeneralAccess>>;
        batches[index] = std::make_unique<Batch>(
            kernel, context, device, settings, index < kMixed ? chunk : kChunk);
      }
      return batches[index]->Add(slot, RoundingOf(a, slot), first, size);
    };
    for (int64_t i = 0; i < a.count; ++i) {
      const AdamSlot slot = SlotOf(a, i);
      if (slot.rows.count == 0 || slot.width == 0) continue;
      Profile profile(0);
      profile.Add(slot.rows, {&slot.grad, &slot.param, &slot.exp_avg,
                              &slot.exp_avg_sq, &slot.master});
      if (slot.rows.count > 1 || !profile.dense()) {
        const PackGrid grid(slot.rows.count,
                            GeneralAccess::PackCount(slot.width));
        TREADLE_RETURN_IF_ERROR(
            Launch(StridedAdamKernel, grid.ToLaunch(device), context, device,
                   StridedParams{settings, slot, RoundingOf(a, slot), grid}));
        continue;
      }
      const int64_t packed = profile.packed() ? slot.width / kPack * kPack : 0;
      const auto tuned = std::ranges::find_if(
          kTunedKernels,
          [&](const TunedKernel& each) { return each.Takes(slot); });
      TREADLE_RETURN_IF_ERROR(
          add(tuned - kTunedKernels.begin(), slot, 0, packed));
      TREADLE_RETURN_IF_ERROR(
          add(kUnalignedRest, slot, packed, slot.width - packed));
    }
    for (const std::unique_ptr<Batch>& batch : batches) {
      if (batch != nullptr) TREADLE_RETURN_IF_ERROR(batch->Flush());
    }
    return CountSteps(context, device, settings, a);
  }
};
const Registration<Adam, AdamOps> kAdam;

}  // namespace
}  // namespace treadle::cuda
