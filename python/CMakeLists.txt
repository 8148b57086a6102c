# Builds treadle._native, which is installed beside lib/.

# scikit-build-core names the stable ABI's component where pyproject.toml's wheel.py-api applies.
find_package(Python 3.10 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Finds a package's folder without importing it.
function(treadle_find_python_package module distribution result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('${module}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE
    RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR
      "The Python extension needs: ${Python_EXECUTABLE} -m pip install ${distribution}")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

treadle_find_python_package(nanobind nanobind nanobind_folder)
treadle_find_python_package(tvm_ffi apache-tvm-ffi tvm_ffi_folder)
find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_folder}/cmake NO_DEFAULT_PATH)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN treadle
  binding/allocate.cc binding/call.cc binding/module.cc binding/operator.cc binding/signature.cc
  binding/tensor.cc binding/tensor_reader.cc binding/torch.cc)
target_include_directories(_native SYSTEM PRIVATE ${tvm_ffi_folder}/include)
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
# A small call is mostly calls into Python, and more of them under the stable ABI.
target_compile_options(_native PRIVATE -fno-plt)
target_link_libraries(_native PRIVATE treadle treadle_internal ${CMAKE_DL_LIBS})
treadle_export_only(_native PyInit__native)
set_target_properties(_native PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _native LIBRARY DESTINATION .)
