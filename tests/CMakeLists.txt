if(WITH_CPU OR WITH_NVIDIA)
  include(cpp/SelftestRuns.cmake)
endif()
# A cross build runs the case list alone, so that it needs no GoogleTest. An
# Ascend build without the CPU is there for its own tests.
if(NOT CMAKE_CROSSCOMPILING AND (WITH_CPU OR NOT WITH_ASCEND))
  add_subdirectory(cpp)
  add_subdirectory(fuzz)
endif()
if(WITH_ASCEND)
  add_subdirectory(ascend)
endif()
