# With Clang and -DTREADLE_SANITIZE=fuzzer-no-link,address,undefined these are
# libFuzzer programs. Otherwise each replays its corpus and seeded mutations of it.
set(TREADLE_FUZZ_SECONDS 60 CACHE STRING "How long libFuzzer runs on each parser")
add_custom_target(fuzzers)

function(treadle_add_fuzzer name)
  set(target treadle_${name}_fuzzer)
  set(corpus ${CMAKE_CURRENT_SOURCE_DIR}/corpus/${name})
  add_executable(${target} ${name}_fuzzer.cc ${ARGN})
  add_dependencies(fuzzers ${target})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON)
  target_link_libraries(${target} PRIVATE treadle_internal ${CMAKE_DL_LIBS})
  if(TREADLE_SANITIZE MATCHES "fuzzer")
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
    set(found ${CMAKE_CURRENT_BINARY_DIR}/${name})
    file(MAKE_DIRECTORY ${found})
    add_test(NAME fuzz.${name}
      COMMAND ${target} -max_total_time=${TREADLE_FUZZ_SECONDS} ${found} ${corpus})
  else()
    target_sources(${target} PRIVATE replay.cc)
    target_compile_options(${target} PRIVATE -O0)
    file(GLOB seeds CONFIGURE_DEPENDS ${corpus}/*)
    add_test(NAME fuzz.${name} COMMAND ${target} ${seeds})
  endif()
endfunction()

# It calls the parser itself, since the public function keeps every policy.
treadle_add_fuzzer(policy $<TARGET_OBJECTS:treadle>)

find_package(nlohmann_json 3.9 REQUIRED)
set(examples ${PROJECT_SOURCE_DIR}/examples)
treadle_add_fuzzer(checkpoint
  ${examples}/generate/checkpoint.cc ${examples}/generate/config.cc ${examples}/generate/json.cc
  ${examples}/generate/quantization.cc)
target_include_directories(treadle_checkpoint_fuzzer PRIVATE ${examples})
target_link_libraries(treadle_checkpoint_fuzzer PRIVATE nlohmann_json::nlohmann_json)
