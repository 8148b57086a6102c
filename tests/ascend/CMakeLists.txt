# The stand-in poses as an installation of CANN in this folder. Nothing here is
# installed.
set(stand_in_home ${PROJECT_BINARY_DIR}/stand_in)

file(GLOB stand_in_sources CONFIGURE_DEPENDS stand_in/*.cc)
add_library(ascend_stand_in SHARED ${stand_in_sources})
set_target_properties(ascend_stand_in PROPERTIES
  OUTPUT_NAME ascendcl LIBRARY_OUTPUT_DIRECTORY ${stand_in_home}/lib64)
target_include_directories(ascend_stand_in PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(ascend_stand_in PRIVATE treadle_internal)
file(MAKE_DIRECTORY ${stand_in_home}/lib64)
foreach(name nnopbase opapi_math opapi_nn opapi_transformer)
  file(CREATE_LINK libascendcl.so ${stand_in_home}/lib64/lib${name}.so SYMBOLIC)
endforeach()

set(stand_in_soc Ascend910B4)
if(TREADLE_ASCEND_CHOSEN_TARGET STREQUAL Ascend950)
  set(stand_in_soc Ascend950PR_9579)
endif()
set(stand_in_environment ASCEND_HOME_PATH=${stand_in_home} STAND_IN_SOC=${stand_in_soc})

if(BUILD_ASCEND_CUSTOM)
  add_subdirectory(kernels)
endif()
