find_package(CUDAToolkit 12.4 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc native/*.cu cublas/*.cc)
treadle_add_backend(cuda ${sources} ${TREADLE_COMPOSITE_SOURCES})

# The runtime is static, and it and cuBLAS load the driver only when used, so
# the module loads on a machine that has neither.
target_link_libraries(treadle_cuda PRIVATE CUDA::cudart_static)
target_compile_options(treadle_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${TREADLE_WERROR}>>:-Werror=all-warnings>")
