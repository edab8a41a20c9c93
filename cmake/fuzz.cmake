# Toolchain file: the sanitizers of sanitize.cmake, and libFuzzer's coverage, which only Clang has.
include(${CMAKE_CURRENT_LIST_DIR}/sanitize.cmake)
# Pumice needs Clang 16 or later, and Debian 12's plain clang++ is older.
find_program(CMAKE_CXX_COMPILER NAMES clang++-19 clang++ REQUIRED)
string(APPEND CMAKE_CXX_FLAGS_INIT " -fsanitize=fuzzer-no-link")
