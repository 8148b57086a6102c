# With Clang and -DTREADLE_SANITIZE=fuzzer-no-link,address,undefined this is a
# libFuzzer program. Otherwise it replays the corpus and seeded mutations of it.
# It calls the parser itself, since the public function keeps every policy.
add_executable(treadle_policy_fuzzer policy_fuzzer.cc $<TARGET_OBJECTS:treadle>)
target_link_libraries(treadle_policy_fuzzer PRIVATE treadle_internal ${CMAKE_DL_LIBS})
target_compile_options(treadle_policy_fuzzer PRIVATE -O0)

if(TREADLE_SANITIZE MATCHES "fuzzer")
  target_link_options(treadle_policy_fuzzer PRIVATE -fsanitize=fuzzer)
else()
  target_sources(treadle_policy_fuzzer PRIVATE replay.cc)
  file(GLOB corpus CONFIGURE_DEPENDS corpus/*)
  add_test(NAME fuzz.policy COMMAND treadle_policy_fuzzer ${corpus})
endif()
