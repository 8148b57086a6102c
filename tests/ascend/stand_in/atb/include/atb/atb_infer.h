// The stand-in's version of the part of ATB's interface that Treadle uses.
#ifndef TREADLE_TESTS_ASCEND_STAND_IN_ATB_INCLUDE_ATB_ATB_INFER_H_
#define TREADLE_TESTS_ASCEND_STAND_IN_ATB_INCLUDE_ATB_ATB_INFER_H_

#include <acl/acl.h>

#include <cstdint>
#include <vector>

#pragma GCC visibility push(default)
namespace atb {

struct Tensor {
  struct {
    aclDataType dtype{};
    aclFormat format{};
    struct {
      int64_t dims[8] = {};
      uint64_t dimNum = 0;
    } shape;
  } desc;
  void* deviceData = nullptr;
  uint64_t dataSize = 0;
};

struct VariantPack {
  std::vector<Tensor> inTensors, outTensors;
};

namespace infer {
struct RopeParam {
  int32_t rotaryCoeff = 4;
};
}  // namespace infer

class Context {
 public:
  int SetExecuteStream(aclrtStream stream);

 private:
  friend class Operation;
  aclrtStream stream_ = nullptr;
};

class Operation {
 public:
  explicit Operation(int32_t coefficient) : coefficient_(coefficient) {}
  int Setup(const VariantPack& pack, uint64_t& size, Context* context);
  int Execute(const VariantPack& pack, uint8_t* workspace, uint64_t size,
              Context* context);

 private:
  int32_t coefficient_;
  Context* set_up_with_ = nullptr;
};

int CreateContext(Context** context);
int CreateOperation(const infer::RopeParam& param, Operation** operation);

}  // namespace atb
#pragma GCC visibility pop

#endif  // TREADLE_TESTS_ASCEND_STAND_IN_ATB_INCLUDE_ATB_ATB_INFER_H_
