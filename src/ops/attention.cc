// The C functions of treadle/ops/attention.h.
#include "treadle/ops/attention.h"

#include "ops/check_attention.h"

namespace treadle {

TREADLE_OPERATOR(attention, 15, CheckSequences, TREADLE_ATTENTION_MEMBERS);

TREADLE_OPERATOR(attention_backward, 20, CheckSequencesBackward,
                 TREADLE_ATTENTION_BACKWARD_MEMBERS);

}  // namespace treadle
