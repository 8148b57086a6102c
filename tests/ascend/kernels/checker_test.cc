// Deliberately broken kernels, each of which the checker must catch and name,
// and what the checker can tell of a real kernel's traffic. It is a plain
// program, since GoogleTest is built by another compiler.
#include "ascend/kernels/checked_isa.h"
// The kernels must see the header above first.
#include <cstdio>
#include <vector>

#include "backends/ascend/native/kernels/norm.h"

namespace treadle::ascend::native {
namespace {

constexpr int kBytes910 = 184 * 1024, kBytes950 = 248 * 1024;
constexpr int kCount = 64;
constexpr int kCores = 2;

// Memory for two cores, with two tiles each.
float input[4 * kCount], output[4 * kCount];

bool IsLive(const void* data, size_t bytes, const char* /*what*/) {
  const auto inside = [&](const float* array) {
    return reinterpret_cast<uintptr_t>(data) -
               reinterpret_cast<uintptr_t>(array) <=
           sizeof(input) - bytes;
  };
  return inside(input) || inside(output);
}

enum class Flaw {
  kNone,
  kNoWaitForLoad,
  kNoWaitForArithmetic,
  kNoVectorBarrier,
  kNoWaitBeforeReload,
  kNoWaitBeforeOverwrite,
  kNoWaitForScalar,
  kNoSet,
  kSetTwice,
  kSetMayOvertakeWait,
  kLeftSet,
  kReservedFlag,
  kMisaligned,
  kPastThe910,
  kPastThe950,
  kBeforeTheBuffer,
  kTooWide,
  kGatherOutside,
  kSharedOutput,
  kReadsOwnStore,
  kNegativeStride,
  kPastTheTensor,
};

void Signal(pipe_t from, pipe_t to, int id = 0) {
  set_flag(from, to, id);
  wait_flag(from, to, id);
}

auto Global(float* data, int rows = 1, int stride = kCount) {
  using Shape = pto::Shape<1, 1, 1, pto::DYNAMIC, pto::DYNAMIC>;
  using Strides = pto::Stride<1, 1, 1, pto::DYNAMIC, 1>;
  return pto::GlobalTensor<float, Shape, Strides>(
      data, Shape(rows, kCount / rows), Strides(stride));
}

Buffer PlaceOfResult(Flaw flaw) {
  if (flaw == Flaw::kMisaligned) return 1024 + 16;
  if (flaw == Flaw::kPastThe910) return kBytes910 - 4 * kCount + 32;
  if (flaw == Flaw::kPastThe950) return kBytes950 - 4 * kCount + 32;
  if (flaw == Flaw::kBeforeTheBuffer) return -32;
  return kBytes910 - 4 * kCount;
}

// output = 2 * input + 1, with one flaw.
void Kernel(Flaw flaw) {
  using Tile = TileOf<float, 1, kCount>;
  auto x = TileAt<Tile>(0, 1, kCount + (flaw == Flaw::kTooWide ? 8 : 0));
  auto y = TileAt<Tile>(PlaceOfResult(flaw), 1, kCount);
  const int first = flaw == Flaw::kSharedOutput ? 0 : 2 * get_block_idx();
  for (int i = first; i < first + 2; ++i) {
    auto from = Global(input + i * kCount + (flaw == Flaw::kPastTheTensor));
    auto to = Global(output + i * kCount);
    if (flaw == Flaw::kReadsOwnStore && i > first) {
      from = Global(output + first * kCount);
    }
    isa::TLOAD(x, from);
    if (flaw == Flaw::kNoSet) wait_flag(PIPE_MTE2, PIPE_V, 0);
    if (flaw != Flaw::kNoWaitForLoad) Signal(PIPE_MTE2, PIPE_V, i - first);
    isa::TMULS(y, x, 2);
    if (flaw != Flaw::kNoWaitBeforeReload) Signal(PIPE_V, PIPE_MTE2);
    if (flaw != Flaw::kNoVectorBarrier) pipe_barrier(PIPE_V);
    isa::TADDS(y, y, 1);
    if (flaw != Flaw::kNoWaitForArithmetic) Signal(PIPE_V, PIPE_MTE3);
    isa::TSTORE(to, y);
    if (flaw != Flaw::kNoWaitBeforeOverwrite) Signal(PIPE_MTE3, PIPE_V);
    pipe_barrier(PIPE_V);
  }

  if (flaw == Flaw::kLeftSet || flaw == Flaw::kSetTwice) {
    set_flag(PIPE_MTE2, PIPE_V, 2);
  }
  if (flaw == Flaw::kSetTwice || flaw == Flaw::kSetMayOvertakeWait) {
    Signal(PIPE_MTE2, PIPE_V, 2);
    Signal(PIPE_MTE2, PIPE_V, 2);
  }
  if (flaw == Flaw::kReservedFlag) Signal(PIPE_MTE2, PIPE_V, 6);

  auto indices = TileAt<FlatTile<int32_t>>(1024, 1, 1);
  indices.SetValue(0, flaw == Flaw::kGatherOutside ? kCount : kCount - 1);
  if (flaw != Flaw::kNoWaitForScalar) Signal(PIPE_S, PIPE_V);
  Region(1).Gather(2048, 0, kCount, 1024, 3072);

  auto rows = TileAt<TileOf<float, 2, kCount>>(4096, 2, kCount / 2);
  auto from = Global(input + kCount, 2,
                     flaw == Flaw::kNegativeStride ? -kCount : kCount);
  isa::TLOAD(rows, from);
}

struct Case {
  Flaw flaw;
  int buffer_bytes;
  std::string fault;
};

const Case kCases[] = {
    {Flaw::kNone, kBytes910, ""},
    {Flaw::kNoWaitForLoad, kBytes910,
     "race: TMULS may overtake the write by TLOAD"},
    {Flaw::kNoWaitForArithmetic, kBytes910,
     "race: TSTORE may overtake the write by TADDS"},
    {Flaw::kNoVectorBarrier, kBytes910,
     "race: TADDS may overtake the write by TMULS"},
    {Flaw::kNoWaitBeforeReload, kBytes910,
     "race: TLOAD may overtake the write by TLOAD"},
    {Flaw::kNoWaitBeforeOverwrite, kBytes910,
     "race: TMULS may overwrite what MTE3 still reads"},
    {Flaw::kNoWaitForScalar, kBytes910,
     "race: TGATHER may overtake the write by SetValue"},
    {Flaw::kNoSet, kBytes910, "wait without a set: MTE2 to V, 0"},
    {Flaw::kSetTwice, kBytes910, "flag may be set twice: MTE2 to V, 2"},
    {Flaw::kSetMayOvertakeWait, kBytes910,
     "flag may be set twice: MTE2 to V, 2"},
    {Flaw::kLeftSet, kBytes910, "flag left set: MTE2 to V, 2"},
    {Flaw::kReservedFlag, kBytes910, "no such flag: MTE2 to V, 6"},
    {Flaw::kMisaligned, kBytes910, "misaligned tile in TMULS"},
    {Flaw::kPastThe910, kBytes910, "buffer overflow in TMULS"},
    {Flaw::kPastThe910, kBytes950, ""},
    {Flaw::kPastThe950, kBytes950, "buffer overflow in TMULS"},
    {Flaw::kBeforeTheBuffer, kBytes910, "buffer overflow in TMULS"},
    {Flaw::kTooWide, kBytes910, "a tile's extent does not fit its type"},
    {Flaw::kGatherOutside, kBytes910, "index outside the tile in TGATHER"},
    {Flaw::kSharedOutput, kBytes910, "race between cores in global memory"},
    {Flaw::kReadsOwnStore, kBytes910,
     "race between transfers in global memory"},
    {Flaw::kNegativeStride, kBytes910, "stride out of range in TLOAD"},
    {Flaw::kPastTheTensor, kBytes910, "outside global memory in TLOAD"},
};

int failures = 0;

void Expect(bool holds, const std::string& what) {
  if (holds) return;
  std::printf("FAILED: %s\n", what.c_str());
  ++failures;
}

void CheckBrokenKernels() {
  for (const Case& test : kCases) {
    std::ranges::fill(input, 3);
    std::ranges::fill(output, 0);
    const checker::Report report =
        checker::RunChecked({test.buffer_bytes, &IsLive}, kCores, [&] {
          isa::StartCore();
          Kernel(test.flaw);
        });
    Expect(report.fault == test.fault,
           "expected '" + test.fault + "', got '" + report.fault + "'");
    if (test.fault.empty()) {
      Expect(std::ranges::count(output, 7) == std::ssize(output),
             "a sound kernel gives its result");
    }
  }
}

// An RMS norm in place on one core, in tiles of two rows.
checker::Report RunNorm(int tiles, int width) {
  std::vector<float> x(2 * tiles * width, 1);
  NormArgs args{};
  args.layout = {1, kBytes910, 2 * kMaxPitch};
  args.tiling = {2 * tiles,         width, tiles,    tiles,
                 width / kMaxPitch, 2,     kMaxPitch};
  args.x.first = {reinterpret_cast<uintptr_t>(x.data()), width,
                  TREADLE_FLOAT32};
  args.out = args.x;
  return checker::RunChecked({kBytes910}, 1, [&] {
    isa::StartCore();
    Core core(0, args.layout, NormArgs::kFootprint.input_slots);
    Run(core, args);
    core.Finish();
  });
}

void CheckTraffic() {
  constexpr int kTiles = 8;
  constexpr int64_t kBytes = 2 * kTiles * kMaxPitch * sizeof(float);
  const checker::Report narrow = RunNorm(kTiles, kMaxPitch);
  Expect(narrow.fault.empty(), narrow.fault);
  Expect(narrow.bytes_loaded == kBytes, "2048 columns are read once");
  Expect(narrow.overlapped_loads == kTiles, "each load overlaps arithmetic");
  Expect(narrow.overlapped_stores == kTiles - 1,
         "each store but the last overlaps arithmetic");
  Expect(RunNorm(kTiles, 3 * kMaxPitch).bytes_loaded == 2 * 3 * kBytes,
         "wider rows are read twice");

  const checker::Report serial = checker::RunChecked({kBytes910}, 1, [] {
    auto tile = TileAt<FlatTile<float>>(0, 1, kCount);
    auto global = Global(output);
    for (int i = 0; i < kTiles; ++i) {
      isa::TLOAD(tile, global);
      Signal(PIPE_MTE2, PIPE_V);
      isa::TADDS(tile, tile, 1);
      Signal(PIPE_V, PIPE_MTE3);
      isa::TSTORE(global, tile);
      Signal(PIPE_MTE3, PIPE_MTE2);
    }
  });
  Expect(serial.fault.empty() && serial.overlapped_loads == 0 &&
             serial.overlapped_stores == 0,
         "a kernel with one buffer overlaps nothing");
}

}  // namespace
}  // namespace treadle::ascend::native

int main() {
  treadle::ascend::native::CheckBrokenKernels();
  treadle::ascend::native::CheckTraffic();
  return treadle::ascend::native::failures == 0 ? 0 : 1;
}
