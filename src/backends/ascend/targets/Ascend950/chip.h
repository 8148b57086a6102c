// What sets the 950 apart.
#ifndef TREADLE_BACKENDS_ASCEND_CHIP_H_
#define TREADLE_BACKENDS_ASCEND_CHIP_H_

#include <string_view>

namespace treadle::ascend {

inline constexpr const char* kTarget = "Ascend950";

// What a kernel may use of a vector core's buffer.
inline constexpr int kVectorBufferBytes = 248 * 1024;

// The part of CANN that holds its operators, installed apart from the toolkit.
inline constexpr const char* kOperatorPackage = "Ascend-cann-950-ops";

// Whether CANN 8.5 wants both widths of a weight to fill whole blocks, if its
// codes are int4 or in groups.
inline constexpr bool kCodesNeedWholeBlocks = true;

// CANN quantises up to this many rows to multiply them by codes with no groups.
inline constexpr int kMostRowsMultipliedAsIntegers = 0;

// Why ATB's rotation cannot be used, if it cannot.
inline constexpr const char* kAtbObstacle =
    "on the 950, ATB sets up its rotation with a copy that is out of the "
    "stream's order";

// Takes what aclrtGetSocName gives.
constexpr bool IsOwnSoc(std::string_view soc) {
  return soc.substr(0, 9) == "Ascend950";
}

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_CHIP_H_
