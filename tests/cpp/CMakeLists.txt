include(${PROJECT_SOURCE_DIR}/cmake/GTest.cmake)

# *_test.cpp holds tests; *_cpu.cpp holds kernels that they run, built like the library's.
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
file(GLOB_RECURSE test_cpu_kernels CONFIGURE_DEPENDS *_cpu.cpp)

add_executable(pumice_tests ${test_sources})
target_include_directories(pumice_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(pumice_tests PRIVATE pumice pumice_internal GTest::gtest GTest::gtest_main)
pumice_add_cpu_kernels(pumice_tests ${test_cpu_kernels})
add_test(NAME pumice_tests COMMAND pumice_tests --gtest_brief=1)
