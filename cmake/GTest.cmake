# Provides GTest::gtest and GTest::gtest_main: from the source tree that the user names, else from
# an installation, else from Debian's source tree (which serves cross builds), else by download.
# If all of those fail, it provides nothing.
set(PUMICE_GTEST_SOURCE "" CACHE PATH "A GoogleTest source tree, to build in place of any other")
set(gtest_archive ${PROJECT_BINARY_DIR}/googletest.tar.gz)
set(gtest_url https://github.com/google/googletest/releases/download/v1.17.0/googletest-1.17.0.tar.gz)

if(PUMICE_GTEST_SOURCE)
  set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST ${PUMICE_GTEST_SOURCE})
else()
  find_package(GTest QUIET)
  if(GTest_FOUND)
    return()
  elseif(EXISTS /usr/src/googletest/CMakeLists.txt)
    set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST /usr/src/googletest)
  elseif(NOT EXISTS ${gtest_archive})
    file(DOWNLOAD ${gtest_url} ${gtest_archive}.part STATUS download TIMEOUT 60)
    if(NOT download MATCHES "^0;")
      return()
    endif()
    file(RENAME ${gtest_archive}.part ${gtest_archive})
  endif()
endif()

include(FetchContent)
# CMake 4 warns of the minimum that Debian 12's copy asks for.
set(CMAKE_POLICY_VERSION_MINIMUM 3.10)
set(BUILD_GMOCK OFF CACHE INTERNAL "")
set(INSTALL_GTEST OFF CACHE INTERNAL "")
FetchContent_Declare(googletest
  URL ${gtest_archive}
  URL_HASH SHA256=65fab701d9829d38cb77c14acdc431d2108bfdbf8979e40eb8ae567edf10b27c)
FetchContent_MakeAvailable(googletest)
