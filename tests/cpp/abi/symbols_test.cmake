# LIBRARY must export exactly the functions of released.inc, and each of MODULES
# only its entry.

function(expect_exports file expected)
  execute_process(COMMAND ${NM} --dynamic --defined-only --format=posix ${file}
    OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX REPLACE " [^\n]*\n" ";" exported "${table}")
  list(REMOVE_ITEM exported "")
  set(missing ${expected})
  list(REMOVE_ITEM missing ${exported} "")
  list(REMOVE_ITEM exported ${expected})
  if(missing)
    message(SEND_ERROR "${file} no longer exports: ${missing}")
  endif()
  if(exported)
    message(SEND_ERROR "${file} exports what is not listed as released: ${exported}")
  endif()
endfunction()

file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/released.inc functions REGEX "^FUNCTION")
list(TRANSFORM functions REPLACE "^FUNCTION\\(([a-z0-9_]+),.*" "\\1")
expect_exports(${LIBRARY} "${functions}")
foreach(module IN LISTS MODULES)
  expect_exports(${module} treadle_plugin_entry)
endforeach()
