# What the device compiler needs to know of the 950.
set(TREADLE_ASCEND_DEVICE_FLAGS --npu-arch=dav-3510 -DREGISTER_BASE CACHE INTERNAL "")
