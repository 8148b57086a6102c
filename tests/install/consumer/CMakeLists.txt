cmake_minimum_required(VERSION 3.24)
project(consumer LANGUAGES CXX)

find_package(treadle 0.1 REQUIRED)

add_executable(consumer consumer.cc)
target_compile_features(consumer PRIVATE cxx_std_20)
target_link_libraries(consumer PRIVATE treadle::treadle)
