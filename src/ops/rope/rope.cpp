#include "pumice/rope.h"

#include "ops/rope/kernels.h"
#include "pumice/error.h"
#include "rows/arguments.h"

namespace pumice {

void rope(const Rope& arguments, Stream stream) {
  const char* op = "rope";
  const TensorView& input = arguments.input;
  const TensorView& cos = arguments.cos;
  if (input.rank == 0) throw ArgumentError(op, "input", "of one dimension or more", "a scalar");
  rows::Arguments checked(op, "input", input, stream);
  const std::int64_t width = input.shape().back();
  const std::int64_t turned = cos.rank == 0 ? 1 : cos.shape().back();
  if (turned % 2 != 0 || turned > width) {
    throw ArgumentError(op, "cos", "of an even last size, at most " + std::to_string(width),
                        to_string(cos.shape()));
  }
  checked.add_broadcast("cos", cos, turned);
  checked.add_broadcast("sin", arguments.sin, turned);
  checked.add("output", arguments.output, rows::Access::write);
  PUMICE_KERNEL(backend_for(stream.device), run_rope)(
      checked.row_set(), {turned, arguments.interleaved, arguments.transposed}, stream);
}

}  // namespace pumice
