// One device's memory and stream. Failures throw std::runtime_error.
#ifndef EXAMPLES_GENERATE_RUNTIME_H_
#define EXAMPLES_GENERATE_RUNTIME_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "treadle/treadle.hpp"

namespace generate {

void Check(const treadle::Status& status);

// Of a dense tensor.
int64_t ByteCount(const treadle::Tensor& tensor);

class Runtime {
 public:
  explicit Runtime(treadle::DeviceType type);

  // The tensor is dense, and lasts as long as the runtime.
  treadle::Tensor Allocate(treadle::DataType dtype,
                           const std::vector<int64_t>& shape);

  // These two wait for the stream. Upload converts between float types.
  void Upload(const void* host, treadle::DataType host_dtype,
              const treadle::Tensor& to);
  void Download(const treadle::Tensor& from, void* host);
  void Synchronize();

  // These two are queued on the stream.
  void Copy(const treadle::Tensor& from, const treadle::Tensor& to);
  template <typename Args>
  void Run(const Args& args) {
    static const treadle_operator* const op =
        treadle_operator_find(treadle::OperatorOf<Args>::kName);
    Call(op, &args);
  }

  // Whether any provider takes this call.
  template <typename Args>
  bool Serves(const Args& args) const {
    size_t size = 0;
    return treadle::WorkspaceSize(context_, args, &size).code() !=
           TREADLE_UNSUPPORTED;
  }

  // Runs `work` once, and returns what repeats it: on a GPU, a CUDA graph.
  std::function<void()> Record(const std::function<void()>& work);

 private:
  std::span<char> NewBlock(int64_t bytes);
  void Call(const treadle_operator* op, const void* args);
  void* GrowWorkspace(size_t size);

  treadle::Device device_;
  treadle::Context context_;
  std::vector<std::shared_ptr<void>> resources_;
  std::span<char> unused_;  // Of the block that small tensors share.
};

}  // namespace generate

#endif  // EXAMPLES_GENERATE_RUNTIME_H_
