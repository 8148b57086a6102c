# What a portable wheel's build adds to the project. build.sh has CMake include it, and gives it
# TREADLE_WHEEL_TOOLS, the folder of conda-forge's packages.

# manylinux_2_28's libstdc++ is too old for C++20. Each library can have a hidden copy of its
# own, since only C passes between them. The unwinder, libgcc_s, stays the system's.
add_link_options(-static-libstdc++ LINKER:--enable-new-dtags)
# Before glibc 2.34, the standard library's locks do nothing unless libpthread is loaded.
add_link_options(-pthread)

# A system need not have OpenMP, so the wheel brings it. It keeps its name, which auditwheel would
# change: the loader then gives Treadle and PyTorch the same copy, and so the same threads. It is
# not in lib/ itself, which is on the run path of programs that link to Treadle.
file(REAL_PATH ${TREADLE_WHEEL_TOOLS}/lib/libgomp.so.1 openmp)
install(PROGRAMS ${openmp} DESTINATION lib/openmp RENAME libgomp.so.1)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/NOTICE
  ${TREADLE_WHEEL_TOOLS}/share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION DESTINATION lib/openmp)
set(CMAKE_INSTALL_RPATH "$ORIGIN/openmp")

# oneDNN is not bundled: it has 75 MB, and needs a later libstdc++. After the library path, the
# provider tries the lib/ of the Python environment, and not a folder of this machine.
set(TREADLE_ONEDNN_INCLUDE ${TREADLE_WHEEL_TOOLS}/include)
set(TREADLE_ONEDNN_LIBRARY "$ORIGIN/../../../../libdnnl.so")
