# The settings that all of Treadle's targets share.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 20)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # It does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The build tree has the installed layout, since modules are found beside the core.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
list(PREPEND CMAKE_INSTALL_RPATH "$ORIGIN" "$ORIGIN/../lib")

add_library(treadle_internal INTERFACE)
target_include_directories(treadle_internal INTERFACE
  ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_options(treadle_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;$<$<BOOL:${TREADLE_WERROR}>:-Werror>>")

# For code that gains nothing from more.
set(TREADLE_MODEST_OPTIMISATION -O2)
if(TREADLE_SANITIZE)
  set(TREADLE_MODEST_OPTIMISATION -O1)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=${TREADLE_SANITIZE}>"
    "$<$<COMPILE_LANGUAGE:C,CXX>:-fno-sanitize-recover=all;-fno-omit-frame-pointer>")
  add_link_options(-fsanitize=${TREADLE_SANITIZE})
endif()

# Hides every symbol but those that match: the standard library's too, which
# visibility alone leaves exported.
function(treadle_export_only target pattern)
  set(script ${PROJECT_BINARY_DIR}/${target}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: ${pattern}; local: *; };\n")
  target_link_options(${target} PRIVATE LINKER:--version-script=${script})
endfunction()

# Builds libtreadle_<device>.so, which the core loads at that device's first use.
function(treadle_add_backend device)
  set(target treadle_${device})
  string(TOUPPER ${device} upper)
  add_library(${target} MODULE ${PROJECT_SOURCE_DIR}/src/backends/common/module.cc ${ARGN})
  target_compile_definitions(${target} PRIVATE TREADLE_MODULE_DEVICE=TREADLE_DEVICE_${upper})
  target_link_libraries(${target} PRIVATE treadle treadle_internal ${CMAKE_DL_LIBS})
  treadle_export_only(${target} treadle_plugin_entry)
  install(TARGETS ${target} LIBRARY DESTINATION lib)
endfunction()

# The providers that a back end gets by defining common/device_steps.h.
file(GLOB TREADLE_COMPOSITE_SOURCES CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/src/backends/common/composite/*.cc)
