#include "layouts.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

namespace generate {
namespace {

using enum treadle::DataType;
using Shape = std::vector<int64_t>;

// The nibble of an AWQ word that holds each of its columns.
constexpr int kAwqNibbles[] = {0, 4, 1, 5, 2, 6, 3, 7};

// How many parts of this size cover the extent. A size of 0 is the whole.
int64_t Parts(int64_t extent, int64_t size) {
  return size == 0 ? 1 : (extent + size - 1) / size;
}

// At a row-major index.
template <typename T>
T At(const StoredTensor& tensor, int64_t index) {
  T value;
  std::memcpy(&value, tensor.bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

// A new matrix of value_at(row, column), whose type has the size of `dtype`.
template <typename ValueAt>
StoredTensor Matrix(treadle::DataType dtype, int64_t rows, int64_t columns,
                    const ValueAt& value_at) {
  using T = decltype(value_at(0, 0));
  const auto values = std::make_shared<std::vector<T>>(rows * columns);
  // Most are transposes, which a band of rows at a time keeps in the cache.
  constexpr int64_t kBand = 16;
  for (int64_t first = 0; first < rows; first += kBand) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = first; row < std::min(first + kBand, rows); ++row)
        (*values)[row * columns + column] = value_at(row, column);
    }
  }
  return {dtype,
          {rows, columns},
          {reinterpret_cast<const char*>(values->data()),
           values->size() * sizeof(T)},
          values};
}

// One quantised layer, of n outputs and k inputs.
class LayerReader {
 public:
  LayerReader(Checkpoint& checkpoint, const std::string& layer, int64_t n,
              int64_t k)
      : checkpoint_(checkpoint), prefix_(layer + "."), n_(n), k_(k) {}

  StoredWeight Read(const Quantization& quantization) {
    const Layout layout = quantization.layout;
    if (layout == Layout::kCompressedTensors || layout == Layout::kFp8) {
      ReadByOutputs(quantization.schemes);
    } else {
      ReadByInputs(quantization.schemes, layout);
    }
    weight_.group = scheme_.group;
    // Kernels are faster without them.
    if (weight_.zero_point && IsAllZero(*weight_.zero_point))
      weight_.zero_point.reset();
    return std::move(weight_);
  }

 private:
  // compressed-tensors and fp8, whose tensors have a row for each output.
  void ReadByOutputs(const std::vector<Scheme>& schemes) {
    const bool is_packed = Has("weight_packed");
    const std::string scale_name =
        Has("weight_scale_inv") ? "weight_scale_inv" : "weight_scale";
    const StoredTensor codes = is_packed
                                   ? Take("weight_packed", {kInt32})
                                   : Take("weight", {kInt8, kFloat8E4M3FN});
    if (!is_packed) RequireShape(prefix_ + "weight", codes, {n_, k_});
    const StoredTensor scale = Take(scale_name, kFloatTypes);
    Choose(schemes, codes, scale, [&](const Scheme& s) {
      return s.is_float == (codes.dtype == kFloat8E4M3FN) &&
             (!is_packed || codes.shape == Shape{n_, Parts(k_, 32 / s.bits)}) &&
             IsTable(scale, s) && (s.is_symmetric || Has("weight_zero_point"));
    });
    weight_.values = codes;
    if (is_packed) {
      weight_.values = Codes([&](int64_t row, int64_t word) {
        return At<uint32_t>(codes, row * codes.shape[1] + word);
      });
    }
    weight_.scale = Scales(scale, Groups(), 1);
    if (!scheme_.is_symmetric) ReadCompressedZeroPoints(scale);
    if (Has("weight_shape")) {
      const StoredTensor shape = Take("weight_shape", {kInt64, kInt32});
      if (Integers(shape) != Shape{n_, k_})
        Fail("weight_shape is not " + Describe({n_, k_}));
    }
    RequireGroupsInTurn("weight_g_idx");
    // Activations are not quantised here, and a symmetric scheme's zero points
    // mean nothing.
    for (const char* unused : {"input_scale", "input_zero_point",
                               "activation_scale", "weight_zero_point"})
      checkpoint_.Drop(prefix_ + unused);
  }

