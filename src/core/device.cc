// The functions of treadle/device.h, passed on to the back ends.
#include <iterator>
#include <mutex>

#include "core/error.h"
#include "core/registry.h"

namespace treadle {
namespace {

template <typename Body>
treadle_status WithDevice(const char* function, int32_t device_type,
                          int32_t index, Body body) {
  return Guarded([&] {
    TREADLE_RETURN_IF_ERROR(CheckDeviceType(function, device_type));
    Registry& registry = Registry::Get();
    std::unique_lock lock(registry.mutex);
    const Backend& backend = registry.BackendOf(device_type);
    lock.unlock();  // A back end never changes once it has been tried.
    if (!backend.problem.empty())
      return treadle_fail(TREADLE_UNSUPPORTED, "%s", backend.problem.c_str());
    if (index < 0 || index >= backend.device_count) {
      return treadle_fail(TREADLE_INVALID_ARGUMENT,
                          "%s: the %s device's index is %d, expected 0 to %d",
                          function, treadle_device_type_name(device_type),
                          index, backend.device_count - 1);
    }
    return body(backend);
  });
}

// Calls a function that a device without streams lacks, and does not need.
template <typename Member, typename Stream>
treadle_status WithStreams(const char* function, int32_t device_type,
                           int32_t index, Member member, Stream stream) {
  return WithDevice(function, device_type, index, [&](const Backend& backend) {
    return backend.api->*member == nullptr
               ? TREADLE_OK
               : (backend.api->*member)(index, stream);
  });
}

// `handle` is the stream or graph that the function cannot do without.
template <typename Member, typename... Rest>
treadle_status WithGraphs(const char* function, int32_t device_type,
                          int32_t index, Member member, const char* name,
                          void* handle, Rest... rest) {
  return WithDevice(function, device_type, index, [&](const Backend& backend) {
    if (backend.api->*member == nullptr) {
      return treadle_fail(TREADLE_UNSUPPORTED,
                          "%s: Treadle has no graphs on %s", function,
                          treadle_device_type_name(device_type));
    }
    if (handle == nullptr) return FailForNull(function, name);
    return (backend.api->*member)(index, handle, rest...);
  });
}

}  // namespace

treadle_status CheckDeviceType(const char* function, int32_t device_type) {
  if (treadle_device_type_name(device_type) != nullptr) return TREADLE_OK;
  return treadle_fail(
      TREADLE_INVALID_ARGUMENT,
      "%s: the type of device is %d, expected 0 (cpu), 1 (cuda) or 2 (ascend)",
      function, device_type);
}

}  // namespace treadle

using treadle::Backend;
using treadle::FailForNull;
using treadle::WithDevice;
using treadle::WithGraphs;
using treadle::WithStreams;

treadle_status treadle_device_count(int32_t device_type, int32_t* count) {
  if (count == nullptr) return FailForNull(__func__, "count");
  *count = 0;
  return WithDevice(__func__, device_type, 0, [&](const Backend& backend) {
    *count = backend.device_count;
    return TREADLE_OK;
  });
}

treadle_status treadle_device_describe(int32_t device_type, int32_t index,
                                       char* text, size_t capacity) {
  if (text == nullptr) return FailForNull(__func__, "text");
  return WithDevice(__func__, device_type, index, [&](const Backend& backend) {
    return backend.api->describe(index, text, capacity);
  });
}

treadle_status treadle_device_allocate(int32_t device_type, int32_t index,
                                       size_t bytes, void** data) {
  if (data == nullptr) return FailForNull(__func__, "data");
  *data = nullptr;
  return WithDevice(__func__, device_type, index, [&](const Backend& backend) {
    return bytes == 0 ? TREADLE_OK : backend.api->allocate(index, bytes, data);
  });
}

treadle_status treadle_device_free(int32_t device_type, int32_t index,
                                   void* data) {
  return WithDevice(__func__, device_type, index, [&](const Backend& backend) {
    return data == nullptr ? TREADLE_OK : backend.api->release(index, data);
  });
}

treadle_status treadle_device_upload(int32_t device_type, int32_t index,
                                     void* device, const void* host,
                                     size_t bytes) {
  if (bytes > 0 && (device == nullptr || host == nullptr))
    return FailForNull(__func__, "an address");
  return WithDevice(__func__, device_type, index, [&](const Backend& backend) {
    return bytes == 0 ? TREADLE_OK
                      : backend.api->upload(index, device, host, bytes);
  });
}

treadle_status treadle_device_download(int32_t device_type, int32_t index,
                                       void* host, const void* device,
                                       size_t bytes) {
  if (bytes > 0 && (device == nullptr || host == nullptr))
    return FailForNull(__func__, "an address");
  return WithDevice(__func__, device_type, index, [&](const Backend& backend) {
    return bytes == 0 ? TREADLE_OK
                      : backend.api->download(index, host, device, bytes);
  });
}

treadle_status treadle_device_synchronize(int32_t device_type, int32_t index) {
  return WithDevice(__func__, device_type, index, [&](const Backend& backend) {
    return backend.api->synchronize(index);
  });
}

treadle_status treadle_stream_create(int32_t device_type, int32_t index,
                                     void** stream) {
  if (stream == nullptr) return FailForNull(__func__, "stream");
  *stream = nullptr;
  return WithStreams(__func__, device_type, index,
                     &treadle_device_api::create_stream, stream);
}

treadle_status treadle_stream_destroy(int32_t device_type, int32_t index,
                                      void* stream) {
  if (stream == nullptr) return TREADLE_OK;
  const treadle_status earlier_work =
      WithStreams(__func__, device_type, index,
                  &treadle_device_api::synchronize_stream, stream);
  TREADLE_RETURN_IF_ERROR(WithStreams(__func__, device_type, index,
                                      &treadle_device_api::destroy_stream,
                                      stream));
  return earlier_work;
}

treadle_status treadle_stream_synchronize(int32_t device_type, int32_t index,
                                          void* stream) {
  return WithStreams(__func__, device_type, index,
                     &treadle_device_api::synchronize_stream, stream);
}

treadle_status treadle_graph_begin(int32_t device_type, int32_t index,
                                   void* stream) {
  return WithGraphs(__func__, device_type, index,
                    &treadle_device_api::begin_graph, "stream", stream);
}

treadle_status treadle_graph_end(int32_t device_type, int32_t index,
                                 void* stream, void** graph) {
  if (graph == nullptr) return FailForNull(__func__, "graph");
  *graph = nullptr;
  return WithGraphs(__func__, device_type, index,
                    &treadle_device_api::end_graph, "stream", stream, graph);
}

treadle_status treadle_graph_launch(int32_t device_type, int32_t index,
                                    void* graph, void* stream) {
  return WithGraphs(__func__, device_type, index,
                    &treadle_device_api::launch_graph, "graph", graph, stream);
}

treadle_status treadle_graph_destroy(int32_t device_type, int32_t index,
                                     void* graph) {
  if (graph == nullptr) return TREADLE_OK;
  return WithGraphs(__func__, device_type, index,
                    &treadle_device_api::destroy_graph, "graph", graph);
}
