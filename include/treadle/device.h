// Devices, their memory, streams and graphs, for programs that have no
// framework.
#ifndef TREADLE_DEVICE_H_
#define TREADLE_DEVICE_H_

#include "treadle/base.h"

#ifdef __cplusplus
extern "C" {
#endif

// "cpu", "cuda" or "ascend"; null for an unknown type.
TREADLE_API const char* treadle_device_type_name(int32_t device_type);

// Loads the back end. Where there is no such device, fails with the reason.
TREADLE_API treadle_status treadle_device_count(int32_t device_type,
                                                int32_t* count);

// Writes the device's name and features into text, cut to fit.
TREADLE_API treadle_status treadle_device_describe(int32_t device_type,
                                                   int32_t index, char* text,
                                                   size_t capacity);

// The memory is aligned to 256 bytes.
TREADLE_API treadle_status treadle_device_allocate(int32_t device_type,
                                                   int32_t index, size_t bytes,
                                                   void** data);
TREADLE_API treadle_status treadle_device_free(int32_t device_type,
                                               int32_t index, void* data);

// Both copies wait for the device's earlier work, and return when done.
TREADLE_API treadle_status treadle_device_upload(int32_t device_type,
                                                 int32_t index, void* device,
                                                 const void* host,
                                                 size_t bytes);
TREADLE_API treadle_status treadle_device_download(int32_t device_type,
                                                   int32_t index, void* host,
                                                   const void* device,
                                                   size_t bytes);

// Waits for all of the device's work.
TREADLE_API treadle_status treadle_device_synchronize(int32_t device_type,
                                                      int32_t index);

// A stream for a context. It is the device's own kind, such as a cudaStream_t,
// and does not wait for the default stream. The CPU's is null.
TREADLE_API treadle_status treadle_stream_create(int32_t device_type,
                                                 int32_t index, void** stream);
// Waits for its work first.
TREADLE_API treadle_status treadle_stream_destroy(int32_t device_type,
                                                  int32_t index, void* stream);
TREADLE_API treadle_status treadle_stream_synchronize(int32_t device_type,
                                                      int32_t index,
                                                      void* stream);

// Between these two, a thread's calls on a created stream are recorded in a
// graph and not run. It must not allocate, upload, download or wait meanwhile.
// Run the calls once beforehand, since a provider's first call may set it up.
// A device other than CUDA answers TREADLE_UNSUPPORTED.
TREADLE_API treadle_status treadle_graph_begin(int32_t device_type,
                                               int32_t index, void* stream);
TREADLE_API treadle_status treadle_graph_end(int32_t device_type, int32_t index,
                                             void* stream, void** graph);
// Queues the recorded calls, on the same tensors and workspaces.
TREADLE_API treadle_status treadle_graph_launch(int32_t device_type,
                                                int32_t index, void* graph,
                                                void* stream);
TREADLE_API treadle_status treadle_graph_destroy(int32_t device_type,
                                                 int32_t index, void* graph);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_DEVICE_H_