  void ReadCompressedZeroPoints(const StoredTensor& scale) {
    const std::string name = "weight_zero_point";
    const StoredTensor zeros = Take(name, {kInt8, kInt32});
    const int64_t per_word = 32 / scheme_.bits;
    const bool is_packed = zeros.dtype == kInt32;
    RequireShape(
        prefix_ + name, zeros,
        is_packed ? Shape{Parts(Parts(n_, scheme_.height), per_word), Groups()}
                  : scale.shape);
    weight_.zero_point =
        Matrix(kInt8, n_, Groups(), [&](int64_t row, int64_t group) {
          const int64_t own = TableRow(row);
          return is_packed
                     ? Signed(At<uint32_t>(zeros,
                                           own / per_word * Groups() + group),
                              own % per_word)
                     : At<int8_t>(zeros, own * Groups() + group);
        });
    const auto is_int4 = [](char zero) {
      return static_cast<uint8_t>(zero + 8) < 16;
    };
    if (scheme_.bits == 4 &&
        !std::ranges::all_of(weight_.zero_point->bytes, is_int4))
      Fail(name + " has a value outside int4");
  }

  // GPTQ and AWQ, whose tensors have a column for each output.
  void ReadByInputs(const std::vector<Scheme>& schemes, Layout layout) {
    const bool is_awq = layout == Layout::kAwq;
    const StoredTensor codes = Take("qweight", {kInt32});
    const StoredTensor scale = Take("scales", kFloatTypes);
    Choose(schemes, codes, scale, [&](const Scheme& s) {
      return scale.shape == Shape{Parts(k_, s.group), n_} &&
             codes.shape == (is_awq ? Shape{k_, Parts(n_, 8)}
                                    : Shape{Parts(k_, 32 / s.bits), n_});
    });
    const int64_t per_word = 32 / scheme_.bits, words = Parts(n_, per_word);
    const StoredTensor zeros =
        checkpoint_.Take(prefix_ + "qzeros", {Groups(), words}, {kInt32});
    weight_.values = Codes([&](int64_t row, int64_t word) {
      if (!is_awq) return At<uint32_t>(codes, word * n_ + row);
      uint32_t nibbles = 0;
      for (int64_t i = 0; i < 8; ++i) {
        const auto across =
            At<uint32_t>(codes, (8 * word + i) * words + row / 8);
        nibbles |= (across >> 4 * kAwqNibbles[row % 8] & 15) << 4 * i;
      }
      return nibbles;
    });
    weight_.scale = Scales(scale, 1, n_);
    // GPTQModel subtracts these from whole words, so a zero of 0 has borrowed
    // from its neighbour.
    const uint32_t ones = scheme_.bits == 4 ? 0x11111111 : 0x01010101;
    weight_.zero_point =
        Matrix(kInt8, n_, Groups(), [&](int64_t row, int64_t group) {
          const auto word = At<uint32_t>(zeros, group * words + row / per_word);
          return Signed(layout == Layout::kGptq ? word + ones : word,
                        is_awq ? kAwqNibbles[row % 8] : row % per_word);
        });
    RequireGroupsInTurn("g_idx");
  }

  // Sets scheme_ to the one that fits the layer's tensors.
  template <typename Fits>
  void Choose(const std::vector<Scheme>& schemes, const StoredTensor& codes,
              const StoredTensor& scale, const Fits& fits) {
    const auto cell = [&](const Scheme& s) {
      return std::pair(s.height < n_ ? s.height : 0,
                       s.group < k_ ? s.group : 0);
    };
    bool found = false;
    for (const Scheme& scheme : schemes) {
      if (!fits(scheme)) continue;
      if (found && cell(scheme) != cell(scheme_))
        Fail("scales fit two schemes of quantization_config");
      if (!found || !scheme.is_symmetric) scheme_ = scheme;
      found = true;
    }
    if (found) return;
    Fail("codes of shape " + Describe(codes.shape) + " and scales of shape " +
         Describe(scale.shape) +
         " fit no scheme of quantization_config for a weight of " +
         Describe({n_, k_}) + ", or lack their zero points");
  }

  // One value, or one for each row, may be stored without its axes of 1.
  bool IsTable(const StoredTensor& table, const Scheme& s) const {
    const int64_t rows = Parts(n_, s.height), groups = Parts(k_, s.group);
    return table.shape == Shape{rows, groups} ||
           (groups == 1 &&
            (table.shape == Shape{rows} || (rows == 1 && table.shape.empty())));
  }

