#include "backends/cpu/onednn/matmul.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>

namespace treadle::cpu::onednn {
namespace {

// oneDNN uses as many threads as OpenMP's setting for the calling thread.
class ScopedThreads {
 public:
  explicit ScopedThreads(int count) { omp_set_num_threads(count); }
  ScopedThreads(const ScopedThreads&) = delete;
  ScopedThreads& operator=(const ScopedThreads&) = delete;
  ~ScopedThreads() { omp_set_num_threads(previous_); }

 private:
  int previous_ = omp_get_max_threads();
};

class Descriptor {
 public:
  explicit Descriptor(const Layout& x) {
    if (x.dtype == dnnl_data_type_undef) return;
    const dnnl_dims_t extents = {x.rows, x.columns};
    const dnnl_dims_t strides = {x.row_stride, x.step};
#if DNNL_VERSION_MAJOR == 2
    failed_ = Dnnl().memory_desc_init_by_strides(&value_, 2, extents, x.dtype,
                                                 strides) != dnnl_success;
#else
    failed_ = Dnnl().memory_desc_create_with_strides(
                  value_.out(), 2, extents, x.dtype, strides) != dnnl_success;
#endif
  }

  bool failed() const { return failed_; }

#if DNNL_VERSION_MAJOR == 2
  const dnnl_memory_desc_t* get() const { return &value_; }

 private:
  dnnl_memory_desc_t value_{};
#else
  const_dnnl_memory_desc_t get() const { return value_.get(); }

 private:
  Owned<dnnl_memory_desc_t, &Api::memory_desc_destroy> value_;
#endif
  bool failed_ = false;
};

bool AppendScaling(dnnl_post_ops_t steps, float alpha, float beta) {
  const Api& api = Dnnl();
#if DNNL_VERSION_MAJOR == 2
  const auto scale = [&] {
    return api.post_ops_append_eltwise(steps, 1, dnnl_eltwise_linear, alpha, 0);
  };
  const auto add = [&] { return api.post_ops_append_sum(steps, beta); };
#else
  const auto scale = [&] {
    return api.post_ops_append_eltwise(steps, dnnl_eltwise_linear, alpha, 0);
  };
  const auto add = [&] {
    return api.post_ops_append_sum(steps, beta, 0, dnnl_data_type_undef);
  };
#endif
  return (alpha == 1 || scale() == dnnl_success) &&
         (beta == 0 || add() == dnnl_success);
}

}  // namespace

std::shared_ptr<const Matmul> Matmul::Find(const MatmulKey& key) {
  struct Cache {
    std::mutex mutex;
    std::array<std::shared_ptr<const Matmul>, 128> entries;  // Newest first.
  };
  static auto* const cache = new Cache;
  auto& entries = cache->entries;
  const std::scoped_lock lock(cache->mutex);
  auto* found = std::find_if(entries.begin(), entries.end() - 1, [&](auto& x) {
    return x == nullptr || x->key_ == key;
  });
  if (*found == nullptr || (*found)->key_ != key) {
    *found = std::make_shared<Matmul>(key);
  }
  std::rotate(entries.begin(), found, found + 1);
  return entries.front();
}

bool Matmul::Describe() {
  const Api& api = Dnnl();
  const Descriptor a(key_.a), b(key_.b), bias(key_.bias), out(key_.out);
  Owned<dnnl_primitive_attr_t, &Api::primitive_attr_destroy> options;
  Owned<dnnl_post_ops_t, &Api::post_ops_destroy> steps;
  if (a.failed() || b.failed() || bias.failed() || out.failed() ||
      api.primitive_attr_create(options.out()) != dnnl_success ||
      api.post_ops_create(steps.out()) != dnnl_success ||
      !AppendScaling(steps.get(), key_.alpha, key_.beta) ||
      api.primitive_attr_set_post_ops(options.get(), steps.get()) !=
          dnnl_success ||
      api.primitive_attr_set_fpmath_mode(
          options.get(), dnnl_fpmath_mode_strict) != dnnl_success ||
      api.primitive_attr_set_scratchpad_mode(
          options.get(), dnnl_scratchpad_mode_user) != dnnl_success) {
    return false;
  }
#if DNNL_VERSION_MAJOR == 2
  dnnl_matmul_desc_t matmul;
  return api.matmul_desc_init(&matmul, a.get(), b.get(), bias.get(),
                              out.get()) == dnnl_success &&
         api.primitive_desc_create(description_.out(), &matmul, options.get(),
                                   api.engine, nullptr) == dnnl_success;
#else
  return api.matmul_primitive_desc_create(
             description_.out(), api.engine, a.get(), b.get(), bias.get(),
             out.get(), options.get()) == dnnl_success;
#endif
}

Matmul::Matmul(const MatmulKey& key) : key_(key) {
  const Api& api = Dnnl();
  const ScopedThreads threads(key.threads);
  const char* name = nullptr;
  if (!Describe()) {
    refusal_ = "oneDNN has no product of these dtypes on this processor";
  } else if (api.primitive_desc_query(
                 description_.get(), dnnl_query_impl_info_str, 0,
                 static_cast<void*>(&name)) != dnnl_success ||
             std::strncmp(name, "ref", 3) == 0) {
    refusal_ = "oneDNN has only a reference implementation of this product";
  } else if (api.primitive_create(primitive_.out(), description_.get()) !=
             dnnl_success) {
    refusal_ = "oneDNN could not build its kernel";
  } else {
    scratchpad_size_ = api.memory_desc_get_size(api.primitive_desc_query_md(
        description_.get(), dnnl_query_scratchpad_md, 0));
  }
}

dnnl_status_t Matmul::Run(const MatmulData& data) const {
  const Api& api = Dnnl();
  const struct {
    int role;
    void* address;
  } operands[] = {
      {DNNL_ARG_SRC, data.a},
      {DNNL_ARG_WEIGHTS, data.b},
      {DNNL_ARG_BIAS, data.bias},
      {DNNL_ARG_DST, data.out},
      {DNNL_ARG_SCRATCHPAD, scratchpad_size_ > 0 ? data.scratchpad : nullptr}};
  Owned<dnnl_memory_t, &Api::memory_destroy> memories[5];
  dnnl_exec_arg_t arguments[5];
  int count = 0;
  for (const auto& [role, address] : operands) {
    if (address == nullptr) continue;
    const dnnl_status_t status =
        api.memory_create(memories[count].out(),
                          api.primitive_desc_query_md(
                              description_.get(), dnnl_query_exec_arg_md, role),
                          api.engine, address);
    if (status != dnnl_success) return status;
    arguments[count] = {role, memories[count].get()};
    ++count;
  }
  const ScopedThreads threads(key_.threads);
  Owned<dnnl_stream_t, &Api::stream_destroy> stream;
  dnnl_status_t status =
      api.stream_create(stream.out(), api.engine, dnnl_stream_default_flags);
  if (status == dnnl_success) {
    status =
        api.primitive_execute(primitive_.get(), stream.get(), count, arguments);
  }
  return status == dnnl_success ? api.stream_wait(stream.get()) : status;
}

}  // namespace treadle::cpu::onednn
