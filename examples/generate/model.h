// Decoding of one sequence, with a KV cache.
#ifndef EXAMPLES_GENERATE_MODEL_H_
#define EXAMPLES_GENERATE_MODEL_H_

#include <cstdint>
#include <functional>
#include <vector>

#include "config.h"
#include "runtime.h"
#include "weights.h"

namespace generate {

// The options of treadle_sample. A temperature of 0 is greedy.
struct Sampling {
  double temperature = 0;
  int64_t top_k = 0;
  double top_p = 1, min_p = 0;
  int64_t seed = 0;
};

class Model {
 public:
  // The sequence may grow to `capacity` tokens. The arguments must outlast the
  // model.
  Model(const Config& config, const Weights& weights, Runtime& runtime,
        int64_t capacity, const Sampling& sampling);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  // Each of these adds one token to the sequence, and returns when the work is
  // queued. Prefill starts the sequence anew.
  void Prefill(const std::vector<int32_t>& prompt);
  void Decode();

  std::vector<int32_t> Sequence();

 private:
  using Tensor = treadle::Tensor;

  // The tokens of a chunk go through the layers together.
  struct Chunk {
    Tensor ids, positions;
    // The first position. It is 0 in the recorded step, which serves them all.
    int64_t start;
    bool is_step;
    int64_t size() const { return ids.shape[0]; }
    Tensor Rows(const Tensor& buffer) const {
      return buffer.Slice(0, 0, size());
    }
  };
  struct Cache {
    Tensor keys, values;  // [capacity, kv_heads * head_size].
  };

  void FillRotaryTable();
  void PrepareSampling();
  // A draw's offset is the position of the token before it.
  void SetOffset(int64_t position);
  void Forward(const Chunk& chunk);
  void RunFusedLayers(const Chunk& chunk);
  void ChooseToken(const Chunk& chunk);
  void SampleOnHost(treadle::SampleArgs args, int64_t position);
  // Runs token_ at this position, and leaves the next token there.
  void Step(int64_t position);
  void Attend(const Chunk& chunk, size_t layer_index);
  void AttendToPrompt(const Chunk& chunk, size_t layer_index);
  void AttendByProducts(const Chunk& chunk, const Cache& cache);
  void Rotate(const Chunk& chunk, const Layer& layer, const Tensor& key_out);
  void AddAndNormalise(const Chunk& chunk, const Tensor& weight);
  void Project(const Projection& projection, const Tensor& x,
               const Tensor& out);
  // Views [tokens, heads * head_size] as [1, heads, tokens, head_size].
  Tensor Heads(const Tensor& rows) const;
  // The query, key or value columns of the chunk: `part` is 0, 1 or 2.
  Tensor QkvPart(const Chunk& chunk, int part) const;

  const Config& config_;
  const Weights& weights_;
  Runtime& runtime_;
  Sampling sampling_;
  int64_t capacity_;
  int64_t narrowest_window_;
  bool has_attention_;
  bool fuses_steps_;
  bool is_on_npu_;
  int64_t chunk_tokens_;
  int64_t length_ = 0;

  Tensor sequence_, counting_;  // The tokens so far; 0, 1, 2, ...
  Tensor token_, position_;     // What the next step reads.
  Tensor seed_, offset_, offsets_;
  Tensor rotary_table_, angles_;
  Tensor residual_, normal_, update_, qkv_, query_, key_, attended_;
  Tensor gate_up_, activated_, logits_;
  Tensor scores_, probabilities_;  // Only for AttendByProducts.
  std::vector<Cache> caches_;
  std::function<void()> step_;
};

}  // namespace generate

#endif  // EXAMPLES_GENERATE_MODEL_H_
