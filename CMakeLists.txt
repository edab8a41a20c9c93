cmake_minimum_required(VERSION 3.24)
project(pumice VERSION 0.1.0 LANGUAGES CXX)

option(PUMICE_PYTHON "Build the Python module, as a wheel's build always does" OFF)
option(PUMICE_TESTS "Build the C++ tests" OFF)
option(PUMICE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/Kernels.cmake)
include(cmake/Cuda.cmake)

# A file's name says how it is built: *_cpu.cpp once per instruction set, *_cuda.cu for CUDA and
# for the SIMT executor, *_rows.cpp in all those ways, other *.cpp once.
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB_RECURSE cpu_kernels CONFIGURE_DEPENDS src/*_cpu.cpp src/*_rows.cpp)
file(GLOB_RECURSE cuda_kernels CONFIGURE_DEPENDS src/*_cuda.cu src/*_rows.cpp)
list(FILTER library_sources EXCLUDE REGEX "_(cpu|rows)\\.cpp$|/simt/executor/")

add_library(pumice STATIC ${library_sources})
add_library(pumice::pumice ALIAS pumice)
target_include_directories(pumice PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(pumice PUBLIC cxx_std_20)
target_link_libraries(pumice PRIVATE $<BUILD_INTERFACE:pumice_internal>)
set_source_files_properties(src/core/backend.cpp PROPERTIES
  COMPILE_DEFINITIONS PUMICE_VERSION="${PROJECT_VERSION}")
# On x86, GCC orders instructions only after assigning registers. Doing so earlier too is worth
# up to a tenth in the optimizer's long loop bodies.
set_source_files_properties(src/optim/engine/step_cpu.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
pumice_add_cpu_kernels(pumice ${cpu_kernels})
pumice_add_cuda_kernels(pumice ${cuda_kernels})
pumice_add_cuda_runtimes(pumice)

if(PUMICE_PYTHON OR SKBUILD)
  add_subdirectory(bindings)
endif()
# The wheel runs on torch's threads, and must not load a second OpenMP runtime beside torch's.
if(NOT SKBUILD)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(pumice PRIVATE OpenMP::OpenMP_CXX)
  include(cmake/Install.cmake)
endif()
# These need no GoogleTest, which a GPU machine without a network may lack.
if(PUMICE_SIMT)
  add_subdirectory(tests/cpp/simt)
endif()
if(PUMICE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(TARGET pumice_tests)
    add_subdirectory(tests/cpp/optim/api)
  endif()
  add_subdirectory(tests/cpp/fuzz)
  # So that it is linted. `make test-install` builds it as a user would.
  add_executable(segment_shapes EXCLUDE_FROM_ALL examples/cpp/main.cpp)
  target_link_libraries(segment_shapes PRIVATE pumice pumice_internal)
endif()
