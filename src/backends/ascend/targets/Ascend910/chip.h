// What sets the 910B and the 910C apart.
#ifndef TREADLE_BACKENDS_ASCEND_CHIP_H_
#define TREADLE_BACKENDS_ASCEND_CHIP_H_

#include <string_view>

namespace treadle::ascend {

inline constexpr const char* kTarget = "Ascend910";

// What a kernel may use of a vector core's buffer.
inline constexpr int kVectorBufferBytes = 184 * 1024;

// The part of CANN that holds its operators, installed apart from the toolkit.
inline constexpr const char* kOperatorPackage =
    "Ascend-cann-910b-ops, or Ascend-cann-A3-ops for a 910C";

// Whether CANN 8.5 wants both widths of a weight to fill whole blocks, if its
// codes are int4 or in groups.
inline constexpr bool kCodesNeedWholeBlocks = false;

// CANN quantises up to this many rows to multiply them by codes with no groups.
inline constexpr int kMostRowsMultipliedAsIntegers = 64;

// Why ATB's rotation cannot be used, if it cannot.
inline constexpr const char* kAtbObstacle = nullptr;

// Takes what aclrtGetSocName gives. The first 910 (A, B, ProA and so on, with
// no digit after the letter) is an older generation.
constexpr bool IsOwnSoc(std::string_view soc) {
  return soc.substr(0, 12) == "Ascend910_93" ||
         (soc.substr(0, 10) == "Ascend910B" && soc.size() > 10);
}

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_CHIP_H_
