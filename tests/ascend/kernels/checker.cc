#include "ascend/kernels/checker.h"

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <vector>

namespace treadle::checker {
namespace {

constexpr int kBlockBytes = 32;
// The two above these are reserved.
constexpr int kFlagIds = 6;

// For each pipe, the number of its latest instruction that is known to be done.
using Clock = std::array<int32_t, kPipeCount>;

struct Instruction {
  Pipe pipe = kScalar;
  int32_t number = 0;
  const char* name = "";
};

struct Block {
  Instruction write;
  Clock reads{};
};

struct Flag {
  std::optional<Clock> carried;  // While it is set.
  int32_t last_wait = 0;
};

struct GlobalAccess {
  int64_t start, end;
  int core;
  Instruction instruction;
  Clock done;
};

struct CoreState {
  int index = 0;
  Clock issued{};
  std::array<Clock, kPipeCount> done{};  // As each pipe knows it.
  Instruction current;
  int32_t last_arithmetic = 0, unawaited_store = 0;
  Flag flags[kPipeCount][kPipeCount][kFlagIds];
};

struct LaunchState {
  Chip chip;
  Report report;
  CoreState core;
  std::vector<Block> blocks;
  std::vector<GlobalAccess> global;
};

thread_local LaunchState* launch = nullptr;

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::string NameOf(int pipe) {
  constexpr const char* kNames[] = {"S", "V", "MTE2", "MTE3"};
  return kNames[pipe];
}

std::string NameOf(int from, int to, int id) {
  return NameOf(from) + " to " + NameOf(to) + ", " + std::to_string(id);
}

Flag& FlagOf(Pipe from, Pipe to, int id) {
  if (id < 0 || id >= kFlagIds || from == to) {
    Fail("no such flag: " + NameOf(from, to, id));
  }
  return launch->core.flags[from][to][id];
}

// Whether the current instruction is that one, or surely starts after its end.
bool Follows(const CoreState& core, int pipe, int32_t number) {
  return number <= core.done[core.current.pipe][pipe] ||
         (pipe == core.current.pipe && number == core.current.number);
}

void AccessBlock(const CoreState& core, Block& block, bool writes) {
  const Instruction& now = core.current;
  if (!Follows(core, block.write.pipe, block.write.number)) {
    Fail(std::string("race: ") + now.name + " may overtake the write by " +
         block.write.name);
  }
  if (!writes) {
    block.reads[now.pipe] = now.number;
    return;
  }
  for (int pipe = 0; pipe < kPipeCount; ++pipe) {
    if (!Follows(core, pipe, block.reads[pipe])) {
      Fail(std::string("race: ") + now.name + " may overwrite what " +
           NameOf(pipe) + " still reads");
    }
  }
  block.write = now;
}

void CheckNoFlagIsSet() {
  for (int from = 0; from < kPipeCount; ++from) {
    for (int to = 0; to < kPipeCount; ++to) {
      for (int id = 0; id < kFlagIds; ++id) {
        if (launch->core.flags[from][to][id].carried) {
          Fail("flag left set: " + NameOf(from, to, id));
        }
      }
    }
  }
}

bool Precedes(const GlobalAccess& a, const GlobalAccess& b) {
  return a.instruction.number <= b.done[a.instruction.pipe];
}

// Drops the accesses that end before this one starts, and checks the others.
void CheckAgainst(std::vector<GlobalAccess>& open, const GlobalAccess& access) {
  std::erase_if(open, [&](const auto& a) { return a.end <= access.start; });
  for (const GlobalAccess& other : open) {
    if (other.core != access.core) Fail("race between cores in global memory");
    if (!Precedes(other, access) && !Precedes(access, other)) {
      Fail("race between transfers in global memory");
    }
  }
}

void CheckGlobalMemory() {
  std::ranges::sort(launch->global, {}, &GlobalAccess::start);
  std::vector<GlobalAccess> loads, stores;
  for (const GlobalAccess& access : launch->global) {
    const bool writes = access.instruction.pipe == kStore;
    CheckAgainst(stores, access);
    if (writes) CheckAgainst(loads, access);
    (writes ? stores : loads).push_back(access);
  }
}

}  // namespace

Report RunChecked(const Chip& chip, int cores,
                  const std::function<void()>& kernel) {
  LaunchState state;
  state.chip = chip;
  launch = &state;
  try {
    for (int index = 0; index < cores; ++index) {
      state.core = {};
      state.core.index = index;
      state.blocks.assign(chip.buffer_bytes / kBlockBytes, {});
      kernel();
      CheckNoFlagIsSet();
    }
    CheckGlobalMemory();
  } catch (const Fault& fault) {
    state.report.fault = fault.what();
  }
  launch = nullptr;
  return state.report;
}

int CoreIndex() { return launch->core.index; }

void Fail(const std::string& fault) { throw Fault(fault); }

void Issue(Pipe pipe, const char* name) {
  CoreState& core = launch->core;
  if (pipe == kScalar) Barrier(pipe);  // It alone ends one before the next.
  core.current = {pipe, ++core.issued[pipe], name};
  if (pipe == kLoad && !Follows(core, kVector, core.last_arithmetic)) {
    ++launch->report.overlapped_loads;
  }
  if (pipe == kStore) core.unawaited_store = core.current.number;
  if (pipe == kVector) {
    core.last_arithmetic = core.current.number;
    if (!Follows(core, kStore, core.unawaited_store)) {
      ++launch->report.overlapped_stores;
    }
    core.unawaited_store = 0;
  }
}

void AccessBuffer(const Area& area, bool writes) {
  const CoreState& core = launch->core;
  if (area.start % kBlockBytes != 0) {
    Fail(std::string("misaligned tile in ") + core.current.name);
  }
  if (area.start < 0 ||
      area.start + (area.rows - 1) * area.stride + area.row_bytes >
          launch->chip.buffer_bytes) {
    Fail(std::string("buffer overflow in ") + core.current.name);
  }
  for (int64_t row = 0; row < area.rows; ++row) {
    const int64_t start = area.start + row * area.stride;
    for (int64_t at = start; at < start + area.row_bytes; at += kBlockBytes) {
      AccessBlock(core, launch->blocks[at / kBlockBytes], writes);
    }
  }
}

void AccessGlobal(const Area& area, bool writes) {
  const CoreState& core = launch->core;
  // The 910 takes the gap between rows as 32 unsigned bits.
  const int64_t gap = area.stride - area.row_bytes;
  if (area.rows > 1 && (gap < 0 || gap > UINT32_MAX)) {
    Fail(std::string("stride out of range in ") + core.current.name);
  }
  const auto is_live = launch->chip.is_live;
  if (is_live != nullptr &&
      !is_live(reinterpret_cast<const void*>(area.start),
               (area.rows - 1) * area.stride + area.row_bytes,
               core.current.name)) {
    Fail(std::string("outside global memory in ") + core.current.name);
  }
  for (int64_t row = 0; row < area.rows; ++row) {
    const int64_t start = area.start + row * area.stride;
    launch->global.push_back({start, start + area.row_bytes, core.index,
                              core.current, core.done[core.current.pipe]});
  }
  if (!writes) launch->report.bytes_loaded += area.rows * area.row_bytes;
}

void SetFlag(Pipe from, Pipe to, int id) {
  CoreState& core = launch->core;
  Flag& flag = FlagOf(from, to, id);
  // A flag is one bit, so a set that overtakes the last wait is lost.
  if (flag.carried || flag.last_wait > core.done[from][to]) {
    Fail("flag may be set twice: " + NameOf(from, to, id));
  }
  flag.carried = core.done[from];
  (*flag.carried)[from] = core.issued[from];
}

void WaitFlag(Pipe from, Pipe to, int id) {
  CoreState& core = launch->core;
  Flag& flag = FlagOf(from, to, id);
  if (!flag.carried) Fail("wait without a set: " + NameOf(from, to, id));
  for (int pipe = 0; pipe < kPipeCount; ++pipe) {
    core.done[to][pipe] = std::max(core.done[to][pipe], (*flag.carried)[pipe]);
  }
  flag.carried.reset();
  flag.last_wait = ++core.issued[to];
}

void Barrier(Pipe pipe) {
  launch->core.done[pipe][pipe] = launch->core.issued[pipe];
}

}  // namespace treadle::checker
