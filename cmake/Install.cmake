# Installs the library, its headers, and the files that CMake and pkg-config find.

include(CMakePackageConfigHelpers)

install(TARGETS treadle EXPORT treadle LIBRARY DESTINATION lib)
install(DIRECTORY include/treadle DESTINATION include)
install(EXPORT treadle NAMESPACE treadle:: FILE treadleConfig.cmake
  DESTINATION lib/cmake/treadle)

# A program keeps working with every later release.
write_basic_package_version_file(treadleConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/treadle.pc.in treadle.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/treadleConfigVersion.cmake DESTINATION lib/cmake/treadle)
install(FILES ${PROJECT_BINARY_DIR}/treadle.pc DESTINATION lib/pkgconfig)