  // word_at(row, i) gives the i-th word of a row's unsigned codes.
  template <typename WordAt>
  StoredTensor Codes(const WordAt& word_at) const {
    if (scheme_.bits == 8) {
      return Matrix(kInt8, n_, k_, [&](int64_t row, int64_t column) {
        return Signed(word_at(row, column / 4), column % 4);
      });
    }
    if (k_ % 8 != 0)
      Fail("int4 codes need a multiple of 8 inputs, not " + std::to_string(k_));
    return Matrix(kInt32, n_, k_ / 8, word_at);
  }

  StoredTensor Scales(const StoredTensor& table, int64_t row_stride,
                      int64_t group_stride) const {
    const auto of_type = [&]<typename T>(T) {
      return Matrix(table.dtype, n_, Groups(), [&](int64_t row, int64_t group) {
        return At<T>(table, TableRow(row) * row_stride + group * group_stride);
      });
    };
    return table.dtype == kFloat32 ? of_type(uint32_t{}) : of_type(uint16_t{});
  }

  void RequireGroupsInTurn(const std::string& name) {
    if (!Has(name) && !(scheme_.has_order && Groups() > 1)) return;
    const Shape groups =
        Integers(checkpoint_.Take(prefix_ + name, {k_}, {kInt32, kInt64}));
    // compressed-tensors saves -1 where it has found no order.
    if (name == "weight_g_idx" && groups == Shape(k_, -1)) return;
    for (int64_t i = 0; i < k_; ++i) {
      if (groups[i] != (scheme_.group == 0 ? 0 : i / scheme_.group))
        Fail(name + " reorders the inputs (act-order), which is not supported");
    }
  }

  static Shape Integers(const StoredTensor& tensor) {
    Shape values(tensor.bytes.size() / SizeOf(tensor.dtype));
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = tensor.dtype == kInt32 ? At<int32_t>(tensor, i)
                                         : At<int64_t>(tensor, i);
    }
    return values;
  }

  // The code at this place of a word, where half its range was added to it.
  int8_t Signed(uint32_t word, int64_t place) const {
    const uint32_t range = 1U << scheme_.bits;
    return static_cast<int8_t>((word >> place * scheme_.bits) % range -
                               range / 2);
  }

  int64_t Groups() const { return Parts(k_, scheme_.group); }
  int64_t TableRow(int64_t row) const {
    return scheme_.height == 0 ? 0 : row / scheme_.height;
  }
  bool Has(const std::string& name) const {
    return checkpoint_.Has(prefix_ + name);
  }
  StoredTensor Take(const std::string& name, const Dtypes& dtypes) {
    return checkpoint_.TakeAnyShape(prefix_ + name, dtypes);
  }
  [[noreturn]] void Fail(const std::string& problem) const {
    throw std::runtime_error(prefix_.substr(0, prefix_.size() - 1) + ": " +
                             problem);
  }

  Checkpoint& checkpoint_;
  std::string prefix_;
  int64_t n_, k_;
  Scheme scheme_;
  StoredWeight weight_{};
};

bool IsQuantized(const Checkpoint& checkpoint, const std::string& layer) {
  return std::ranges::any_of(
      std::vector{".qweight", ".weight_packed", ".weight_scale",
                  ".weight_scale_inv"},
      [&](const char* name) { return checkpoint.Has(layer + name); });
}

}  // namespace

bool HasWeight(const Checkpoint& checkpoint, const std::string& layer) {
  return checkpoint.Has(layer + ".weight") || IsQuantized(checkpoint, layer);
}

StoredWeight TakeWeight(Checkpoint& checkpoint, const std::string& layer,
                        int64_t outputs, int64_t inputs) {
  const std::optional<Quantization>& quantization =
      checkpoint.config().quantization;
  if (!IsQuantized(checkpoint, layer))
    return {checkpoint.Take(layer + ".weight", {outputs, inputs})};
  if (!quantization) {
    throw std::runtime_error(
        layer +
        " is quantised, but config.json has no quantization_config; copy any "
        "quantize_config.json there, with its quant_method");
  }
  return LayerReader(checkpoint, layer, outputs, inputs).Read(*quantization);
}

}  // namespace generate
