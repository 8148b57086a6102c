// The C functions of treadle/ops/attention.h.
#include "treadle/ops/attention.h"

#include "ops/check_attention.h"

namespace treadle {
namespace {

template <typename Args>
bool CheckHostStarts(Checker& c, const Args& a) {
  return CheckOffsets(c, "host_query_starts", a.host_query_starts,
                      a.query->shape[0]) &&
         CheckOffsets(c, "host_key_starts", a.host_key_starts, a.key->shape[0]);
}

bool CheckForward(Checker& c, const AttentionArgs& a) {
  return CheckSequences(c, a) && CheckHostStarts(c, a);
}

bool CheckBackward(Checker& c, const AttentionBackwardArgs& a) {
  return CheckSequencesBackward(c, a) && CheckHostStarts(c, a);
}

}  // namespace

TREADLE_OPERATOR(attention, 15, CheckForward, TREADLE_ATTENTION_MEMBERS,
                 INPUT(host_query_starts).HostCopyOf("query_starts"),
                 INPUT(host_key_starts).HostCopyOf("key_starts"));

TREADLE_OPERATOR(attention_backward, 20, CheckBackward,
                 TREADLE_ATTENTION_BACKWARD_MEMBERS,
                 INPUT(host_query_starts).HostCopyOf("query_starts"),
                 INPUT(host_key_starts).HostCopyOf("key_starts"));

}  // namespace treadle
