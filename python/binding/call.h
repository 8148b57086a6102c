// One call of an operator: fills its struct from Python's objects, and runs it.
#ifndef TREADLE_BINDING_CALL_H_
#define TREADLE_BINDING_CALL_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "binding/errors.h"
#include "binding/tensor.h"
#include "treadle/operators.h"
#include "treadle/policy.h"

namespace treadle::python {

inline constexpr size_t kMaxMembers = 31;

// An operator's struct, as a caller from Python gives it.
struct Signature {
  struct Member {
    Argument argument;
    size_t offset;
    int64_t type;
    bool is_optional;
    // Written from end to end, as a cache is not.
    bool is_filled;
  };

  explicit Signature(const char* name);

  const treadle_operator* op;
  const char* name = nullptr;
  size_t args_size = 0;
  size_t length_offset = 0;     // 0 if it has no lists.
  std::vector<Member> members;  // Less the length of the lists.
};

// Allocates nothing, unless a tensor is in a list or is not torch's.
class Call {
 public:
  // `values` has an object for each member. Only a call that will be explained
  // takes outlines.
  Call(const Signature& signature, PyObject* const* values,
       const char* provider, bool takes_outlines);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // Without a stream, takes the current one of the first tensor's framework.
  void Run(std::optional<void*> stream);

  // Returns the operator, the type of device and the reports of the providers.
  nb::object Explain();

 private:
  struct List {
    nb::object objects;  // A tuple, which other threads cannot change.
    bool is_written;
    std::vector<treadle_tensor> views;
    std::vector<const treadle_tensor*> pointers;
  };

  // Spares the call the clearing of the views that it does not use.
  union Slot {
    Slot() {}
    treadle_tensor view;
  };

  template <typename Value>
  void Store(size_t offset, Value value);
  void RequireAllocator(const Argument& output) const;
  const treadle_tensor* TakeTensor(PyObject* object, const Argument& argument,
                                   treadle_tensor* view);
  const treadle_tensor* const* TakeList(PyObject* object,
                                        const Argument& argument);
  bool IsTorch(PyObject* object) const {
    return object != Py_None && torch_ != nullptr && torch_->Owns(object);
  }
  template <typename Visit>
  void ForEachTensor(bool only_written, Visit visit) const;

  void PrepareCpu();
  void* CurrentStream() const;
  void TakeWorkspace(std::optional<void*> stream);
  treadle_status Launch();
  void IncrementVersions() const;

  const Signature& signature_;
  PyObject* const* values_;
  const bool takes_outlines_;
  const Torch* torch_ = Torch::Find();
  treadle_context context_;
  uint64_t args_[kMaxMembers + 1];
  Slot slots_[kMaxMembers];
  std::vector<List> lists_;
  Held held_;
  PyObject* first_ = nullptr;
  int32_t device_type_ = TREADLE_DEVICE_CPU;
  int32_t device_index_ = 0;
  uint64_t largest_ = 0;  // The most elements in a tensor.
};

// Appends (provider, kind, vendor, verdict, reason) to a Python list. A failure
// is left pending, since no exception may cross the C ABI.
void AppendReport(void* list, const treadle_provider_report* report);

}  // namespace treadle::python

#endif  // TREADLE_BINDING_CALL_H_
