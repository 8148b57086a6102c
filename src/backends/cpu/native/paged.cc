// write_cache and paged_attention.
#include "ops/paged.h"

#include <cstdint>

#include "backends/cpu/native/attend.h"
#include "backends/cpu/native/float8.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// `later` is a row to prefetch.
[[gnu::flatten, gnu::noinline]] void CacheRow(const Vector& from,
                                              const Vector& later,
                                              const Vector& to, int64_t width,
                                              float scale, bool streams) {
  if (scale == 1 && !IsFloat8(to)) {
    if (FormatOf(from, to) == Format::kAny) return CopyRow(from, to, width);
    return CopyBytes(
        static_cast<char*>(from.data), static_cast<char*>(later.data),
        static_cast<char*>(to.data), width * SizeOf(to.dtype), streams);
  }
  const AnyRows source(from);
  const AnyRows upcoming(later);
  ForPacks(width, [&](auto at) {
    upcoming.Prefetch(at);
    const Pack x = source.Load(at) / scale;
    if (!IsFloat8(to)) return AnyRows(to).Store(at, x);
    char* const bytes = static_cast<char*>(to.data) + at.index * to.step;
    const Halves codes = ToFloat8(Unzip(x));
    if (at.count == kPack && to.step == 1) return Write(bytes, codes);
    ScatterBytes(codes, at.count, bytes, to.step);
  });
}

struct WriteCache : Provider {
  static void WriteToken(const WriteCacheProblem& p, int64_t token,
                         int64_t later, bool streams) {
    const PagedCache& c = p.cache;
    const int64_t slot = GetIndex(p.slots, token);
    const int64_t page = slot / c.page_size;
    const int64_t offset = slot % c.page_size;
    const auto write = [&](const Heads& from, const Heads& to, int64_t width,
                           float scale) {
      // Heads that are adjacent on both sides are one row.
      const bool adjacent = from.head_stride == width * from.step &&
                            to.head_stride == width * to.step;
      const int64_t joined = adjacent ? c.kv_heads : 1;
      for (int64_t head = 0; width > 0 && head < c.kv_heads; head += joined) {
        CacheRow(from.Row(0, token, head), from.Row(0, later, head),
                 to.Row(page, offset, head), joined * width, scale, streams);
      }
    };
    write(p.key, c.keys, c.key_width, ScaleOrOne(c.key_scale));
    write(p.value, c.values, c.value_width, ScaleOrOne(c.value_scale));
  }

  static treadle_status Run(const Context& context,
                            const WriteCacheProblem& p) {
    const PagedCache& c = p.cache;
    const int64_t elements =
        p.tokens * c.kv_heads * (c.key_width + c.value_width);
    const int64_t tasks = TaskCount(context, p.tokens, elements);
    const bool streams = Output(elements, c.keys).streams;
    // A slot's hash chooses its task, so tokens that share a slot do not race.
    const auto task_of = [&](uint64_t slot) -> int64_t {
      return (slot * 0x9e3779b97f4a7c15 >> 32) * tasks >> 32;
    };
    ParallelFor(context, tasks, tasks, [&](int64_t task, Range /*share*/) {
      const auto own_from = [&](int64_t token) {
        for (; token < p.tokens; ++token) {
          const int64_t slot = GetIndex(p.slots, token);
          if (slot >= 0 && task_of(slot) == task) break;
        }
        return token;
      };
      for (int64_t token = own_from(0); token < p.tokens;) {
        const int64_t next = own_from(token + 1);
        WriteToken(p, token, next < p.tokens ? next : token, streams);
        token = next;
      }
    });
    return TREADLE_OK;
  }
};

struct PagedAttention : Provider {
  static AttentionPlan Plan(const Context& context,
                            const PagedAttentionProblem& p) {
    const int64_t most_queries = p.query_starts ? p.query_tokens : 1;
    return {context,
            {.sequences = p.sequences,
             .kv_heads = p.cache.kv_heads,
             .all_rows = p.query_tokens * p.heads,
             .most_rows = most_queries * (p.heads / p.cache.kv_heads),
             .most_keys = p.capacity(),
             .key_width = p.cache.key_width,
             .value_width = p.cache.value_width,
             .paged = true}};
  }

  static HeadGroup Group(const PagedAttentionProblem& p, int64_t index,
                         int64_t kv_head) {
    const PagedCache& c = p.cache;
    const int64_t heads = p.heads / c.kv_heads;
    const auto rows = [&](const Heads& cache, int64_t width) {
      return HeadRows{.first = Offset(cache, cache.Offset(0, 0, kv_head)),
                      .width = width,
                      .stride = cache.token_stride,
                      .pages = Offset(p.block_table, index * p.table_stride),
                      .page_size = c.page_size,
                      .page_stride = cache.batch_stride};
    };
    Scoring scoring = p.scoring;
    scoring.scale *= ScaleOrOne(c.key_scale);
    return {.sequence = p.SequenceAt(index),
            .scoring = scoring,
            .first_head = kv_head * heads,
            .heads = heads,
            .query = p.query,
            .out = p.out,
            .sinks = p.sinks,
            .keys = rows(c.keys, c.key_width),
            .values = rows(c.values, c.value_width),
            .value_scale = ScaleOrOne(c.value_scale)};
  }

  static Answer Accepts(const Context& context,
                        const PagedAttentionProblem& p) {
    return Tuned(Plan(context, p).WorkspaceSize());
  }

  static treadle_status Run(const Context& context,
                            const PagedAttentionProblem& p) {
    if (p.query_starts) {
      FillAround(p.out, 0, PackedTokens(p.query_starts, p.sequences),
                 p.query_tokens, p.heads, p.cache.value_width);
    }
    Plan(context, p).Run([&](int64_t index, int64_t kv_head) {
      return Group(p, index, kv_head);
    });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<WriteCache, WriteCacheOps> kWriteCache;
const IsaRegistration<PagedAttention, PagedAttentionOps> kPagedAttention;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
