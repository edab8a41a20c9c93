# Toolchain file: AddressSanitizer and UndefinedBehaviorSanitizer, with every finding fatal.
# GCC leaves float-cast-overflow out of "undefined", though such a cast differs between targets.
string(JOIN " " CMAKE_CXX_FLAGS_INIT
  -O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS
  -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
