#pragma once

#include <string>

#include "pumice/error.h"

namespace pumice::test {

// The message of the Error that `call` throws, for tests of what an error says.
template <class Error = ArgumentError, class Call>
std::string error_from(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

}  // namespace pumice::test
