if(WITH_ASCEND)
  add_subdirectory(ascend)
endif()
