// Descriptors and executors: what libnnopbase has.
#include "ascend/stand_in/plan.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace treadle::stand_in {
namespace {

constexpr int kPlainFormat = 2;
constexpr int kInnerError = 561000;
constexpr uintptr_t kAlignment = 32;
constexpr size_t kMostLaunchText = 4096;

// One struct for every kind, so that one table finds every misuse.
struct Object {
  std::string kind;
  View view;
  bool whole_storage = false;
  double number = 0;
  Shape integers;
  std::vector<Handle> members;
  Work work;
  std::vector<Handle> arguments;
  bool repeatable = false;
  int queued_runs = 0;
};

struct Objects {
  std::map<Handle, Object> live;
  uintptr_t next = 0x10000;
  std::string launches;
  int plans = 0;
  int calls_until_failure = 0;
};

Objects& TheObjects() {
  static auto* const objects = new Objects;
  return *objects;
}

Handle Create(const char* kind, Object object) {
  const auto handle = reinterpret_cast<Handle>(TheObjects().next += 16);
  object.kind = kind;
  TheObjects().live.emplace(handle, std::move(object));
  CountLive(kind, 1);
  return handle;
}

Object* Find(Handle handle, const char* kind) {
  const auto found = TheObjects().live.find(handle);
  return found != TheObjects().live.end() && found->second.kind == kind
             ? &found->second
             : nullptr;
}

int Destroy(Handle handle, const char* kind) {
  const auto lock = Lock();
  if (Find(handle, kind) == nullptr) {
    return StandInFault("double free: no live %s to destroy", kind);
  }
  TheObjects().live.erase(handle);
  CountLive(kind, -1);
  return 0;
}

bool IsLive(const Work& work, void* workspace) {
  for (const auto* views : {&work.inputs, &work.outputs}) {
    for (const View& view : *views) {
      if (!StandInRequireLive(view.data, view.span_bytes(),
                              work.name.c_str()) ||
          (view.storage != nullptr &&
           !StandInRequireLive(view.storage, view.storage_bytes,
                               "a declared storage"))) {
        return false;
      }
      if (view.Overlaps(workspace, work.workspace_size)) {
        StandInFault("%s: a tensor lies in the workspace", work.name.c_str());
        return false;
      }
    }
  }
  return work.workspace_size == 0 ||
         StandInRequireLive(workspace, work.workspace_size, "a workspace");
}

}  // namespace

bool MustFail() {
  int& countdown = TheObjects().calls_until_failure;
  if (countdown == 0) return false;
  if (--countdown > 0) return false;
  Fail(kInnerError, "a failure that the test asked for");
  return true;
}

int Launch(Work work, void* workspace, uint64_t size, void* stream,
           const std::function<void()>& done) {
  if (size < work.workspace_size || (size > 0 && workspace == nullptr)) {
    return StandInFault("short workspace for %s", work.name.c_str());
  }
  if (reinterpret_cast<uintptr_t>(workspace) % kAlignment != 0) {
    return StandInFault("misaligned workspace for %s", work.name.c_str());
  }
  if (MustFail()) return kInnerError;
  if (TheObjects().launches.size() < kMostLaunchText) {
    TheObjects().launches += work.name + " ";
  }
  return Enqueue(stream, [work = std::move(work), workspace, done] {
    if (IsLive(work, workspace)) {
      std::fill_n(static_cast<char*>(workspace), work.workspace_size, '\xff');
      work.compute();
    }
    if (done) done();
  });
}

Plan::Plan(const char* function, uint64_t* size, Handle* executor)
    : size_(size), executor_(executor), error_(RequireDevice(function)) {
  work_.name = function;
  work_.name.resize(work_.name.rfind("GetWorkspaceSize"));
}

void Plan::Require(bool condition, const char* expectation) {
  if (condition || error_ != 0) return;
  error_ = StandInFault("%s expects %s", work_.name.c_str(), expectation);
}

View Plan::Take(Handle tensor, bool dense, std::vector<View>* list) {
  const Object* object = Find(tensor, "tensor");
  Require(object != nullptr, "a live tensor");
  if (object == nullptr) return {nullptr, kF32, {1}, {1}};
  Require(object->view.count() > 0, "no empty tensor");
  Require(!dense || object->whole_storage, "a dense and aligned tensor");
  arguments_.push_back(tensor);
  return list->emplace_back(object->view);
}

View Plan::In(Handle tensor) { return Take(tensor, true, &work_.inputs); }
View Plan::Out(Handle tensor) { return Take(tensor, true, &work_.outputs); }
View Plan::StridedIn(Handle tensor) {
  return Take(tensor, false, &work_.inputs);
}
View Plan::StridedOut(Handle tensor) {
  return Take(tensor, false, &work_.outputs);
}

double Plan::Number(Handle scalar) {
  const Object* object = Find(scalar, "scalar");
  Require(object != nullptr, "a live scalar");
  arguments_.push_back(scalar);
  return object != nullptr ? object->number : 0;
}

Shape Plan::Integers(Handle array) {
  const Object* object = Find(array, "array");
  Require(object != nullptr, "a live array");
  arguments_.push_back(array);
  return object != nullptr ? object->integers : Shape{};
}

std::vector<Handle> Plan::Members(Handle list) {
  const Object* object = Find(list, "list");
  Require(object != nullptr, "a live list");
  arguments_.push_back(list);
  return object != nullptr ? object->members : std::vector<Handle>{nullptr};
}

