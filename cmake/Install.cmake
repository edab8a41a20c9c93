# `cmake --install`, after which other projects can find_package(pumice).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(pumice_package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/pumice)
install(TARGETS pumice EXPORT pumice-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/pumice TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT pumice-targets NAMESPACE pumice:: DESTINATION ${pumice_package_folder})

configure_file(cmake/pumice-config.cmake.in pumice-config.cmake @ONLY)
# A program written against one release keeps working in every later one.
write_basic_package_version_file(pumice-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/pumice-config.cmake
  ${PROJECT_BINARY_DIR}/pumice-config-version.cmake DESTINATION ${pumice_package_folder})
