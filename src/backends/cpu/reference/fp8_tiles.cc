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
               int64_t across, bool is_one_block) {
  if (!to.values) return;
  float least = kSmallestAmax;
  if (is_one_block) {
    for (const TileRow& row : tile) least = Amax(row, least);
  }
  for (int i = 0; i < kScaleBlock; ++i) {
    const int64_t row = down * kScaleBlock + i;
    const float scale = Amax(tile[i], least) / kFloat8Max;
    Set(RowOf(to.scales, is_one_block ? down : row), across, scale);
    const Vector values = RowOf(to.values, row);
    for (int j = 0; j < kScaleBlock; ++j)
      Set(values, across * kScaleBlock + j, tile[i][j] / scale);
  }
}

// The workspace holds a tile and its transpose.
struct Tiles : Provider {
  static Answer Accepts(const Context& /*context*/) {
    return Plain(2 * sizeof(Tile) / sizeof(double));
  }

  // y(row, column) gives the values of one part.
  template <typename Values>
  static treadle_status Store(const Context& context, const TiledProblem& p,
                              const Values& y, int part = 0) {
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
              row < p.rows && column < p.width ? y(row, column) : 0;
        }
      }
      const int64_t place = part * p.tiles_across + across;
      StoreTile(tile, p.out, down, place, p.has_square_blocks);
      StoreTile(transposed, p.transposed, place, down, p.has_square_blocks);
    }
    return TREADLE_OK;
  }
};

struct CastTiles : Tiles {
  static treadle_status Run(const Context& context, const CastTilesProblem& p) {
    return Store(context, p,
                 [&](int64_t i, int64_t j) { return At(p.x, i, j); });
  }
};

struct NormTiles : Tiles {
  static treadle_status Run(const Context& context, const NormTilesProblem& p) {
    for (int64_t i = 0; i < p.rows; ++i) {
      Set(RowOf(p.rstd, i), 0, RstdOf(RowOf(p.x, i), p.width, p.eps));
    }
    return Store(context, p, [&](int64_t i, int64_t j) {
      return At(p.x, i, j) * At(p.rstd, i, 0) *
             Gain(p.weight, p.weight_offset, j);
    });
  }
};

Activated GateAt(const GatedTilesProblem& p, int64_t row, int64_t column) {
  return Activate(p.activation, At(p.gate, row, column));
}

struct GatedTiles : Tiles {
  static treadle_status Run(const Context& context,
                            const GatedTilesProblem& p) {
    return Store(context, p, [&](int64_t i, int64_t j) {
      return GateAt(p, i, j).value * At(p.up, i, j);
    });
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
    TREADLE_RETURN_IF_ERROR(Store(context, p, of_gate));
    return Store(context, p, of_up, 1);
  }
};

const Registration<CastTiles, OpList<CastFp8TilesArgs>> kCastTiles;
const Registration<NormTiles, OpList<RmsNormFp8TilesArgs>> kNormTiles;
const Registration<GatedTiles, OpList<GatedFp8TilesArgs>> kGatedTiles;
const Registration<GatedGradientTiles, OpList<GatedGradientsFp8TilesArgs>>
    kGatedGradientTiles;

}  // namespace
}  // namespace treadle::cpu::reference
