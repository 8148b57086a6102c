// The gated delta rule and the causal convolution, as their providers get them.
#ifndef TREADLE_OPS_LINEAR_ATTENTION_H_
#define TREADLE_OPS_LINEAR_ATTENTION_H_

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "ops/heads.h"
#include "ops/op_list.h"
#include "treadle/ops/linear_attention.h"

namespace treadle {

// The tokens of one sequence, in a row of the batch.
struct SequenceSpan : Span {
  // Of its parts of `most` tokens. One that is out of range has no tokens.
  TREADLE_HOST_DEVICE SequenceSpan Part(int64_t part, int64_t most) const {
    const int64_t first = part < 0 ? end : begin + part * most;
    return {{first, std::min(end, first + most)}, index, batch};
  }

  int64_t index = 0, batch = 0;
};

struct Sequences {
  TREADLE_HOST_DEVICE SequenceSpan operator[](int64_t index) const {
    if (!starts) return {{0, length}, index, index};
    return {PackedSpan(starts, index, length), index, 0};
  }

  // The tokens before the first offset (0), or from the last one on (1).
  TREADLE_HOST_DEVICE Span Outside(int side) const {
    if (!starts) return {};
    if (count == 0) return {0, side == 0 ? length : 0};
    return side == 0 ? Span{0, (*this)[0].begin}
                     : Span{(*this)[count - 1].end, length};
  }

  TREADLE_HOST_DEVICE int64_t tokens() const {
    return starts ? length : count * length;
  }

  int64_t count = 0;
  int64_t length = 0;  // Of a row of the batch.
  Vector starts = {};
};

inline Sequences SequencesOf(const treadle_tensor& x,
                             const treadle_tensor* starts) {
  return {starts != nullptr ? starts->shape[0] - 1 : x.shape[0], x.shape[1],
          VectorOf(starts)};
}

// A state's row is at Offset(sequence, head, row).
struct DeltaRuleInputs {
  static constexpr int kMostWidth = 512;
  static constexpr float kNormEps = 1e-6F;

  TREADLE_HOST_DEVICE int64_t group() const { return heads / key_heads; }

  Device device;
  Sequences sequences;
  int64_t key_heads = 0, heads = 0;
  int key_width = 0, value_width = 0;
  float scale = 1;
  bool normalizes = false;
  Heads query, key, value, log_decay, beta, state;
};

struct DeltaRuleProblem : DeltaRuleInputs {
  static constexpr bool kIsBackward = false;

  Heads out, state_out;
};

struct DeltaRuleBackwardProblem : DeltaRuleInputs {
  static constexpr bool kIsBackward = true;

  Heads grad_out, grad_state_out;
  Heads grad_query, grad_key, grad_value, grad_log_decay, grad_beta, grad_state;
};

template <typename Args>
DeltaRuleInputs DeltaRuleInputsOf(const Args& a) {
  const int64_t width = a.key->shape[3];
  return {DeviceOf(*a.key),
          SequencesOf(*a.key, a.starts),
          a.key->shape[2],
          a.value->shape[2],
          static_cast<int>(width),
          static_cast<int>(a.value->shape[3]),
          static_cast<float>(a.scale != 0 ? a.scale : 1 / std::sqrt(width)),
          a.normalize_qk != 0,
          HeadsOf(a.query),
          HeadsOf(a.key),
          HeadsOf(a.value),
          HeadsOf(a.log_decay, false),
          HeadsOf(a.beta, false),
          HeadsOf(a.state)};
}

inline DeltaRuleProblem Lower(const GatedDeltaRuleArgs& a) {
  return {DeltaRuleInputsOf(a), HeadsOf(a.out), HeadsOf(a.state_out)};
}

inline DeltaRuleBackwardProblem Lower(const GatedDeltaRuleBackwardArgs& a) {
  return {DeltaRuleInputsOf(a),
          HeadsOf(a.grad_out),
          HeadsOf(a.grad_state_out),
          HeadsOf(a.grad_query),
          HeadsOf(a.grad_key),
          HeadsOf(a.grad_value),
          HeadsOf(a.grad_log_decay, false),
          HeadsOf(a.grad_beta, false),
          HeadsOf(a.grad_state)};
}

// Each tensor is one head of channels. A state has its sequence for a batch,
// and a weight has its taps for tokens.
struct ConvolutionInputs {
  static constexpr int kMostTaps = 8;

