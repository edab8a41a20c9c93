// Checks a product's arguments and runs the back end's kernel.
#include "pumice/gemm.h"

#include "core/buffers.h"
#include "core/checks.h"
#include "gemm/job.h"
#include "pumice/error.h"

namespace pumice {
namespace {

constexpr const char* op = "multiply";

void check_matrix(const char* argument, const TensorView& matrix) {
  if (matrix.rank != 2) {
    throw ArgumentError(op, argument, "a matrix", "shape " + to_string(matrix.shape()));
  }
  check_floating(op, argument, matrix.dtype);
  check_device(op, argument, matrix.device, Device{});
}

void validate(const Product& arguments) {
  const auto& [left, right, bias, output, precision, accumulate] = arguments;
  check_matrix("left", left);
  check_matrix("right", right);
  check_matrix("output", output);
  check_floating(op, "precision", precision);
  check_shape(op, "right", right, {left.sizes[1], right.sizes[1]});
  check_shape(op, "output", output, {left.sizes[0], right.sizes[1]});
  if (bias.present()) check_floating_buffer(op, "bias", bias, right.sizes[1], Device{});
  check_contiguous_rows(op, "output", output);
  check_distinct_elements(op, "output", output);
  for (const ByteRange operand : {byte_range(left), byte_range(right), byte_range(bias)}) {
    if (operand.overlaps(byte_range(output))) {
      throw ArgumentError(op, "output", "apart from the operands", "memory that overlaps one");
    }
  }
}

gemm::Lines lines_of(const TensorView& matrix, int dimension, DType precision) {
  return {.data = matrix.data,
          .dtype = matrix.dtype,
          .precision = precision,
          .count = matrix.sizes.at(dimension),
          .line_stride = matrix.strides.at(dimension),
          .depth_stride = matrix.strides.at(1 - dimension)};
}

gemm::Job job_of(const Product& arguments) {
  validate(arguments);
  return {.left = lines_of(arguments.left, 0, arguments.precision),
          .right = lines_of(arguments.right, 1, arguments.precision),
          .depth = arguments.left.sizes[1],
          .bias = arguments.bias.data,
          .bias_dtype = arguments.bias.dtype,
          .output = arguments.output.data,
          .output_dtype = arguments.output.dtype,
          .output_stride = arguments.output.strides[0],
          .accumulate = arguments.accumulate,
          .has_vnni = has_vnni(host_backend()),
          .workers = thread_count()};
}

}  // namespace

std::int64_t workspace_bytes(const Product& arguments) {
  const gemm::Job job = job_of(arguments);
  return arguments.output.count() == 0 ? 0 : PUMICE_CPU_KERNEL(host_backend(), product_bytes)(job);
}

void multiply(const Product& arguments, const Buffer& workspace) {
  const gemm::Job job = job_of(arguments);
  if (arguments.output.count() == 0) return;
  const Backend backend = host_backend();
  check_workspace(op, workspace, PUMICE_CPU_KERNEL(backend, product_bytes)(job), Device{});
  PUMICE_CPU_KERNEL(backend, run_product)(job, workspace.data);
}

}  // namespace pumice
