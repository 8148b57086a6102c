#include "ops/fp8_tiles.h"

#include <array>

#include "backends/cpu/reference/activate.h"

namespace treadle::cpu::reference {
namespace {

using TileRow = std::array<float, kScaleBlock>;
using Tile = std::array<TileRow, kScaleBlock>;

float Amax(const TileRow& row, float amax) {
  for (const float value : row) amax = std::fmax(amax, std::abs(value));
  return amax;
}

// `down` and `across` count tiles.
void StoreTile(const Tile& tile, const ScaledMatrix& to, int64_t down,
               int64_t across) {
  if (!to.values) return;
  float least = kSmallestAmax;
  if (to.has_square_blocks) {
    for (const TileRow& row : tile) least = Amax(row, least);
  }
  for (int i = 0; i < kScaleBlock; ++i) {
    const int64_t row = down * kScaleBlock + i;
    const float scale = Amax(tile[i], least) / kFloat8Max;
    Set(RowOf(to.scales, to.ScaleRowOf(row)), across, scale);
    const Vector values = RowOf(to.values, row);
    for (int j = 0; j < kScaleBlock; ++j)
      Set(values, across * kScaleBlock + j, tile[i][j] / scale);
  }
}

float StoreRounded(const Operand& to, int64_t row, int64_t column, float y) {
  if (!to) return y;
  Set(RowOf(to, row), column, y);
  return At(to, row, column);
}

// The workspace holds a tile and its transpose.
struct Tiles : Provider {
  static Answer Accepts(const Context& /*context*/) {
    return Plain(2 * sizeof(Tile) / sizeof(double));
  }

