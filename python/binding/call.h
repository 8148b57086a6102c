// One call of an operator: fills its struct from Python's objects, and runs it.
#ifndef TREADLE_BINDING_CALL_H_
#define TREADLE_BINDING_CALL_H_

#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <vector>

#include "binding/errors.h"
#include "binding/signature.h"
#include "binding/tensor.h"
#include "treadle/operators.h"
#include "treadle/policy.h"

namespace treadle::python {

// Takes nothing from the heap, unless a tensor is in a list or is not torch's.
class Call {
 public:
  // Allocates the signature's results that are None. With `takes_outlines`, an
  // Outline may stand for a tensor; such a call is explained and never run.
  Call(const Signature& signature, Values* values, bool takes_outlines);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // Without a stream, takes the current one of the first tensor's framework.
  void Run();

  // Raises what Run would raise before it writes.
  void CheckOnly();

  // Returns the operator, the type of device and the reports of the providers.
  nb::object Explain();

  // A tuple of the signature's results.
  nb::object Results() const;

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
  void AllocateResults();
  void RequireAllocator(const Argument& output) const;
  const treadle_tensor* TakeTensor(PyObject* object, const Argument& argument,
                                   bool is_fresh, treadle_tensor* view);
  const treadle_tensor* const* TakeList(PyObject* object,
                                        const Argument& argument);
  bool IsTorch(PyObject* object) const {
    return object != Py_None && torch_ != nullptr && torch_->Owns(object);
  }
  // Leaves out host copies, and if `only_written` the results that were
  // allocated here.
  template <typename Visit>
  void ForEachTensor(bool only_written, Visit visit) const;

  void SetThreadCount();
  void AdviseOutputs() const;
  void* CurrentStream() const;
  void* AllocateWorkspace(size_t size);
  static void* AllocateForCore(void* call, size_t size) noexcept;
  treadle_status Launch();
  void IncrementVersions() const;

  const Signature& signature_;
  Values& values_;
  const bool takes_outlines_;
  const Torch* torch_ = Torch::Find();
  treadle_context context_;
  uint64_t args_[kMaxMembers + 1];
  Slot slots_[kMaxMembers];
  // The results that were allocated here, which nobody else has seen yet.
  uint64_t fresh_members_ = 0;
  nb::object fresh_[kMaxResults];
  std::optional<void*> stream_;
  nb::object workspace_;
  std::exception_ptr workspace_error_;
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
