# The fixtures are compiled in, since the emulated machines have no source tree.
foreach(name format_1 format_2)
  file(READ ${name}.bin digits HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${digits}")
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "${bytes}\n")
endforeach()
target_include_directories(pumice_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
