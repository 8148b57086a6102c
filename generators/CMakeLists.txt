# Adds the provider `ninetoothed` to the device back ends that are built.

if(NOT WITH_NVIDIA AND NOT WITH_ASCEND)
  message(FATAL_ERROR "WITH_NINETOOTHED needs WITH_NVIDIA or WITH_ASCEND")
endif()

set(here ${CMAKE_CURRENT_SOURCE_DIR})
file(GLOB_RECURSE generator_sources CONFIGURE_DEPENDS *.py)
file(GLOB operators CONFIGURE_DEPENDS RELATIVE ${here}/kernels kernels/[a-z]*.py)
list(TRANSFORM operators REPLACE "\\.py$" "")

# Further arguments go to the generator.
function(treadle_generate_kernels device backend)
  string(TOUPPER TREADLE_NINETOOTHED_${backend}_PYTHON variable)
  set(requirements ${here}/requirements-${backend}.txt)
  set(${variable} "" CACHE FILEPATH
    "A Python with requirements-${backend}.txt; if empty, one is made in the build folder")
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${backend})
  set(python ${${variable}})
  set(installed)
  if(NOT python)
    find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
    set(environment ${output}-environment)
    set(python ${environment}/bin/python)
    set(installed ${environment}/installed)
    # pip's build isolation points PYTHONPATH at its own packages.
    set(unisolated ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE)
    add_custom_command(OUTPUT ${installed}
      COMMAND ${unisolated} ${Python3_EXECUTABLE} -m venv --clear ${environment}
      COMMAND ${unisolated} ${python} -m pip install --quiet --disable-pip-version-check
        --no-deps --requirement ${requirements}
      COMMAND ${CMAKE_COMMAND} -E touch ${installed}
      DEPENDS ${requirements}
      COMMENT "Installing the kernel generator for ${backend}" VERBATIM)
  endif()

  list(TRANSFORM operators REPLACE "(.+)" "${output}/\\1.cc" OUTPUT_VARIABLE tables)
  add_custom_command(OUTPUT ${tables}
    COMMAND ${python} -B -E -m generators --backend ${backend} --output ${output} ${ARGN}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    DEPENDS ${generator_sources} ${installed}
    COMMENT "Generating kernels for ${backend}" VERBATIM)

  file(GLOB launcher CONFIGURE_DEPENDS
    ${PROJECT_SOURCE_DIR}/src/backends/common/generated/*.cc
    ${PROJECT_SOURCE_DIR}/src/backends/${device}/ninetoothed/*.cc)
  set(target treadle_${device}_ninetoothed)
  add_library(${target} OBJECT ${tables} ${launcher})
  target_link_libraries(${target} PRIVATE treadle_internal)
  target_sources(treadle_${device} PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

if(WITH_NVIDIA)
  find_package(CUDAToolkit 12.8 REQUIRED)  # For cudaLibraryLoadData.
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
  if(architectures MATCHES "^(all|all-major|native)$")
    string(MAKE_C_IDENTIFIER ${architectures} name)
    string(TOUPPER ${name} name)
    set(architectures ${CMAKE_CUDA_ARCHITECTURES_${name}})
  endif()
  list(TRANSFORM architectures REPLACE "[^0-9].*" "")
  list(FILTER architectures EXCLUDE REGEX "^[1-7]?[0-9]?$")
  list(REMOVE_DUPLICATES architectures)
  if(NOT architectures)
    message(FATAL_ERROR "WITH_NINETOOTHED needs an architecture of 80 or more in "
      "CMAKE_CUDA_ARCHITECTURES, which is '${CMAKE_CUDA_ARCHITECTURES}'")
  endif()
  treadle_generate_kernels(cuda nvidia --platform ${architectures})
  target_include_directories(treadle_cuda_ninetoothed SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()
if(WITH_ASCEND)
  find_path(TREADLE_HIVMC_DIR NAMES hivmc hivmc-a5 PATHS ENV PATH NO_DEFAULT_PATH
    DOC "The folder of CANN's hivmc, without which the kernels are only lowered")
  set(tools)
  if(TREADLE_HIVMC_DIR)
    set(tools --tools ${TREADLE_HIVMC_DIR})
  endif()
  treadle_generate_kernels(ascend ascend --platform ${TREADLE_ASCEND_CHOSEN_TARGET} ${tools})
endif()
