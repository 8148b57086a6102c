// Devices and their memory, for programs that have no framework.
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

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_DEVICE_H_
