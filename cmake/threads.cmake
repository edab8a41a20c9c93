# Toolchain file: ThreadSanitizer. tests/cpp/core/parallel_test.cpp supplies threads that it can see.
set(CMAKE_CXX_FLAGS_INIT "-Og -g1 -fsanitize=thread")
