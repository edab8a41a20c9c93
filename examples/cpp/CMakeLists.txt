cmake_minimum_required(VERSION 3.24)
project(segment_shapes LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(pumice 0.1 REQUIRED)

add_executable(segment_shapes main.cpp)
target_link_libraries(segment_shapes PRIVATE pumice::pumice)
