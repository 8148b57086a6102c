// What the generator writes for each kernel: its variants and their binaries.
#ifndef TREADLE_BACKENDS_COMMON_GENERATED_TABLE_H_
#define TREADLE_BACKENDS_COMMON_GENERATED_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/tensor.h"

namespace treadle::generated {

inline constexpr size_t kMaxTensors = 4;
inline constexpr size_t kMaxParameters = 40;

// A real is passed as f32, and everything else in 64 bits.
enum class Role {
  kPointer,
  kExtent,  // Of the shape that all tensors but the vectors share.
  kStride,  // Of any axis but the last.
  kStep,    // The stride of the last axis.
  kLength,  // Of a vector; 0 if it is absent.
  kReal,
  kFirstProgram,  // The number of this launch's first program.
};

struct Parameter {
  Role role;
  int member;  // Which of the kernel's tensors or reals.
  int axis;
};

struct Variant {
  const char* name;
  DataType dtypes[kMaxTensors];
  int rank;  // It serves lower ranks too.
  int64_t max_width;
  // Every row starts and ends at a multiple of 16 bytes.
  bool is_aligned;
  // A vector may have any stride. Every other last stride is 1.
  bool has_vector_steps;
  int architecture;
  std::span<const Parameter> parameters;
  int64_t (*count_programs)(const int64_t* extents);
  std::string_view image;
  const char* entry;
  int threads;
  int shared_bytes;
  const char* failure;  // Null, or why there is no image.
};

struct TensorMember {
  size_t offset;  // In the operator's arguments.
  bool is_vector;
};

struct Kernel {
  const char* op;
  std::span<const TensorMember> tensors;  // The first gives the shape.
  std::span<const size_t> real_offsets;
  bool is_elementwise;
  std::span<const Variant> variants;  // The first that fits is the best.
};

}  // namespace treadle::generated

#endif  // TREADLE_BACKENDS_COMMON_GENERATED_TABLE_H_
