#include "model.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <numeric>

namespace generate {
namespace {

using treadle::DataType;
using treadle::Tensor;

// These bound the memory of the activations, and that of the attention's scores
// where they are stored.
constexpr int64_t kChunkTokens = 2048;
constexpr int64_t kChunkTokensWithScores = 256;

// A dense view of the same memory.
Tensor View(const Tensor& tensor, std::initializer_list<int64_t> shape) {
  return {tensor.data,
          static_cast<DataType>(tensor.dtype),
          shape,
          {static_cast<treadle::DeviceType>(tensor.device_type),
           tensor.device_index}};
}

bool HasAttention(const Config& config, DataType dtype, Runtime& runtime) {
  const auto token = [&](int64_t heads) {
    return runtime.Allocate(dtype, {1, 1, heads, config.head_size});
  };
  const Tensor query = token(config.heads), key = token(config.kv_heads),
               out = token(config.heads);
  return runtime.Serves(treadle::AttentionArgs{
      .query = &query, .key = &key, .value = &key, .out = &out, .causal = 1});
}

bool CanFuseSteps(const Weights& weights) {
  const auto is_plain = [](const Projection& p) {
    return p.size() == 1 && !p[0].scale;
  };
  return weights.embedding.device_type == TREADLE_DEVICE_CUDA &&
         std::ranges::all_of(weights.layers, [&](const Layer& layer) {
           return is_plain(layer.qkv) && is_plain(layer.output) &&
                  is_plain(layer.gate_up) && is_plain(layer.down) &&
                  !layer.gate_up[0].bias;
         });
}

}  // namespace

Model::Model(const Config& config, const Weights& weights, Runtime& runtime,
             int64_t capacity, const Sampling& sampling)
    : config_(config),
      weights_(weights),
      runtime_(runtime),
      sampling_(sampling),
      capacity_(capacity),
      narrowest_window_(std::ranges::min(config.windows)),
      has_attention_(HasAttention(config, weights.dtype, runtime)),
      fuses_steps_(CanFuseSteps(weights)),
      is_on_npu_(weights.embedding.device_type == TREADLE_DEVICE_ASCEND),
      chunk_tokens_(has_attention_ ? kChunkTokens : kChunkTokensWithScores) {
  const int64_t chunk = std::min(chunk_tokens_, capacity);
  const int64_t query_width = config.heads * config.head_size;
  const int64_t key_width = config.kv_heads * config.head_size;
  const auto matrix = [&](int64_t rows, int64_t columns) {
    return runtime.Allocate(weights.dtype, {rows, columns});
  };
  sequence_ = runtime.Allocate(DataType::kInt32, {capacity});
  counting_ = runtime.Allocate(DataType::kInt32, {capacity});
  token_ = runtime.Allocate(DataType::kInt32, {1});
  position_ = runtime.Allocate(DataType::kInt32, {1});
  rotary_table_ = matrix(capacity, 2 * config.head_size);
  angles_ = matrix(chunk, 2 * config.head_size);
  residual_ = matrix(chunk, config.hidden);
  normal_ = matrix(chunk, config.hidden);
  update_ = matrix(chunk, config.hidden);
  qkv_ = matrix(chunk, query_width + 2 * key_width);
  query_ = matrix(chunk, query_width);
  key_ = matrix(1, key_width);
  attended_ = matrix(chunk, query_width);
  if (!has_attention_) {
    scores_ =
        runtime.Allocate(DataType::kFloat32, {config.heads * chunk, capacity});
    probabilities_ = matrix(config.heads * chunk, capacity);
  }
  gate_up_ = matrix(chunk, 2 * config.intermediate);
  activated_ = matrix(chunk, config.intermediate);
  logits_ = matrix(1, config.vocabulary);
  for (int64_t i = 0; i < config.layers; ++i) {
    caches_.push_back(
        {matrix(capacity, key_width), matrix(capacity, key_width)});
  }

  std::vector<int32_t> counting(capacity);
  std::iota(counting.begin(), counting.end(), 0);
  runtime.Upload(counting.data(), DataType::kInt32, counting_);
  runtime.Copy(counting_.Slice(0, 0, 1), token_);
  runtime.Copy(counting_.Slice(0, 0, 1), position_);
  FillRotaryTable();
  PrepareSampling();
  // The token and its position are on the device, so one graph serves every
  // step.
  step_ = runtime.Record([this] {
    const Chunk step{token_, position_, 0, true};
    Forward(step);
    ChooseToken(step);
  });
}

// A row holds a position's cosines twice, and then its sines twice.
void Model::FillRotaryTable() {
  std::vector<float> table;
  for (int64_t position = 0; position < capacity_; ++position) {
    for (int quarter = 0; quarter < 4; ++quarter) {
      for (const float frequency : config_.frequencies) {
        const float angle = static_cast<float>(position) * frequency;
        table.push_back(quarter < 2 ? std::cos(angle) : std::sin(angle));
      }
    }
  }
  runtime_.Upload(table.data(), DataType::kFloat32, rotary_table_);
}

void Model::PrepareSampling() {
  seed_ = runtime_.Allocate(DataType::kInt64, {1});
  offset_ = runtime_.Allocate(DataType::kInt64, {1});
  offsets_ = runtime_.Allocate(DataType::kInt64, {capacity_});
  std::vector<int64_t> offsets(capacity_);
  std::iota(offsets.begin(), offsets.end(), 0);
  runtime_.Upload(&sampling_.seed, DataType::kInt64, seed_);
  runtime_.Upload(offsets.data(), DataType::kInt64, offsets_);
  SetOffset(0);
}

void Model::SetOffset(int64_t position) {
  if (sampling_.temperature > 0)
    runtime_.Copy(offsets_.Slice(0, position, 1), offset_);
}

void Model::Prefill(const std::vector<int32_t>& prompt) {
  length_ = static_cast<int64_t>(prompt.size());
  runtime_.Upload(prompt.data(), DataType::kInt32,
                  sequence_.Slice(0, 0, length_));
  // causal_softmax has no sliding window. With it, only the tokens within the
  // first window are taken in chunks, and the rest are decoded one by one.
  const int64_t together = config_.prompt_has_windows && !has_attention_
                               ? std::min(length_, narrowest_window_)
                               : length_;
  for (int64_t start = 0; start < together; start += chunk_tokens_) {
    const int64_t size = std::min(chunk_tokens_, together - start);
    const Chunk chunk{sequence_.Slice(0, start, size),
                      counting_.Slice(0, start, size), start, false};
    Forward(chunk);
    if (start + size < length_) continue;
    SetOffset(length_ - 1);
    ChooseToken(chunk);
  }
  for (int64_t position = together; position < length_; ++position) {
    runtime_.Copy(sequence_.Slice(0, position, 1), token_);
    Step(position);
  }
  runtime_.Copy(token_, sequence_.Slice(0, length_++, 1));
}

void Model::Decode() {
  Step(length_ - 1);
  runtime_.Copy(token_, sequence_.Slice(0, length_++, 1));
}

void Model::Step(int64_t position) {
  runtime_.Copy(counting_.Slice(0, position, 1), position_);
  SetOffset(position);
  if (position < narrowest_window_ && !is_on_npu_) {
    step_();
    return;
  }
  // A graph cannot follow a window's address, nor the length that an NPU
  // reads on the host.
  const Chunk step{token_, position_, position, true};
  Forward(step);
  ChooseToken(step);
}

std::vector<int32_t> Model::Sequence() {
  std::vector<int32_t> tokens(length_);
  runtime_.Download(sequence_.Slice(0, 0, length_), tokens.data());
  return tokens;
}

// Leaves the last layer's normalised output in normal_.
void Model::Forward(const Chunk& chunk) {
  const Tensor residual = chunk.Rows(residual_), normal = chunk.Rows(normal_);
  const Tensor angles = chunk.Rows(angles_), update = chunk.Rows(update_);
  const Tensor gate_up = chunk.Rows(gate_up_),
               activated = chunk.Rows(activated_);
  const std::vector<Layer>& layers = weights_.layers;
  runtime_.Run(treadle::EmbeddingArgs{
      .ids = &chunk.positions, .table = &rotary_table_, .out = &angles});
  runtime_.Run(treadle::EmbeddingArgs{
      .ids = &chunk.ids, .table = &weights_.embedding, .out = &residual});
  if (chunk.is_step && fuses_steps_) return RunFusedLayers(chunk);
  runtime_.Run(treadle::RmsNormArgs{.x = &residual,
                                    .weight = &layers[0].attention_norm,
                                    .out = &normal,
                                    .eps = config_.eps,
                                    .round_before_weight = 1});
  for (size_t i = 0; i < layers.size(); ++i) {
    const Layer& layer = layers[i];
    Project(layer.qkv, normal, chunk.Rows(qkv_));
    Attend(chunk, i);
    Project(layer.output, chunk.Rows(attended_), update);
    AddAndNormalise(chunk, layer.mlp_norm);
    Project(layer.gate_up, normal, gate_up);
    runtime_.Run(treadle::SiluAndMulArgs{.x = &gate_up, .out = &activated});
    Project(layer.down, activated, update);
    AddAndNormalise(chunk, i + 1 < layers.size() ? layers[i + 1].attention_norm
                                                 : weights_.final_norm);
  }
}

// On a GPU a step is bound by its number of kernels. So its products take the
// norms, the activation and the residual along.
void Model::RunFusedLayers(const Chunk& chunk) {
  const Tensor residual = chunk.Rows(residual_), normal = chunk.Rows(normal_);
  const Tensor qkv = chunk.Rows(qkv_), activated = chunk.Rows(activated_);
  const auto bias_of =
      [](const Projection& projection) -> const treadle_tensor* {
    return projection[0].bias ? &*projection[0].bias : nullptr;
  };
  const auto add_projection = [&](const Projection& projection,
                                  const Tensor& x) {
    runtime_.Run(treadle::GemmArgs{.a = &x,
                                   .b = &projection[0].weight,
                                   .c = &residual,
                                   .bias = bias_of(projection),
                                   .out = &residual,
                                   .beta = 1,
                                   .trans_b = 1});
  };
  for (size_t i = 0; i < weights_.layers.size(); ++i) {
    const Layer& layer = weights_.layers[i];
    const treadle_tensor *const input = &residual,
                                *const weight = &layer.qkv[0].weight,
                                *const out = &qkv,
                                *const bias = bias_of(layer.qkv);
    runtime_.Run(
        treadle::LinearListArgs{.count = 1,
                                .inputs = &input,
                                .weights = &weight,
                                .outs = &out,
                                .biases = bias != nullptr ? &bias : nullptr,
                                .norm_weight = &layer.attention_norm,
                                .norm_eps = config_.eps});
    Attend(chunk, i);
    add_projection(layer.output, chunk.Rows(attended_));
    const int64_t width = config_.intermediate;
    const Tensor gate = layer.gate_up[0].weight.Slice(0, 0, width),
                 up = layer.gate_up[0].weight.Slice(0, width, width);
    runtime_.Run(treadle::GatedLinearArgs{.x = &residual,
                                          .gate_weight = &gate,
                                          .up_weight = &up,
                                          .out = &activated,
                                          .norm_weight = &layer.mlp_norm,
                                          .norm_eps = config_.eps});
    add_projection(layer.down, activated);
  }
  runtime_.Run(treadle::RmsNormArgs{.x = &residual,
                                    .weight = &weights_.final_norm,
                                    .out = &normal,
                                    .eps = config_.eps,
                                    .round_before_weight = 1});
}

void Model::ChooseToken(const Chunk& chunk) {
  Project(weights_.head, normal_.Slice(0, chunk.size() - 1, 1), logits_);
  if (sampling_.temperature == 0) {
    runtime_.Run(treadle::ArgmaxArgs{.x = &logits_, .out = &token_});
    return;
  }
  const treadle::SampleArgs args{.logits = &logits_,
                                 .seeds = &seed_,
                                 .offsets = &offset_,
                                 .out = &token_,
                                 .temperature = sampling_.temperature,
                                 .top_k = sampling_.top_k,
                                 .top_p = sampling_.top_p,
                                 .min_p = sampling_.min_p};
  if (is_on_npu_) return SampleOnHost(args, chunk.start + chunk.size() - 1);
  runtime_.Run(args);
}

// An NPU has no provider of `sample`.
void Model::SampleOnHost(treadle::SampleArgs args, int64_t position) {
  std::vector<char> bytes(ByteCount(logits_));
  runtime_.Download(logits_, bytes.data());
  int32_t id = 0;
  const Tensor logits(bytes.data(), weights_.dtype, {1, config_.vocabulary});
  const Tensor seed(&sampling_.seed, DataType::kInt64, {1});
  const Tensor offset(&position, DataType::kInt64, {1});
  const Tensor token(&id, DataType::kInt32, {1});
  args.logits = &logits;
  args.seeds = &seed;
  args.offsets = &offset;
  args.out = &token;
  size_t size = 0;
  Check(treadle::WorkspaceSize({}, args, &size));
  std::vector<char> workspace(size);
  treadle::Context context;
  context.workspace = workspace.data();
  context.workspace_size = size;
  Check(treadle::Sample(context, args));
  runtime_.Upload(&id, DataType::kInt32, token_);
}

// From qkv_ to attended_, adding the chunk's keys and values to the cache.
void Model::Attend(const Chunk& chunk, size_t layer_index) {
  const Layer& layer = weights_.layers[layer_index];
  const Cache& cache = caches_[layer_index];
  if (!chunk.is_step) {
    Rotate(chunk, layer, cache.keys.Slice(0, chunk.start, chunk.size()));
    AttendToPrompt(chunk, layer_index);
    return;
  }
  Rotate(chunk, layer, key_);
  const int64_t size = config_.head_size;
  const Tensor query = View(query_, {1, config_.heads, size});
  const Tensor key = View(key_, {1, config_.kv_heads, size});
  const Tensor value = View(QkvPart(chunk, 2), {1, config_.kv_heads, size});
  // The cache is viewed from the window's first token.
  const int64_t first =
      std::max<int64_t>(chunk.start + 1 - config_.windows[layer_index], 0);
  const Tensor keys = Heads(cache.keys.Slice(0, first, capacity_ - first));
  const Tensor values = Heads(cache.values.Slice(0, first, capacity_ - first));
  const Tensor cached =
      first == 0 ? chunk.positions : counting_.Slice(0, chunk.start - first, 1);
  const Tensor out = View(attended_, {1, config_.heads, size});
  const auto count = static_cast<int32_t>(chunk.start - first);
  const Tensor on_host(&count, DataType::kInt32, {1});
  runtime_.Run(treadle::DecodeAttentionArgs{
      .query = &query,
      .key = &key,
      .value = &value,
      .key_cache = &keys,
      .value_cache = &values,
      .lengths = &cached,
      .out = &out,
      .host_lengths = is_on_npu_ ? &on_host : nullptr});
}

void Model::AttendToPrompt(const Chunk& chunk, size_t layer_index) {
  const Cache& cache = caches_[layer_index];
  runtime_.Copy(QkvPart(chunk, 2),
                cache.values.Slice(0, chunk.start, chunk.size()));
  if (!has_attention_) {
    AttendByProducts(chunk, cache);
    return;
  }
  const auto batch = [&](const Tensor& buffer, int64_t tokens) {
    return Heads(buffer.Slice(0, 0, tokens)).Transpose(1, 2);
  };
  const int64_t length = chunk.start + chunk.size();
  const Tensor query = batch(query_, chunk.size()),
               out = batch(attended_, chunk.size());
  const Tensor keys = batch(cache.keys, length),
               values = batch(cache.values, length);
  runtime_.Run(treadle::AttentionArgs{
      .query = &query,
      .key = &keys,
      .value = &values,
      .out = &out,
      .causal = 1,
      .window = config_.prompt_has_windows ? config_.windows[layer_index] : 0});
}

// For a device or a policy with no provider of `attention`.
void Model::AttendByProducts(const Chunk& chunk, const Cache& cache) {
  // As [kv_heads, group, tokens, head_size], a key broadcasts over its queries.
  const int64_t size = config_.head_size, length = chunk.start + chunk.size();
  const auto grouped = [&](const Tensor& buffer, int64_t tokens) {
    const int64_t group = buffer.shape[1] / size / config_.kv_heads;
    return View(buffer, {config_.kv_heads, group, tokens, size})
        .WithStrides({group * size, size, buffer.strides[0], 1});
  };
  const auto square = [&](const Tensor& buffer) {
    return View(buffer, {config_.kv_heads, config_.heads / config_.kv_heads,
                         chunk.size(), length});
  };
  const Tensor query = grouped(query_, chunk.size()),
               out = grouped(attended_, chunk.size());
  const Tensor keys = grouped(cache.keys, length),
               values = grouped(cache.values, length);
  const Tensor scores = square(scores_), probabilities = square(probabilities_);
  runtime_.Run(
      treadle::GemmArgs{.a = &query, .b = &keys, .out = &scores, .trans_b = 1});
  runtime_.Run(treadle::CausalSoftmaxArgs{
      .x = &scores, .out = &probabilities, .scale = 1 / std::sqrt(size)});
  runtime_.Run(
      treadle::GemmArgs{.a = &probabilities, .b = &values, .out = &out});
}

// From qkv_ to query_ and `key_out`.
void Model::Rotate(const Chunk& chunk, const Layer& layer,
                   const Tensor& key_out) {
  const int64_t size = config_.head_size;
  const Tensor angles = View(angles_, {1, chunk.size(), 2 * size});
  const Tensor cos = angles.Slice(2, 0, size),
               sin = angles.Slice(2, size, size);
  const Tensor query = Heads(QkvPart(chunk, 0)), key = Heads(QkvPart(chunk, 1));
  const Tensor new_query = Heads(chunk.Rows(query_)), new_key = Heads(key_out);
  if (config_.has_qk_norm) {
    runtime_.Run(treadle::QkNormRotaryArgs{.query = &query,
                                           .key = &key,
                                           .q_weight = &layer.query_norm,
                                           .k_weight = &layer.key_norm,
                                           .cos = &cos,
                                           .sin = &sin,
                                           .query_out = &new_query,
                                           .key_out = &new_key,
                                           .eps = config_.eps,
                                           .round_before_weight = 1});
  } else {
    runtime_.Run(treadle::ApplyRotaryArgs{.query = &query,
                                          .key = &key,
                                          .cos = &cos,
                                          .sin = &sin,
                                          .query_out = &new_query,
                                          .key_out = &new_key});
  }
}

// residual_ += update_, and normal_ is its norm.
void Model::AddAndNormalise(const Chunk& chunk, const Tensor& weight) {
  const Tensor update = chunk.Rows(update_), residual = chunk.Rows(residual_);
  const Tensor normal = chunk.Rows(normal_);
  runtime_.Run(treadle::AddRmsNormArgs{.x = &update,
                                       .residual = &residual,
                                       .weight = &weight,
                                       .out = &normal,
                                       .residual_out = &residual,
                                       .eps = config_.eps,
                                       .round_before_weight = 1});
}

void Model::Project(const Projection& projection, const Tensor& x,
                    const Tensor& out) {
  int64_t column = 0;
  for (const Linear& linear : projection) {
    const Tensor part = out.Slice(1, column, linear.weight.shape[0]);
    column += linear.weight.shape[0];
    const Tensor* const bias = linear.bias ? &*linear.bias : nullptr;
    if (!linear.scale) {
      runtime_.Run(treadle::LinearArgs{
          .x = &x, .weight = &linear.weight, .bias = bias, .out = &part});
      continue;
    }
    runtime_.Run(treadle::LinearQuantizedArgs{
        .x = &x,
        .weight = &linear.weight,
        .scale = &*linear.scale,
        .zero_point = linear.zero_point ? &*linear.zero_point : nullptr,
        .bias = bias,
        .out = &part,
        .group = linear.group});
  }
}

Tensor Model::Heads(const Tensor& rows) const {
  const int64_t tokens = rows.shape[0], size = config_.head_size;
  return View(rows, {1, rows.shape[1] / size, tokens, size})
      .WithStrides({tokens * rows.strides[0], size, rows.strides[0], 1});
}

Tensor Model::QkvPart(const Chunk& chunk, int part) const {
  const int64_t query_width = query_.shape[1], key_width = key_.shape[1];
  return part == 0 ? chunk.Rows(qkv_).Slice(1, 0, query_width)
                   : chunk.Rows(qkv_).Slice(
                         1, query_width + (part - 1) * key_width, key_width);
}

}  // namespace generate
