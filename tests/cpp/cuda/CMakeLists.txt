find_package(CUDAToolkit REQUIRED)

add_executable(treadle_cuda_neighbours_test neighbours_test.cu)
target_link_libraries(treadle_cuda_neighbours_test PRIVATE treadle treadle_internal)
foreach(mode default off early)
  add_test(NAME cuda.neighbours.${mode} COMMAND treadle_cuda_neighbours_test ${mode})
  string(REPLACE default "" value ${mode})
  set_tests_properties(cuda.neighbours.${mode} PROPERTIES
    ENVIRONMENT TREADLE_CUDA_OVERLAP=${value} SKIP_RETURN_CODE 77 RUN_SERIAL ON)
endforeach()

add_executable(treadle_cuda_float8_test float8_test.cu)
target_link_libraries(treadle_cuda_float8_test PRIVATE treadle treadle_internal)
target_compile_options(treadle_cuda_float8_test PRIVATE --expt-relaxed-constexpr)
add_test(NAME cuda.float8 COMMAND treadle_cuda_float8_test)

add_executable(treadle_cuda_stand_in_test stand_in_test.cu $<TARGET_OBJECTS:treadle_cuda>)
target_link_libraries(treadle_cuda_stand_in_test PRIVATE
  treadle treadle_internal CUDA::cudart_static)
foreach(function DriverGetVersion GetDeviceCount GetDevice SetDevice DeviceGetAttribute
    GetDeviceProperties GetDeviceProperties_v2 FuncGetAttributes LaunchKernelExC)
  target_link_options(treadle_cuda_stand_in_test PRIVATE LINKER:--wrap=cuda${function})
endforeach()

function(treadle_add_stand_in_test name overlap expected)
  add_test(NAME cuda.stand_in.${name} COMMAND treadle_cuda_stand_in_test ${ARGN})
  set_tests_properties(cuda.stand_in.${name} PROPERTIES
    ENVIRONMENT TREADLE_CUDA_OVERLAP=${overlap} PASS_REGULAR_EXPRESSION "${expected}")
endfunction()

# No build has machine code for sm_990, and no toolkit is as old as this driver.
set(old_driver 12000)
treadle_add_stand_in_test(overlap_by_default "" "dependent, signals after its wait" ${old_driver} 90*)
treadle_add_stand_in_test(overlap_early early "dependent, signals early" ${old_driver} 90*)
treadle_add_stand_in_test(overlap_off OFF "serial, signals never" ${old_driver} 90*)
treadle_add_stand_in_test(overlap_unknown soon
  "^none: TREADLE_CUDA_OVERLAP is 'soon', expected off, on or early" ${old_driver} 90*)
treadle_add_stand_in_test(no_code ""
  "^none: .*no code that loads on sm_990: no kernel image.*-DCMAKE_CUDA_ARCHITECTURES=990"
  ${old_driver} 990)
treadle_add_stand_in_test(old_gpu "" "^none: .*sm_75, expected compute capability 8.0" ${old_driver} 75*)
treadle_add_stand_in_test(driver_has_the_last_word "" "^1 listed.*launch on 0" ${old_driver} 990*)
treadle_add_stand_in_test(one_of_two ""
  "launch on 0.*cuda:1[^\n]* unusable: [^\n]*sm_990.*refused: cuda:1 is unusable" ${old_driver} 90* 990)

# Listing a GPU that the build has machine code for must create no context on it.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)([0-9]+)(-real)?$")
  treadle_add_stand_in_test(listing_takes_no_memory "" "^2 listed"
    ${old_driver} ${CMAKE_MATCH_2}* ${CMAKE_MATCH_2}*)
endif()
# This takes a build with PTX.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)[0-9]+(-virtual)?(;|$)")
  treadle_add_stand_in_test(old_driver "" "^none: .*update the driver from CUDA 12.0 to"
    ${old_driver} 990)
endif()
