include(${PROJECT_SOURCE_DIR}/cmake/GTest.cmake)

# *_test.cpp holds tests; *_cpu.cpp and *_cuda.cu hold their kernels, built like the library's.
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
file(GLOB_RECURSE test_cpu_kernels CONFIGURE_DEPENDS *_cpu.cpp)
file(GLOB_RECURSE test_cuda_kernels CONFIGURE_DEPENDS *_cuda.cu)

add_executable(pumice_tests ${test_sources})
target_include_directories(pumice_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(pumice_tests PRIVATE pumice pumice_internal GTest::gtest GTest::gtest_main)
pumice_add_cpu_kernels(pumice_tests ${test_cpu_kernels})
pumice_add_cuda_kernels(pumice_tests ${test_cuda_kernels})
add_test(NAME pumice_tests COMMAND pumice_tests --gtest_brief=1)
