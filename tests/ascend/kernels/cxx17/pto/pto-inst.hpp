// Just enough declarations to parse the kernels as C++17, which the device
// compiler uses and the simulator cannot. Nothing is built from them.
#ifndef TREADLE_TESTS_ASCEND_KERNELS_CXX17_PTO_PTO_INST_HPP_
#define TREADLE_TESTS_ASCEND_KERNELS_CXX17_PTO_PTO_INST_HPP_

#define AICORE
#define __global__
#define __gm__
#define TREADLE_LAUNCH(kernel, cores, stream, args) \
  static_cast<void>(stream), kernel(args)

struct half {
  int16_t bits;
};
struct bfloat16_t {
  int16_t bits;
};
enum pipe_t { PIPE_S, PIPE_V, PIPE_MTE2, PIPE_MTE3 };
enum event_t : int {};

AICORE void set_flag(pipe_t, pipe_t, event_t),
    wait_flag(pipe_t, pipe_t, event_t);
AICORE int64_t get_block_idx(), get_subblockdim(), get_subblockid();
#ifndef PTO_NPU_ARCH_A5
AICORE void pipe_barrier(pipe_t), set_atomic_none(), set_mask_norm(),
    set_vector_mask(uint64_t, uint64_t);
#endif

namespace pto {

constexpr int DYNAMIC = -1;
enum class TileType { Vec };
enum class BLayout { RowMajor, ColMajor };
enum class RoundMode { CAST_NONE, CAST_RINT };
enum class SaturationMode { OFF };

template <TileType, typename T, int, int, BLayout, int, int>
struct Tile {
  using DType = T;
  AICORE Tile(unsigned, unsigned);
  AICORE void SetValue(uint32_t, T);
};
template <int...>
struct Shape {
  AICORE Shape(int64_t, int64_t);
};
template <int...>
struct Stride {
  AICORE explicit Stride(int64_t);
};
template <typename T, typename Extents, typename Strides>
struct GlobalTensor {
  AICORE GlobalTensor(T*, const Extents&, const Strides&);
};

struct Instruction {
  template <typename... Operands>
  AICORE void operator()(const Operands&...) const {}
};
constexpr Instruction TASSIGN, TLOAD, TSTORE, TEXPANDS, TCVT, TGATHER, TABS,
    TEXP, TSQRT, TADD, TSUB, TMUL, TDIV, TMAX, TADDS, TMULS, TMAXS, TMINS,
    TROWSUM, TROWMAX, TROWEXPANDMUL, TROWEXPANDSUB, TCOLEXPANDMUL;

}  // namespace pto

#endif  // TREADLE_TESTS_ASCEND_KERNELS_CXX17_PTO_PTO_INST_HPP_
