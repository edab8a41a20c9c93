# Toolchain file: the sanitizers of sanitize.cmake, and libFuzzer's coverage, which only Clang has.
include(${CMAKE_CURRENT_LIST_DIR}/sanitize.cmake)
set(CMAKE_CXX_COMPILER clang++)
string(APPEND CMAKE_CXX_FLAGS_INIT " -fsanitize=fuzzer-no-link")
