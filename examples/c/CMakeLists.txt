cmake_minimum_required(VERSION 3.24)
project(normalise LANGUAGES C)

find_package(treadle REQUIRED)

add_executable(normalise normalise.c)
target_compile_features(normalise PRIVATE c_std_11)
target_link_libraries(normalise PRIVATE treadle::treadle)
