# Editing one family's header must rebuild only that family's kernels. This follows the includes
# of every back end's sources. A source belongs to the family that its file name contains.
cmake_minimum_required(VERSION 3.24)

# Other words in the names of a family's sources.
set(words_of_decode embedding argmax)
set(words_of_experts route)
set(words_of_linear_attention delta_rule convolution)
set(words_of_loss log_probs cross_entropy)
set(words_of_quantized_weight quantized dequantize)
set(words_of_rotary rotation)
# These sources run another family's operators as steps.
set(also_in_product common/composite/log_probs.cc common/composite/loss.cc
  common/composite/quantized_weight.cc cpu/native/quantized_weight.cc cpu/native/experts.cc
  cpu/native/quantized_experts.cc cuda/hopper/experts.cc cuda/hopper/experts_gradient.cu
  ascend/aclnn/cross_entropy.cc ascend/aclnn/quantized_weight.cc)
set(also_in_quantized_weight cpu/native/fp8_product.cc)
set(also_in_gated common/composite/fused_product.cc ascend/aclnn/fused_product.cc
  cpu/fused_product.cc cuda/native/fused_product.cc)
set(also_in_norm ${also_in_gated})
list(APPEND also_in_gated ascend/aclnn/experts.cc)
set(also_in_fp8_tiles common/composite/fp8_attention.cc cuda/native/attention_steps_fp8.cu)
set(also_in_fp8_attention cuda/hopper/attention.cc)
# One kernel serves both families.
set(also_in_gated_norm ascend/native/norm.cc)

# Sets `reached` to the file and all of the project's headers that it includes.
function(follow_includes source)
  set(reached "")
  set(pending ${source})
  while(pending)
    list(POP_FRONT pending file)
    if(file IN_LIST reached OR NOT EXISTS ${file})
      continue()
    endif()
    list(APPEND reached ${file})
    file(STRINGS ${file} lines REGEX "^#include \"")
    foreach(line IN LISTS lines)
      string(REGEX REPLACE "^#include \"([^\"]*)\".*" "\\1" name "${line}")
      list(APPEND pending ${ROOT}/src/${name} ${ROOT}/include/${name})
    endforeach()
  endwhile()
  set(reached ${reached} PARENT_SCOPE)
endfunction()

file(GLOB families RELATIVE ${ROOT}/include/treadle/ops ${ROOT}/include/treadle/ops/*.h)
list(TRANSFORM families REPLACE "\\.h$" "")
file(GLOB_RECURSE sources RELATIVE ${ROOT}/src/backends
  ${ROOT}/src/backends/*.cc ${ROOT}/src/backends/*.cu)

set(unused ${families})
foreach(source IN LISTS sources)
  follow_includes(${ROOT}/src/backends/${source})
  get_filename_component(stem ${source} NAME_WE)
  foreach(family IN LISTS families)
    if(NOT ${ROOT}/include/treadle/ops/${family}.h IN_LIST reached
        AND NOT ${ROOT}/src/ops/${family}.h IN_LIST reached)
      continue()
    endif()
    list(REMOVE_ITEM unused ${family})
    string(JOIN "|" words ${family} ${words_of_${family}})
    if(NOT stem MATCHES "${words}" AND NOT source IN_LIST also_in_${family})
      message(SEND_ERROR "${source} includes ops/${family}.h, but is not of that family")
    endif()
  endforeach()
endforeach()
if(unused OR NOT families)
  message(SEND_ERROR "No source was found to include these families: '${unused}'")
endif()

file(STRINGS ${BUILD}/compile_commands.json units
  REGEX "\"file\": .*/src/backends/(cpu|cuda|ascend)/.*Unity/")
if(units AND NOT UNITY_ON_REQUEST)
  message(SEND_ERROR "A build with the tests compiles several families as one unit: ${units}")
endif()