  // y(row, column) gives each value once, and a tile's in order.
  template <typename Values>
  static treadle_status Store(const Context& context, const TiledProblem& p,
                              const TileOutputs& to, const Values& y) {
    Tile& tile = static_cast<Tile*>(context.workspace)[0];
    Tile& transposed = static_cast<Tile*>(context.workspace)[1];
    for (int64_t index = 0; index < p.tiles_down * p.tiles_across; ++index) {
      const int64_t down = index / p.tiles_across;
      const int64_t across = index % p.tiles_across;
      for (int i = 0; i < kScaleBlock; ++i) {
        for (int j = 0; j < kScaleBlock; ++j) {
          const int64_t row = down * kScaleBlock + i;
          const int64_t column = across * kScaleBlock + j;
          tile[i][j] = transposed[j][i] =
              row < p.rows && column < p.width
                  ? StoreRounded(to.rounded, row, column, y(row, column))
                  : 0;
        }
      }
      StoreTile(tile, to.out, down, across);
      StoreTile(transposed, to.transposed, across, down);
    }
    return TREADLE_OK;
  }
};

treadle_status StoreCast(const Context& context, const CastTilesProblem& p) {
  return Tiles::Store(context, p, p.y,
                      [&](int64_t i, int64_t j) { return At(p.x, i, j); });
}

struct CastTiles : Tiles {
  static treadle_status Run(const Context& context, const CastFp8TilesArgs& a) {
    return ForEachCast(
        a, [&](const CastTilesProblem& p) { return StoreCast(context, p); });
  }
};

struct NormTiles : Tiles {
  static treadle_status Run(const Context& context, const NormTilesProblem& p) {
    for (int64_t i = 0; i < p.rows && !p.has_rstd; ++i) {
      Set(RowOf(p.rstd, i), 0, RstdOf(RowOf(p.x, i), p.width, p.eps));
    }
    return Store(context, p, p.y, [&](int64_t i, int64_t j) {
      return At(p.x, i, j) * At(p.rstd, i, 0) *
             Gain(p.weight, p.weight_offset, j);
    });
  }
};

struct NormGradientTiles : Tiles {
  static treadle_status Run(const Context& context,
                            const NormGradientTilesProblem& p) {
    const auto normed = [&](int64_t i, int64_t j) {
      return At(p.x, i, j) * At(p.rstd, i, 0);
    };
    const auto scaled = [&](int64_t i, int64_t j) {
      return At(p.grad_out, i, j) * Gain(p.weight, p.weight_offset, j);
    };
    for (int64_t j = 0; j < p.width && p.grad_weight; ++j) {
      double sum = 0;
      for (int64_t i = 0; i < p.rows; ++i)
        sum += At(p.grad_out, i, j) * normed(i, j);
      Set(p.grad_weight, j, static_cast<float>(sum));
    }
    TileRow means = {};  // Of the current tiles' rows.
    return Store(context, p, p.y, [&](int64_t i, int64_t j) {
      float& mean = means[i % kScaleBlock];
      if (j == 0) {
        double dot = 0;
        for (int64_t k = 0; k < p.width; ++k)
          dot += scaled(i, k) * normed(i, k);
        mean = static_cast<float>(dot / static_cast<double>(p.width));
      }
      return At(p.rstd, i, 0) * (scaled(i, j) - mean * normed(i, j)) +
             (p.grad_residual ? At(p.grad_residual, i, j) : 0);
    });
  }
};

Activated GateAt(const GatedTilesProblem& p, int64_t row, int64_t column) {
  return Activate(p.activation, At(p.gate, row, column));
}

treadle_status StoreHidden(const Context& context, const GatedTilesProblem& p,
                           const TileOutputs& to) {
  return Tiles::Store(context, p, to, [&](int64_t i, int64_t j) {
    return GateAt(p, i, j).value * At(p.up, i, j);
  });
}

struct GatedTiles : Tiles {
  static treadle_status Run(const Context& context,
                            const GatedTilesProblem& p) {
    return StoreHidden(context, p, p.y);
  }
};

struct GatedGradientTiles : Tiles {
  static treadle_status Run(const Context& context,
                            const GatedGradientTilesProblem& p) {
    const auto of_gate = [&](int64_t i, int64_t j) {
      return At(p.grad_out, i, j) * At(p.up, i, j) * GateAt(p, i, j).slope;
    };
    const auto of_up = [&](int64_t i, int64_t j) {
      return At(p.grad_out, i, j) * GateAt(p, i, j).value;
    };
    TREADLE_RETURN_IF_ERROR(Store(context, p, p.y, of_gate));
    TREADLE_RETURN_IF_ERROR(Store(context, p, p.grad_up, of_up));
    return p.hidden.has_float8() || p.hidden.rounded
               ? StoreHidden(context, p, p.hidden)
               : TREADLE_OK;
  }
};

using HeadValues = std::array<float, kWidestRotatedHead>;

// The gradient of the head that begins at this column. It adds to any
// grad_weight.
HeadValues HeadGradient(const HeadTilesProblem& p, int64_t row, int64_t first,
                        double* grad_weight) {
  const int half = p.head_size / 2;
  HeadValues grad = {};
  for (int j = 0; j < half; ++j) {
    const float cos = At(p.cos, row % p.table_rows, j);
    const float sin = At(p.sin, row % p.table_rows, j);
    const float low = At(p.grad, row, first + j);
    const float high = At(p.grad, row, first + half + j);
    grad[j] = low * cos + high * sin;
    grad[half + j] = high * cos - low * sin;
  }
  if (!p.x) return grad;
  HeadValues normed = {};
  for (int j = 0; j < p.head_size; ++j) normed[j] = At(p.x, row, first + j);
  const float rstd =
      RstdOf({normed.data(), DataType::kFloat32, 1}, p.head_size, p.eps);
  double dot = 0;
  for (int j = 0; j < p.head_size; ++j) {
    normed[j] *= rstd;
    if (grad_weight != nullptr) grad_weight[j] += grad[j] * normed[j];
    grad[j] *= Gain(p.weight, p.weight_offset, j);
    dot += grad[j] * normed[j];
  }
  const auto mean = static_cast<float>(dot / p.head_size);
  for (int j = 0; j < p.head_size; ++j)
    grad[j] = rstd * (grad[j] - mean * normed[j]);
  return grad;
}

struct RotaryGradientTiles : Tiles {
  static treadle_status Run(const Context& context,
                            const RotaryGradientTilesProblem& all) {
    for (const HeadTilesProblem& p : all.sides) {
      std::array<double, kWidestRotatedHead> sums = {};
      HeadValues head = {};
      TREADLE_RETURN_IF_ERROR(Store(context, p, p.y, [&](int64_t i, int64_t j) {
        // The second tile of a wide head comes by itself.
        const int64_t within = j % p.head_size;
        if (within % kScaleBlock == 0)
          head = HeadGradient(p, i, j - within,
                              within == 0 ? sums.data() : nullptr);
        return head[within];
      }));
      if (p.grad_weight) SetAll(p.grad_weight, sums.data(), p.head_size);
    }
    return StoreCast(context, all.values);
  }
};

const Registration<RotaryGradientTiles, OpList<RotaryGradientsFp8TilesArgs>>
    kRotaryGradientTiles;
const Registration<CastTiles, OpList<CastFp8TilesArgs>> kCastTiles;
const Registration<NormTiles, OpList<RmsNormFp8TilesArgs>> kNormTiles;
const Registration<NormGradientTiles, OpList<RmsNormGradientFp8TilesArgs>>
    kNormGradientTiles;
const Registration<GatedTiles, OpList<GatedFp8TilesArgs>> kGatedTiles;
const Registration<GatedGradientTiles, OpList<GatedGradientsFp8TilesArgs>>
    kGatedGradientTiles;

}  // namespace
}  // namespace treadle::cpu::reference
