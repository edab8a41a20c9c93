# Fails if OBJECTS, compiled for the instruction set TARGET, hold code that could run on a processor
# without it: a function outside namespace pumice::TARGET, which the linker may choose over another
# file's copy, or a static initializer, which runs at load.
execute_process(COMMAND ${NM} --defined-only --demangle --print-file-name ${OBJECTS}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)

# A template's instance for one of the target's own types is the target's own too.
string(REGEX REPLACE "[^\n]*pumice::${TARGET}::[^\n]*\n" "" foreign "${symbols}")
# Capitals, i and u are nm's marks of external symbols. DW.ref.* point to the exception runtime.
string(REGEX REPLACE "[^\n]* V DW\\.ref\\.[^\n]*\n" "" foreign "${foreign}")
string(REGEX MATCHALL "[^\n]*:[0-9a-f]+ ([A-Ziu] |t _GLOBAL__sub_I)[^\n]*\n" foreign "${foreign}")

if(foreign)
  message(NOTICE ${foreign})
  message(FATAL_ERROR "These symbols are outside pumice::${TARGET}")
elseif(NOT symbols MATCHES "pumice::${TARGET}::")
  message(FATAL_ERROR "No symbol of pumice::${TARGET} was found")
endif()
