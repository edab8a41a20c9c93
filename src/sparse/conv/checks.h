// Argument checks for the convolution and its gradients. Each throws an ArgumentError.
#pragma once

#include <string_view>

#include "pumice/sparse.h"

namespace pumice {

// A contiguous floating matrix.
void check_features(std::string_view op, std::string_view argument, const TensorView& features);

// `output` and `weight` may be the gradients of those.
void check_convolution(std::string_view op, const SparseRoute& route, const TensorView& input,
                       const TensorView& weight, const TensorView& output);

}  // namespace pumice
