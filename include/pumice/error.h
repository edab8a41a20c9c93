// The exceptions that Pumice throws. It never aborts the process.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace pumice {

// A bad argument, found before anything was written. Python sees a ValueError.
class ArgumentError : public std::invalid_argument {
 public:
  ArgumentError(std::string_view op, std::string_view argument, std::string_view expected,
                std::string_view received);
};

// A back end is missing, or its device reported a failure. Python sees a RuntimeError.
class BackendError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A file is damaged, or belongs to something else. Nothing was changed.
class CheckpointError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace pumice
