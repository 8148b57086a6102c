// How Hopper's products are divided among the blocks, and what the providers
// and the kernels know of each other.
//
// A pair of blocks computes a tile, and each block half of its rows. Pairs take
// the tiles in waves. Where the last wave would leave many idle, its tiles are
// split along the inner axis.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_PLAN_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_PLAN_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/cuda/hopper/tensor_map.h"
#include "ops/activation.h"
#include "ops/product.h"

namespace treadle::cuda::hopper {

inline constexpr int kPairBlocks = 2;
inline constexpr int kBlockRows = 128, kTileRows = kPairBlocks * kBlockRows;
inline constexpr int kTileColumns = 256;
inline constexpr int kStepDepth = 64;
inline constexpr int kMostTerms = 4;

using Terms = std::span<const GemmProblem>;

// How a kernel compares with what would run in its place, in the time of a
// step. The figures are an H200's.
struct Gain {
  double on_each_tile;
  double lost_at_end;  // Nothing hides the last tile's epilogue.
  double on_each_step = 0.03;
};
inline constexpr Gain kGainOfPlainProduct{1.5, 3};

// One of several products in a launch. Their results lie side by side or one
// above the other, each from a whole tile. An unused one begins nowhere.
struct ListMember {
  int first_row = INT32_MAX, first_column = INT32_MAX;  // The latter in tiles.
  int rows = 0, columns = 0;
};

struct ProductPlan {
  ProductPlan() = default;
  // The terms have the same result.
  ProductPlan(Terms terms, int columns_of_tile);

  // Adds a product of the same depth, with the same rows or the same columns.
  void Append(const GemmProblem& p, bool is_beside);
  void SplitLastWave();

  TREADLE_HOST_DEVICE int items() const {
    return whole_tiles + split_tiles * parts;
  }
  size_t WorkspaceSize() const {
    return sizeof(float) * kTileRows * kTileColumns * split_tiles * parts;
  }
  // Whether it beats cuBLAS's products and the passes around them.
  bool Pays(Gain gain) const;

  int rows = 0, columns = 0;
  int tiles_down = 0, tiles_across = 0;
  int term_ends[kMostTerms] = {};  // In steps.
  ListMember members[kMostTerms];
  int member_count = 1;
  int steps = 0;
  int pairs = 0;
  int tile_columns = 0;
  int last_wave_steps = 0;  // What it takes, with its parts.
  int whole_tiles = 0, split_tiles = 0, parts = 1;
  float* part_sums = nullptr;
};

// A product of two factors. Several are the terms of one sum, or else the
// members of a list.
struct Term {
  CUtensorMap left, right;
};

// Which axis of each factor is dense. The kernels do not serve the fourth case.
enum class DenseAxes { kInnerInner, kInnerOuter, kOuterOuter };

struct Product {
  Term terms[kMostTerms] = {};
  ProductPlan plan;
  Device device;
  DataType dtype = {};
  DenseAxes axes = {};
};

// 16-bit rows in aligned units of 16 bytes. They are absent if they have no
// data.
struct DenseRows {
  uint16_t* data = nullptr;
  int stride = 0;
};

// out = alpha * sums + beta * addend + bias.
struct LinearResults {
  DenseRows out, addend, bias;
  float alpha = 1, beta = 0;
};

struct ListResults {
  LinearResults of[kMostTerms];  // For each member.
};

struct GatedResults {
  DenseRows gate = {}, up = {}, hidden = {};
};

struct GatedGradientResults : GatedResults {
  DenseRows grad_gate, grad_up;
};

treadle_status LaunchLinear(const Context& context, const Product& product,
                            const ListResults& results);
// Adds the parts of split tiles. LaunchLinear() does this itself.
treadle_status FinishParts(const Context& context, const Product& product,
                           const ListResults& results);
// The product's terms are pairs, of gate and then of up, and its plan is that
// of gate. Its axes are kInnerInner.
treadle_status LaunchGated(const Context& context, const Product& product,
                           Activation activation, const GatedResults& results);
// The product's axes are kInnerOuter.
treadle_status LaunchGatedGradient(const Context& context,
                                   const Product& product,
                                   Activation activation,
                                   const GatedGradientResults& results);

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_PLAN_H_
