#include "backends/cpu/native/experts.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

const IsaRegistration<ExpertsProvider<ExpertSteps, Provider>, ExpertsOps>
    kExperts;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