int Plan::Finish(std::function<void()> compute) {
  for (const View& output : work_.outputs) {
    for (const auto* views : {&work_.inputs, &work_.outputs}) {
      for (const View& other : *views) {
        Require(&other == &output || !output.is_dense() || !other.is_dense() ||
                    !output.Overlaps(other.data, other.span_bytes()),
                "outputs that overlap nothing");
      }
    }
  }
  ++TheObjects().plans;
  if (error_ != 0) return error_;
  if (const char* code = std::getenv("STAND_IN_PLAN_ERROR")) {
    return Fail(static_cast<int>(std::strtol(code, nullptr, 10)),
                "a failure that the test asked for");
  }
  if (MustFail()) return kInnerError;
  // Sizes vary, and an operator with no input asks for none.
  work_.workspace_size =
      work_.inputs.empty() ? 0 : 1000 + work_.outputs[0].count() % 4096;
  work_.compute = std::move(compute);
  *size_ = work_.workspace_size;
  Object executor;
  executor.work = std::move(work_);
  executor.arguments = arguments_;
  *executor_ = Create("executor", std::move(executor));
  return 0;
}

int RunExecutor(const char* name, void* workspace, uint64_t size,
                Handle executor, void* stream) {
  const auto lock = Lock();
  Object* object = Find(executor, "executor");
  if (object == nullptr) {
    return StandInFault("%s: the executor is run twice, or was destroyed",
                        name);
  }
  int result = 0;
  if (object->work.name != name) {
    result = StandInFault("%s: the executor is another operator's", name);
  } else if (!std::ranges::all_of(object->arguments, [](Handle argument) {
               return TheObjects().live.contains(argument);
             })) {
    result =
        StandInFault("%s: an argument was destroyed before the launch", name);
  } else {
    result = Launch(object->work, workspace, size, stream, [executor] {
      if (Object* alive = Find(executor, "executor")) --alive->queued_runs;
    });
  }
  if (result == 0) ++object->queued_runs;
  if (!object->repeatable) Destroy(executor, "executor");
  return result;
}

STAND_IN_API int aclSetAclOpExecutorRepeatable(Handle executor) {
  const auto lock = Lock();
  Object* object = Find(executor, "executor");
  if (object == nullptr) return StandInFault("no live executor to repeat");
  object->repeatable = true;
  return 0;
}

STAND_IN_API int aclDestroyAclOpExecutor(Handle executor) {
  const auto lock = Lock();
  const Object* object = Find(executor, "executor");
  if (object != nullptr && (!object->repeatable || object->queued_runs > 0)) {
    StandInFault(
        "an executor is destroyed early: it is not repeatable, or has "
        "yet to run");
  }
  return Destroy(executor, "executor");
}

STAND_IN_API Handle aclCreateTensor(const int64_t* shape, uint64_t rank,
                                    int type, const int64_t* strides,
                                    int64_t offset, int format,
                                    const int64_t* storage_shape,
                                    uint64_t storage_rank, void* storage) {
  const auto lock = Lock();
  const Shape storage_extents(storage_shape, storage_shape + storage_rank);
  Object tensor;
  View& view = tensor.view;
  view = {static_cast<char*>(storage) + offset * BytesOf(type),
          type,
          Shape(shape, shape + rank),
          Shape(strides, strides + rank),
          static_cast<char*>(storage),
          CountOf(storage_extents) * BytesOf(type)};
  tensor.whole_storage =
      offset == 0 && view.is_dense() && storage_extents == view.shape;
  if (rank < 1 || rank > 8 || BytesOf(type) == 0 || format != kPlainFormat ||
      storage == nullptr ||
      reinterpret_cast<uintptr_t>(storage) % kAlignment != 0 || offset < 0 ||
      std::ranges::min(view.strides) < 0 ||
      static_cast<int64_t>(view.span_bytes()) >
          (CountOf(storage_extents) - offset) * BytesOf(type)) {
    StandInFault(
        "aclCreateTensor expects a plain view inside an aligned storage");
  }
  return Create("tensor", std::move(tensor));
}

STAND_IN_API Handle aclCreateScalar(void* value, int type) {
  const auto lock = Lock();
  Object scalar;
  scalar.number = View{static_cast<char*>(value), type, {1}, {1}}.Load()[0];
  return Create("scalar", std::move(scalar));
}

STAND_IN_API Handle aclCreateIntArray(const int64_t* values, uint64_t count) {
  const auto lock = Lock();
  Object array;
  array.integers.assign(values, values + count);
  return Create("array", std::move(array));
}

STAND_IN_API Handle aclCreateTensorList(const Handle* tensors, uint64_t count) {
  const auto lock = Lock();
  Object list;
  list.members.assign(tensors, tensors + count);
  return Create("list", std::move(list));
}

STAND_IN_API int aclDestroyTensorList(Handle list) {
  const auto lock = Lock();
  if (const Object* object = Find(list, "list")) {
    for (const Handle member : object->members) Destroy(member, "tensor");
  }
  return Destroy(list, "list");
}

STAND_IN_API int aclDestroyTensor(Handle tensor) {
  return Destroy(tensor, "tensor");
}
STAND_IN_API int aclDestroyScalar(Handle scalar) {
  return Destroy(scalar, "scalar");
}
STAND_IN_API int aclDestroyIntArray(Handle array) {
  return Destroy(array, "array");
}

STAND_IN_API const char* StandInTakeLaunches() {
  const auto lock = Lock();
  thread_local std::string taken;
  taken = std::exchange(TheObjects().launches, "");
  return taken.c_str();
}

STAND_IN_API int StandInTakePlans() {
  const auto lock = Lock();
  return std::exchange(TheObjects().plans, 0);
}

STAND_IN_API int StandInFailCall(int countdown) {
  const auto lock = Lock();
  return std::exchange(TheObjects().calls_until_failure, countdown);
}

}  // namespace treadle::stand_in
