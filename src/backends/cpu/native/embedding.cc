// embedding: copies the row of the table that each id names.
#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/tasks.h"
#include "ops/decode.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

void EmbeddingBlock(const EmbeddingProblem& p, const Block& block) {
  const Vector ids = p.rows.Row(p.ids, block.first);
  const Vector outs = p.rows.Row(p.out, block.first);
  const auto entry = [&](int64_t row) {
    const int64_t id = GetIndex(Offset(ids, row * block.StrideOf(p.ids)));
    return Offset(p.table, id * p.table_stride);
  };
  const bool copies = FormatOf(p.table, outs) != Format::kAny;
  const bool streams = Output(p.rows.count * p.width, p.out).streams;
  const int64_t bytes = p.width * SizeOf(outs.dtype);
  const int64_t ahead =
      PrefetchBytes(2) / std::max<int64_t>(bytes, kCacheLine) + 1;
  for (int64_t row = 0; row < block.count; ++row) {
    const Vector out = Offset(outs, row * block.StrideOf(p.out));
    if (!copies) {
      CopyRow(entry(row), out, p.width);
      continue;
    }
    const Vector later = entry(std::min(row + ahead, block.count - 1));
    CopyBytes(static_cast<char*>(entry(row).data),
              static_cast<char*>(later.data), static_cast<char*>(out.data),
              bytes, streams);
  }
}

struct Embedding : Provider {
  static treadle_status Run(const Context& context, const EmbeddingProblem& p) {
    const int64_t tasks =
        TaskCount(context, p.rows.count, p.rows.count * p.width / 2);
    ParallelFor(
        context, p.rows.count, tasks, [&](int64_t /*task*/, Range rows) {
          ForBlocks(p.rows, rows, p.width,
                    [&](const Block& block) { EmbeddingBlock(p, block); });
        });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Embedding, EmbeddingOps> kEmbedding;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
