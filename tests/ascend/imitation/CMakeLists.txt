# Builds a folder that poses as the package torch_npu. STAND_IN is the folder that poses as CANN.
cmake_minimum_required(VERSION 3.24)
project(torch_npu LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_path(torch include/torch/library.h PATHS ${Python_SITEARCH}/torch NO_DEFAULT_PATH REQUIRED)

add_library(device MODULE device.cc)
target_compile_features(device PRIVATE cxx_std_20)
target_compile_options(device PRIVATE -Wall -Wextra -Werror)
target_include_directories(device PRIVATE ../..)
target_include_directories(device SYSTEM PRIVATE ${torch}/include)
target_link_directories(device PRIVATE ${torch}/lib ${STAND_IN}/lib64)
target_link_libraries(device PRIVATE c10 torch_cpu ascendcl)
set_target_properties(device PROPERTIES LIBRARY_OUTPUT_DIRECTORY torch_npu SKIP_BUILD_RPATH ON)
configure_file(__init__.py torch_npu/__init__.py COPYONLY)
configure_file(for_bench.py torch_npu/for_bench.py COPYONLY)
