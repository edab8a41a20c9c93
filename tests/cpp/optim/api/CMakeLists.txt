# The fixture is compiled in, since the emulated machines have no source tree.
file(READ format_1.bin digits HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${digits}")
file(CONFIGURE OUTPUT format_1.inc CONTENT "${bytes}\n")
target_include_directories(pumice_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
