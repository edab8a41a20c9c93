# Fails unless the PTX inside OBJECTS has each of the convolution's tile kernels for ARITHMETIC, and
# each multiplies TYPE on tensor cores, loads 16 bytes at a time and has no atomics.
cmake_minimum_required(VERSION 3.24)

set(wanted
  "mma\\.sync\\.aligned\\.m16n8k[0-9]+\\.row\\.col\\.f32\\.${TYPE}\\.${TYPE}\\.f32"
  "cp\\.async\\.cg\\.shared\\.global [^\n]*, 16,"
  "st\\.global\\.v[24]")
if(NOT TYPE STREQUAL tf32)
  list(APPEND wanted "ldmatrix\\.sync\\.aligned\\.m8n8\\.x4")
endif()

list(FILTER OBJECTS INCLUDE REGEX "/sparse/conv/(conv|gradients)_cuda\\.cu")
set(ptx "")
foreach(object IN LISTS OBJECTS)
  file(STRINGS ${object} lines REGEX "\\.entry |mma\\.|ldmatrix\\.|cp\\.async\\.|st\\.global|atom\\.|red\\.")
  string(REPLACE ";" "\n" lines "${lines}")
  string(APPEND ptx "${lines}\n")
endforeach()
# A mark that PTX does not use, up to which a kernel can be matched.
string(REPLACE ".entry " "`" ptx "${ptx}")

foreach(kernel implicit_gemm_tiles pair_list_tiles weight_gradient_tiles)
  if(NOT ptx MATCHES "`[^\n]*${kernel}[^\n]*${ARITHMETIC}[^`]*")
    message(FATAL_ERROR "No PTX was found for ${kernel}<${ARITHMETIC}>")
  endif()
  set(body "${CMAKE_MATCH_0}")
  foreach(instruction IN LISTS wanted)
    if(NOT body MATCHES "${instruction}")
      message(FATAL_ERROR "${kernel}<${ARITHMETIC}> lacks ${instruction}")
    endif()
  endforeach()
  if(body MATCHES "[\n\t ](atom|red)\\.")
    message(FATAL_ERROR "${kernel}<${ARITHMETIC}> has an atomic")
  endif()
endforeach()
