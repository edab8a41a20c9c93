# Toolchain file: AddressSanitizer and UndefinedBehaviorSanitizer, with every finding fatal.
# GCC leaves float-cast-overflow out of "undefined", though such a cast differs between targets.
# -O1 would double the time to compile, which far exceeds the time to run.
string(JOIN " " CMAKE_CXX_FLAGS_INIT
  -Og -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS
  -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
