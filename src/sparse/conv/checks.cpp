#include "sparse/conv/checks.h"

#include <string>

#include "core/checks.h"
#include "pumice/error.h"
#include "sparse/maps/checks.h"

namespace pumice {
namespace {

void check_like_input(std::string_view op, std::string_view argument, const TensorView& tensor,
                      const TensorView& input) {
  if (tensor.dtype != input.dtype) {
    throw ArgumentError(op, argument, to_string(input.dtype) + " like the features",
                        to_string(tensor.dtype));
  }
  check_device(op, argument, tensor.device, input.device);
}

void check_size(std::string_view op, std::string_view argument, std::int64_t size,
                std::int64_t expected, const std::string& unit) {
  if (size != expected) {
    throw ArgumentError(op, argument, "of " + std::to_string(expected) + " " + unit,
                        std::to_string(size));
  }
}

}  // namespace

void check_features(std::string_view op, std::string_view argument, const TensorView& features) {
  check_floating(op, argument, features.dtype);
  if (features.rank != 2 || !features.is_contiguous()) {
    throw ArgumentError(op, argument, "a contiguous matrix",
                        "a view of shape " + to_string(features.shape()));
  }
}

void check_convolution(std::string_view op, const SparseRoute& route, const TensorView& input,
                       const TensorView& weight, const TensorView& output) {
  check_features(op, "features", input);
  check_row_count(op, input.sizes[0]);
  check_like_input(op, "weight", weight, input);
  check_like_input(op, "output", output, input);
  check_features(op, "output", output);
  if (weight.rank != 4 || weight.count() == 0) {
    throw ArgumentError(op, "weight", "[groups, outputs, taps, inputs], none of them zero",
                        to_string(weight.shape()));
  }
  check_size(op, "features", input.sizes[1], weight.sizes[0] * weight.sizes[3], "channels");
  check_size(op, "output", output.sizes[1], weight.sizes[0] * weight.sizes[1], "channels");
  std::int64_t taps = 0;
  for (const SparseTable& table : route.tables) {
    check_size(op, "output", output.sizes[0], check_table(op, table, input.device), "rows");
    taps += table.taps;
  }
  check_size(op, "weight", weight.sizes[2], taps, "taps");
}

}  // namespace pumice
