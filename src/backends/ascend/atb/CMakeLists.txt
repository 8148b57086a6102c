target_sources(treadle_ascend PRIVATE rotary.cc)

# Builds the bridge to the ATB in `atb_home`, which links to `ARGN`.
function(treadle_add_atb_bridge target atb_home)
  add_library(${target} MODULE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/bridge.cc)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME treadle_ascend_atb)
  target_include_directories(${target} SYSTEM PRIVATE ${atb_home}/include)
  if(atb_home MATCHES "cxx_abi_([01])/*$")
    target_compile_definitions(${target} PRIVATE _GLIBCXX_USE_CXX11_ABI=${CMAKE_MATCH_1})
  endif()
  target_link_libraries(${target} PRIVATE treadle_internal ${ARGN})
  treadle_export_only(${target} treadle_atb_rope)
endfunction()

set(atb_home "$ENV{ATB_HOME_PATH}")
set(cann_home "$ENV{ASCEND_HOME_PATH}")
if(EXISTS ${atb_home}/lib/libatb.so AND EXISTS ${cann_home}/lib64/libascendcl.so)
  treadle_add_atb_bridge(treadle_ascend_atb ${atb_home}
    ${atb_home}/lib/libatb.so ${cann_home}/lib64/libascendcl.so)
  target_include_directories(treadle_ascend_atb SYSTEM PRIVATE ${cann_home}/include)
  install(TARGETS treadle_ascend_atb LIBRARY DESTINATION lib)
else()
  message(STATUS "No ATB in ATB_HOME_PATH: the provider atb will be unavailable")
endif()
