file(GLOB shared_sources CONFIGURE_DEPENDS *.cc)
file(GLOB reference_sources CONFIGURE_DEPENDS reference/*.cc)
file(GLOB native_sources CONFIGURE_DEPENDS native/*.cc)
file(GLOB onednn_sources CONFIGURE_DEPENDS onednn/*.cc)

# Only fused multiply-adds that are written out, so that an element's bits do not
# depend on which copy of a loop it falls in.
add_compile_options(-ffp-contract=off -fno-math-errno)
# The kernels are vectorised and unrolled by hand; more only slows the build.
add_compile_options("$<$<NOT:$<CONFIG:Debug>>:${TREADLE_MODEST_OPTIMISATION}>")

# Parsing the headers once for each folder halves a clean build's time. A build with the tests is
# a developer's, where editing one family of operators should rebuild only its own kernels.
if(NOT DEFINED CMAKE_UNITY_BUILD AND NOT TREADLE_BUILD_TESTS)
  set(CMAKE_UNITY_BUILD ON)
endif()

treadle_add_backend(cpu ${shared_sources} ${reference_sources} ${TREADLE_COMPOSITE_SOURCES})
set_target_properties(treadle_cpu PROPERTIES UNITY_BUILD_MODE GROUP)
set_source_files_properties(${shared_sources} ${reference_sources} PROPERTIES UNITY_GROUP shared)

set(instruction_sets BASELINE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND instruction_sets AVX2 AVX512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND instruction_sets NEON)
endif()
foreach(isa IN LISTS instruction_sets)
  string(TOLOWER treadle_cpu_${isa} kernels)
  add_library(${kernels} OBJECT ${native_sources})
  set_target_properties(${kernels} PROPERTIES UNITY_BUILD_MODE BATCH UNITY_BUILD_BATCH_SIZE 0)
  target_compile_definitions(${kernels} PRIVATE TREADLE_ISA_${isa})
  target_link_libraries(${kernels} PRIVATE treadle_internal)
  target_link_libraries(treadle_cpu PRIVATE ${kernels})
  if(isa STREQUAL NEON AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # This pass, which x86 goes without, hoists so many loads that a tile's sums spill.
    target_compile_options(${kernels} PRIVATE -fno-schedule-insns)
  endif()
  if(TREADLE_SANITIZE MATCHES "address" AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # With these checks the inlined kernels take thrice as long to build. Every access is
    # still checked.
    target_compile_options(${kernels} PRIVATE -fno-sanitize-address-use-after-scope
      -fno-sanitize=null,object-size,pointer-overflow,vptr
      --param=asan-instrumentation-with-call-threshold=0)
  endif()
endforeach()

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(treadle_cpu PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "No OpenMP: CPU operators use threads only through a context's parallel_for")
endif()

# Only the headers are built in. The library is loaded at its first use.
find_path(TREADLE_ONEDNN_INCLUDE oneapi/dnnl/dnnl.h)
find_library(TREADLE_ONEDNN_LIBRARY dnnl)
option(WITH_ONEDNN "Build the oneDNN provider, if oneDNN is found" ON)
if(WITH_ONEDNN AND TREADLE_ONEDNN_INCLUDE AND TREADLE_ONEDNN_LIBRARY)
  file(STRINGS ${TREADLE_ONEDNN_INCLUDE}/oneapi/dnnl/dnnl_version.h defines
    REGEX "define DNNL_VERSION_(MAJOR|MINOR)")
  string(REGEX MATCHALL "[0-9]+" onednn_version "${defines}")
  list(JOIN onednn_version . onednn_version)
  file(STRINGS ${TREADLE_ONEDNN_INCLUDE}/oneapi/dnnl/dnnl_config.h uses_openmp
    REGEX "define DNNL_CPU_RUNTIME DNNL_RUNTIME_OMP")
  if(onednn_version VERSION_GREATER_EQUAL 2.5 AND onednn_version VERSION_LESS 4
      AND uses_openmp AND OpenMP_CXX_FOUND)
    message(STATUS "Found oneDNN ${onednn_version}: ${TREADLE_ONEDNN_LIBRARY}")
    get_filename_component(onednn_folder ${TREADLE_ONEDNN_LIBRARY} DIRECTORY)
    target_sources(treadle_cpu PRIVATE ${onednn_sources})
    target_include_directories(treadle_cpu SYSTEM PRIVATE ${TREADLE_ONEDNN_INCLUDE})
    set_source_files_properties(${onednn_sources} PROPERTIES UNITY_GROUP shared)
    target_compile_definitions(treadle_cpu PRIVATE TREADLE_ONEDNN_FOLDER="${onednn_folder}")
  else()
    message(STATUS "Leaving out oneDNN ${onednn_version}: it takes 2.5 to 3.x, with OpenMP")
  endif()
endif()
