// What the host passes to each kernel, by value. Two compilers read this file,
// so it holds plain C++17 data and no function.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_ARGS_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_ARGS_H_

#include <cstdint>

#include "treadle/base.h"

// Each kernel has a struct <name>Args here, and an overload of Run.
#define TREADLE_ASCEND_KERNELS(X) \
  X(Norm)                         \
  X(NormBackward)                 \
  X(SumRows)                      \
  X(Gated)                        \
  X(Rotary)                       \
  X(Softmax)                      \
  X(SoftmaxBackward)              \
  X(Adam)                         \
  X(CountSteps)

namespace treadle::ascend::native {

// In the vector buffer the rows of a tile lie a pitch apart. For a tile of
// several rows that is a power of two in this range, and wider rows go in
// chunks of the largest.
inline constexpr int kMinPitch = 64;
inline constexpr int kMaxPitch = 2048;
inline constexpr int kMaxTileElements = 8192;
inline constexpr int kMaxTileRows = kMaxTileElements / kMinPitch;

inline constexpr int kMaxOuterAxes = TREADLE_MAX_RANK - 2;
inline constexpr int kOutputSlots = 2;

// What a kernel keeps in the vector buffer, beside its output slots.
struct Footprint {
  int input_slots;  // From 2 to 4; each is as large as a tile.
  int tiles;
  int rows;     // Of one pitch each.
  int columns;  // Of one value for each row of a tile.
};

struct Layout {
  int32_t cores;
  int32_t buffer_bytes;
  int32_t tile_elements;
};

// Evenly spaced rows in global memory. The address is 0 for an absent tensor.
struct Strip {
  uint64_t address;
  int64_t stride;
  int32_t dtype;
};

// An operand: a strip for each index of the outer axes, which is called a run.
struct Matrix {
  Strip first;
  int64_t outer_strides[kMaxOuterAxes];
};

struct OuterAxes {
  int64_t extents[kMaxOuterAxes];
  int32_t rank;
};

// How runs of `rows` by `width` are cut. No tile spans two runs.
struct Tiling {
  int64_t rows, width;
  int64_t tiles_per_run, tiles;
  int64_t chunks;  // Of one tile; each has up to `pitch` columns.
  int32_t height, pitch;
};

struct NormSettings {
  float inverse_width;
  float eps;
  float weight_offset;
  bool round_before_weight;
};

struct NormArgs {
  static constexpr Footprint kFootprint{2, 3, 1, 3};
  Layout layout;
  Tiling tiling;
  OuterAxes axes;
  Matrix x, residual, sum, out, rstd;
  Matrix gate;  // Optional: its SiLU multiplies the result.
  Strip weight;
  NormSettings settings;
};

struct NormBackwardArgs {
  static constexpr Footprint kFootprint{3, 5, 2, 3};
  Layout layout;
  Tiling tiling;
  OuterAxes axes;
  Matrix grad_out, grad_sum, x, grad_x, grad_residual;
  Matrix rstd;             // If it is absent, the kernel finds it.
  Matrix gate, grad_gate;  // Both or neither.
  Strip weight;
  Strip shares;  // Optional: each core's share of the weight's gradient.
  NormSettings settings;
};

// Adds the rows of `in`, first to last.
struct SumRowsArgs {
  static constexpr Footprint kFootprint{2, 1, 1, 0};
  Layout layout;
  Tiling tiling;
  Strip in, out;
};

enum class Gate : int32_t { kSilu, kGeluTanh, kGeluErf };

// As SiluOptions of ops/activation.h.
struct SiluSettings {
  bool has_limit;
  float limit;
  int32_t limit_bits;
  float alpha, up_offset;
};

// How a gate and its value, or their gradients, lie. If their columns
// alternate, the gate's Matrix describes both, with rows of twice the width.
enum class Pairing : int32_t { kApart, kGateFirst, kValueFirst };

// With grad_out it is the backward, and `out` is optional.
struct GatedArgs {
  static constexpr Footprint kFootprint{3, 6, 0, 0};
  // If any columns alternate: those six at half the size, and four more.
  static constexpr Footprint kAlternatingFootprint{3, 7, 0, 0};
  Layout layout;
  Tiling tiling;
  OuterAxes axes;
  Matrix gate, value, out, grad_out, grad_gate, grad_value;
  Gate activation;
  SiluSettings silu;
  Pairing inputs, gradients;
};

// A run is one token, and its rows are heads.
struct RotaryHeads {
  Tiling tiling;
  Matrix in, out;
  Matrix x;  // The input of the norm, for its gradient.
  Strip weight, shares;
};

enum class HeadNorm : int32_t { kNone, kBefore, kGradientAfter };

// As Sections of ops/rotary.h.
struct RotarySections {
  static constexpr int kMaxAxes = 3;
  int32_t axes;  // Of positions: 1, or kMaxAxes with sections.
  int32_t pairs[kMaxAxes];
  bool interleaved;
};

struct RotaryArgs {
  static constexpr Footprint kFootprint{3, 4, 7, 3};
  Layout layout;
  OuterAxes axes;
  RotaryHeads sides[2];  // With one width and pitch.
  Matrix cos, sin;       // A position, if there is one, picks the row.
  Matrix positions;      // A token has one row for each axis.
  RotarySections sections;
  int64_t max_position;
  int32_t pairs;
  int32_t table_step;  // Between the values of successive pairs.
  bool interleaved, inverse;
  HeadNorm norm;
  NormSettings settings;
};

// A run is one matrix, or single rows of which all columns are visible.
struct CausalTiles {
  Tiling tiling;
  OuterAxes axes;
  int64_t first_visible;  // The visible columns of a run's first row.
  float scale;
};

struct SoftmaxArgs {
  static constexpr Footprint kFootprint{2, 2, 0, 3};
  Layout layout;
  CausalTiles tiles;
  Matrix x, out;
};

struct SoftmaxBackwardArgs {
  static constexpr Footprint kFootprint{2, 4, 0, 2};
  Layout layout;
  CausalTiles tiles;
  Matrix grad_out, out, grad_x;
};

// One run of one parameter.
struct AdamRun {
  Tiling tiling;
  Strip grad, param, exp_avg, exp_avg_sq, master;
  uint64_t steps_taken;  // The address of an f32, or 0.
};

struct AdamArgs {
  static constexpr Footprint kFootprint{4, 5, 0, 0};
  static constexpr int kMaxRuns = 16;
  Layout layout;
  int32_t count;
  AdamRun runs[kMaxRuns];
  uint64_t lr_address, grad_scale_address, skip_address;  // Each may be 0.
  bool skip_is_float;
  bool l2_decay, bias_correction, refresh_masters;
  float step, lr, eps, weight_decay;
  // 1 - beta is rounded from a double: from an f32 beta it would lose digits.
  float beta1, beta2, one_minus_beta1, one_minus_beta2;
};

// Adds 1 to each f32, unless the step is skipped.
struct CountStepsArgs {
  static constexpr Footprint kFootprint{2, 0, 0, 1};
  static constexpr int kMaxSteps = 256;
  Layout layout;
  int32_t count;
  uint64_t steps[kMaxSteps];
  uint64_t skip_address;
  bool skip_is_float;
};

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_ARGS_H_
