# Installs the Ascend parts of the test build BUILD into SCRATCH. They must hold
# nothing of the stand-in, of the simulator or of the target OTHER.
cmake_minimum_required(VERSION 3.24)

file(REMOVE_RECURSE ${SCRATCH})
foreach(folder src/backends/ascend tests/ascend)
  execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND ${CMAKE_COMMAND}
    -DCMAKE_INSTALL_PREFIX=${SCRATCH} -P ${BUILD}/${folder}/cmake_install.cmake)
endforeach()

file(GLOB_RECURSE files RELATIVE ${SCRATCH} ${SCRATCH}/*)
if(NOT "lib/libtreadle_ascend.so" IN_LIST files)
  message(SEND_ERROR "The module is not among the installed files: ${files}")
endif()
foreach(name IN LISTS files)
  file(STRINGS ${SCRATCH}/${name} traces REGEX "StandIn|stand_in|${OTHER}")
  if(traces OR NOT name MATCHES "^lib/libtreadle_ascend")
    message(SEND_ERROR "${name} must not be shipped: ${traces}")
  endif()
endforeach()
