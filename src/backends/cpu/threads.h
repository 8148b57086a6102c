// Shares a call's work among the host's threads or OpenMP's.
#ifndef TREADLE_BACKENDS_CPU_THREADS_H_
#define TREADLE_BACKENDS_CPU_THREADS_H_

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/tensor.h"

namespace treadle::cpu {

inline constexpr int64_t kMaxWorkers = 256;

// The most tasks that a call may run at once.
int64_t WorkerLimit(const Context& context);

// Less work than this is not worth waking a thread for. The unit is one element
// of a simple elementwise loop.
inline constexpr int64_t kWorkOfTask = 32768;

// How many tasks to make of `items` that cannot be split and hold `work` in
// all.
inline int64_t TaskCount(const Context& context, int64_t items, int64_t work) {
  if (items < 2 || work < 2 * kWorkOfTask) return 1;
  return std::min({WorkerLimit(context), items, work / kWorkOfTask});
}

struct Range {
  int64_t begin = 0, end = 0;
};

// One of `tasks` even parts of [0, items).
inline Range Share(int64_t items, int64_t tasks, int64_t task) {
  const int64_t size = items / tasks;
  const int64_t larger = items % tasks;
  const int64_t begin = task * size + std::min(task, larger);
  return {begin, begin + size + (task < larger ? 1 : 0)};
}

// Calls task(closure, i) for each i in [0, count), and waits for them all.
void RunTasks(const Context& context, int64_t count,
              void (*task)(void* closure, int64_t i), void* closure);

// Makes this thread's non-temporal stores visible before its later ones.
inline void OrderStores() {
#if defined(__x86_64__)
  __builtin_ia32_sfence();
#endif
}

// Calls body(task, range) for each of `tasks` even parts of [0, items).
template <typename Body>
void ParallelFor(const Context& context, int64_t items, int64_t tasks,
                 const Body& body) {
  if (tasks == 1) {
    body(0, Range{0, items});
    return OrderStores();
  }
  struct Closure {
    const Body& body;
    int64_t items, tasks;
  } closure{body, items, tasks};
  const auto run = [](void* erased, int64_t task) {
    const auto& own = *static_cast<const Closure*>(erased);
    own.body(task, Share(own.items, own.tasks, task));
    OrderStores();
  };
  RunTasks(context, tasks, run, &closure);
}

// Calls body(task, item) for items that are uneven, so that each goes to
// whichever of up to `tasks` tasks is free.
template <typename Body>
void ParallelItems(const Context& context, int64_t items, int64_t tasks,
                   const Body& body) {
  tasks = std::clamp<int64_t>(items, 1, tasks);
  std::atomic<int64_t> next = 0;
  ParallelFor(context, tasks, tasks, [&](int64_t task, Range /*share*/) {
    for (int64_t item = next++; item < items; item = next++) body(task, item);
  });
}

// As ParallelFor, but cores get unequal shares of the memory's bandwidth. So
// the last quarter of the items goes to whichever task is free, in shrinking
// ranges of at least `grain`.
template <typename Body>
void ParallelStream(const Context& context, int64_t items, int64_t tasks,
                    int64_t grain, const Body& body) {
  // Each range restarts its stream, which only a long share makes up for.
  constexpr int64_t kGrainsOfLongShare = 32;
  if (tasks == 1 || items / tasks / kGrainsOfLongShare < grain)
    return ParallelFor(context, items, tasks, body);
  const int64_t fixed = items - items / 4;
  alignas(64) std::atomic<int64_t> next = fixed;
  ParallelFor(context, fixed, tasks, [&](int64_t task, Range share) {
    while (share.begin < items) {
      body(task, share);
      const int64_t left = items - next.load(std::memory_order_relaxed);
      const int64_t count = std::max(left / (tasks + 1), grain);
      share.begin = next.fetch_add(count, std::memory_order_relaxed);
      share.end = std::min(share.begin + count, items);
    }
  });
}

}  // namespace treadle::cpu

#endif  // TREADLE_BACKENDS_CPU_THREADS_H_
