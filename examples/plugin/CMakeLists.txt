cmake_minimum_required(VERSION 3.24)
project(example_plugin LANGUAGES C)

find_package(treadle REQUIRED)

add_library(example_plugin MODULE plugin.c)
target_compile_features(example_plugin PRIVATE c_std_11)
target_link_libraries(example_plugin PRIVATE treadle::treadle m)
