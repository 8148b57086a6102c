cmake_minimum_required(VERSION 3.24)
project(generate LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(treadle REQUIRED)
find_package(nlohmann_json 3.9 QUIET)
if(NOT nlohmann_json_FOUND)
  message(FATAL_ERROR "generate needs nlohmann/json 3.9 or later (Debian: nlohmann-json3-dev)")
endif()

add_executable(generate
  checkpoint.cc config.cc json.cc layouts.cc main.cc model.cc options.cc quantization.cc
  runtime.cc weights.cc)
target_compile_features(generate PRIVATE cxx_std_20)
target_link_libraries(generate PRIVATE nlohmann_json::nlohmann_json treadle::treadle)