  Device device;
  Sequences sequences;
  int64_t channels = 0;
  int taps = 1;
  bool has_silu = false;
  Heads x, weight, state;
  Vector bias;
};

struct ConvolutionProblem : ConvolutionInputs {
  static constexpr bool kIsBackward = false;

  Heads out, state_out;
};

struct ConvolutionBackwardProblem : ConvolutionInputs {
  static constexpr bool kIsBackward = true;

  Heads grad_out, grad_state_out, grad_x, grad_weight, grad_state;
  Vector grad_bias;
};

inline Heads ChannelsOf(const treadle_tensor* tensor) {
  const Heads rows = HeadsOf(tensor);
  return {rows, rows.token_stride, rows.head_stride, 0};
}

inline Heads TapsOf(const treadle_tensor* weight) {
  if (weight == nullptr) return {};
  const int64_t step = weight->shape[0] > 1 ? weight->strides[0] : 1;
  return {{weight->data, TypeOf(*weight), step}, 0, VectorOf(weight).step, 0};
}

template <typename Args>
ConvolutionInputs ConvolutionInputsOf(const Args& a) {
  return {DeviceOf(*a.x),   SequencesOf(*a.x, a.starts),
          a.x->shape[2],    static_cast<int>(a.weight->shape[1]),
          a.silu != 0,      ChannelsOf(a.x),
          TapsOf(a.weight), ChannelsOf(a.state),
          VectorOf(a.bias)};
}

inline ConvolutionProblem Lower(const CausalConv1dArgs& a) {
  return {ConvolutionInputsOf(a), ChannelsOf(a.out), ChannelsOf(a.state_out)};
}

inline ConvolutionBackwardProblem Lower(const CausalConv1dBackwardArgs& a) {
  return {ConvolutionInputsOf(a),       ChannelsOf(a.grad_out),
          ChannelsOf(a.grad_state_out), ChannelsOf(a.grad_x),
          TapsOf(a.grad_weight),        ChannelsOf(a.grad_state),
          VectorOf(a.grad_bias)};
}

// An output with rows for each token, which are zeros outside the sequences.
struct TokenOutput : Heads {
  int64_t heads = 1, width = 1;
};

inline std::array<TokenOutput, 1> TokenOutputsOf(const DeltaRuleProblem& p) {
  return {{{p.out, p.heads, p.value_width}}};
}
inline std::array<TokenOutput, 5> TokenOutputsOf(
    const DeltaRuleBackwardProblem& p) {
  return {{{p.grad_query, p.key_heads, p.key_width},
           {p.grad_key, p.key_heads, p.key_width},
           {p.grad_value, p.heads, p.value_width},
           {p.grad_log_decay, p.heads, 1},
           {p.grad_beta, p.heads, 1}}};
}
inline std::array<TokenOutput, 1> TokenOutputsOf(const ConvolutionProblem& p) {
  return {{{p.out, 1, p.channels}}};
}
inline std::array<TokenOutput, 1> TokenOutputsOf(
    const ConvolutionBackwardProblem& p) {
  return {{{p.grad_x, 1, p.channels}}};
}

using DeltaRuleOps = OpList<GatedDeltaRuleArgs, GatedDeltaRuleBackwardArgs>;
using ConvolutionOps = OpList<CausalConv1dArgs, CausalConv1dBackwardArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_LINEAR_ATTENTION_H_
