#include "pumice/error.h"

namespace pumice {

ArgumentError::ArgumentError(std::string_view op, std::string_view argument,
                             std::string_view expected, std::string_view received)
    : std::invalid_argument(std::string(op) + ": expected " + std::string(argument) + " to be " +
                            std::string(expected) + ", got " + std::string(received)) {}

}  // namespace pumice
