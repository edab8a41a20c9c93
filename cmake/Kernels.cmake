# Compiles kernel sources once per target, each copy in namespace pumice::<target>.

# What all of Pumice's own code is compiled with.
add_library(pumice_internal INTERFACE)
target_include_directories(pumice_internal INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
# Without contraction, a formula rounds the same way on every target.
target_compile_options(pumice_internal INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off -fno-math-errno
    -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${PUMICE_WERROR}>:-Werror>>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # It finds an impossible overlap in "literal" + std::string.
  target_compile_options(pumice_internal INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>)
endif()

option(PUMICE_SIMD "Build the vector back ends; only checks of other code do without" ON)
mark_as_advanced(PUMICE_SIMD)

set(pumice_cpu_targets scalar)
if(PUMICE_SIMD AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND pumice_cpu_targets avx2 avx512)
  target_compile_definitions(pumice_internal INTERFACE PUMICE_WITH_X86)
  # Generic tuning splits unaligned 256-bit accesses in two.
  set(pumice_avx2_flags -mavx2 -mfma -mf16c -mtune=haswell)
  set(pumice_avx512_flags -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl
    -mtune=icelake-server -mprefer-vector-width=512)
elseif(PUMICE_SIMD AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND pumice_cpu_targets neon)
  target_compile_definitions(pumice_internal INTERFACE PUMICE_WITH_NEON)
endif()

function(pumice_add_cpu_kernels owner)
  if(NOT ARGN)
    return()
  endif()
  foreach(target IN LISTS pumice_cpu_targets)
    string(TOUPPER ${target} upper)
    add_library(${owner}_${target} OBJECT ${ARGN})
    target_link_libraries(${owner}_${target} PRIVATE pumice_internal)
    target_compile_definitions(${owner}_${target} PRIVATE
      PUMICE_TARGET=${target} PUMICE_TARGET_${upper} PUMICE_VECTOR_TARGET)
    target_compile_options(${owner}_${target} PRIVATE ${pumice_${target}_flags})
    target_sources(${owner} PRIVATE $<TARGET_OBJECTS:${owner}_${target}>)
  endforeach()
endfunction()
