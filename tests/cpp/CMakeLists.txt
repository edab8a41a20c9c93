include(${PROJECT_SOURCE_DIR}/cmake/GTest.cmake)
if(NOT TARGET GTest::gtest)
  string(CONCAT reason "GoogleTest is not installed (Debian: libgtest-dev) and could not be "
    "downloaded, so the C++ tests cannot run")
  if(PUMICE_WERROR)
    message(FATAL_ERROR ${reason})
  endif()
  # The Python tests still reach every kernel on every back end.
  message(WARNING ${reason})
  add_test(NAME pumice_tests_need_googletest COMMAND ${CMAKE_COMMAND} -E echo ${reason})
  set_tests_properties(pumice_tests_need_googletest PROPERTIES SKIP_REGULAR_EXPRESSION GoogleTest)
  return()
endif()

# *_test.cpp holds tests; *_cpu.cpp and *_cuda.cu hold their kernels, built like the library's.
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
file(GLOB_RECURSE test_cpu_kernels CONFIGURE_DEPENDS *_cpu.cpp)
file(GLOB_RECURSE test_cuda_kernels CONFIGURE_DEPENDS *_cuda.cu)
list(FILTER test_cuda_kernels EXCLUDE REGEX "/tests/cpp/simt/[^/]+$")
if(NOT PUMICE_SIMT)
  list(FILTER test_sources EXCLUDE REGEX "/tests/cpp/simt/[^/]+$")
endif()

add_executable(pumice_tests ${test_sources})
target_include_directories(pumice_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(pumice_tests PRIVATE pumice pumice_internal GTest::gtest GTest::gtest_main)
# Compiling the assertions takes far longer than running them. Kernels keep the build's level.
target_compile_options(pumice_tests PRIVATE $<$<CONFIG:Release>:-O1>)
pumice_add_cpu_kernels(pumice_tests ${test_cpu_kernels})
pumice_add_cuda_kernels(pumice_tests ${test_cuda_kernels})
if(PUMICE_SIMT)
  target_link_libraries(pumice_tests PRIVATE pumice_probes)
endif()
add_test(NAME pumice_tests COMMAND pumice_tests --gtest_brief=1)

# Only an optimized build inlines enough to pass.
if("avx2" IN_LIST pumice_cpu_targets AND CMAKE_BUILD_TYPE STREQUAL Release)
  function(add_symbol_check name target objects)
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DTARGET=${target}
      "-DOBJECTS=${objects}" -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
  endfunction()
  foreach(target avx2 avx512)
    set(objects $<TARGET_OBJECTS:pumice_tests_${target}>)
    if(cpu_kernels)
      list(APPEND objects $<TARGET_OBJECTS:pumice_${target}>)
    endif()
    add_symbol_check(${target}_symbols ${target} "${objects}")
  endforeach()
  add_symbol_check(symbol_check_can_fail avx2 "${objects}")
  set_tests_properties(symbol_check_can_fail PROPERTIES PASS_REGULAR_EXPRESSION "symbols are outside")
endif()

# Cards named as NN-real get no PTX.
if(pumice_with_cuda AND NOT CMAKE_CUDA_ARCHITECTURES MATCHES "^([0-9]+[af]?-real;?)+$")
  function(add_ptx_check name arithmetic type)
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -DARITHMETIC=${arithmetic} -DTYPE=${type}
      "-DOBJECTS=$<TARGET_OBJECTS:pumice_cuda>" -P ${CMAKE_CURRENT_SOURCE_DIR}/check_ptx.cmake)
  endfunction()
  add_ptx_check(float16_ptx HalfMma f16)
  add_ptx_check(bfloat16_ptx BrainMma bf16)
  add_ptx_check(tf32_ptx Tf32Mma tf32)
  add_ptx_check(ptx_check_can_fail ExactFma tf32)
  set_tests_properties(ptx_check_can_fail PROPERTIES PASS_REGULAR_EXPRESSION "ExactFma> lacks")
endif()
