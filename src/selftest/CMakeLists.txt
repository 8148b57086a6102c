# The shared case list, its oracle and its runner. They use only the public API.
file(GLOB family_sources CONFIGURE_DEPENDS families/*.cc)
add_library(treadle_cases STATIC
  builder.cc call.cc cases.cc execution.cc formulas.cc runner.cc ${family_sources})
target_link_libraries(treadle_cases PUBLIC treadle treadle_internal)
# Most of this code only describes cases, and is not worth a longer build.
target_compile_options(treadle_cases PRIVATE -O1)
set_source_files_properties(call.cc execution.cc formulas.cc PROPERTIES COMPILE_OPTIONS -O2)

add_executable(treadle-selftest main.cc)
target_link_libraries(treadle-selftest PRIVATE treadle_cases)
target_compile_options(treadle-selftest PRIVATE -O1)
install(TARGETS treadle-selftest RUNTIME DESTINATION bin)
