// Reads the CPU quota that a container or a service manager has set.
#ifndef TREADLE_BACKENDS_CPU_CGROUP_H_
#define TREADLE_BACKENDS_CPU_CGROUP_H_

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <string>

namespace treadle::cpu {

inline constexpr int64_t kNoQuota = std::numeric_limits<int64_t>::max();

inline std::string FirstLine(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

// The whole CPUs, at least one, that one group's own files allow.
inline int64_t GroupQuota(const std::string& folder) {
  std::string text = FirstLine(folder + "/cpu.max");
  if (text.empty()) {
    text = FirstLine(folder + "/cpu.cfs_quota_us") + " " +
           FirstLine(folder + "/cpu.cfs_period_us");
  }
  char* rest = nullptr;
  const int64_t quota = std::strtoll(text.c_str(), &rest, 10);
  const int64_t period = std::strtoll(rest, nullptr, 10);
  return quota > 0 && period > 0 ? std::max<int64_t>(quota / period, 1)
                                 : kNoQuota;
}

// The tightest quota of the groups listed in `membership` and their ancestors,
// under either version of cgroups.
inline int64_t CpuQuota(const std::string& membership = "/proc/self/cgroup",
                        const std::string& mount = "/sys/fs/cgroup") {
  int64_t cpus = kNoQuota;
  std::ifstream file(membership);
  // A line is "number:controllers:path"; version 2 lists no controllers.
  for (std::string line; std::getline(file, line);) {
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string names =
        "," + line.substr(first + 1, second - first - 1) + ",";
    const bool unified = names == ",,";
    if (!unified && names.find(",cpu,") == std::string::npos) continue;
    const std::string root = unified ? mount : mount + "/cpu";
    std::string path = line.substr(second + 1);
    cpus = std::min(cpus, GroupQuota(root));
    for (; path.starts_with('/'); path.erase(path.rfind('/'))) {
      cpus = std::min(cpus, GroupQuota(root + path));
    }
  }
  return cpus;
}

}  // namespace treadle::cpu

#endif  // TREADLE_BACKENDS_CPU_CGROUP_H_
