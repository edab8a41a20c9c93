#pragma once

#include <vector>

#include "pumice/tensor.h"

namespace pumice::test {

// Runs an operator with exactly the scratch that it asks for, filled with NaN.
template <class Arguments>
void run_with_workspace(void (*operation)(const Arguments&, const Buffer&),
                        const Arguments& arguments) {
  std::vector<std::uint8_t> bytes(workspace_bytes(arguments), 0xFF);
  operation(arguments, {bytes.data(), std::ssize(bytes), DType::uint8});
}

}  // namespace pumice::test
