// Validates a call and runs the back end's kernel.
#include "pumice/batch_norm.h"

#include <limits>
#include <string>

#include "core/buffers.h"
#include "core/checks.h"
#include "ops/batch_norm/kernels.h"
#include "pumice/error.h"
#include "rows/arguments.h"

namespace pumice {
namespace {

constexpr const char* forward_name = "batch_norm";
constexpr const char* backward_name = "batch_norm_backward";

enum Use : std::uint8_t { read = 0, written = 1, required = 2, in_place = 4 };

// Turns each buffer into an operand, once it has been checked against the input and the others.
class Checker {
 public:
  Checker(const char* op, std::int64_t rows, std::int64_t channels, const Buffer& input)
      : op_(op), rows_(rows), channels_(channels), input_(input) {
    if (channels < 1 || channels > batch_norm_max_channels) {
      throw ArgumentError(op, "channels", "from 1 to " + std::to_string(batch_norm_max_channels),
                          std::to_string(channels));
    }
    if (rows < 0 || rows > std::numeric_limits<std::int64_t>::max() / 8 / channels) {
      throw ArgumentError(op, "rows", "a count that memory can hold", std::to_string(rows));
    }
    check_floating(op, "input", input.dtype);
  }

  rows::Operand matrix(const char* name, const Buffer& buffer, int use) {
    return operand(name, buffer, input_.dtype, rows_ * channels_, use);
  }
  rows::Operand vector(const char* name, const Buffer& buffer, int use) {
    if (buffer.present()) check_floating(op_, name, buffer.dtype);
    return operand(name, buffer, buffer.dtype, channels_, use);
  }
  float* coefficients(const Buffer& buffer, int use) {
    return static_cast<float*>(
        operand("coefficients", buffer, DType::float32, 4 * channels_, use | required).data);
  }

 private:
  rows::Operand operand(const char* name, const Buffer& buffer, DType dtype, std::int64_t count,
                        int use) {
    if (!buffer.present() && (use & required) == 0) return {};
    check_buffer(op_, name, buffer, dtype, count, input_.device);
    extents_.add(op_, {.name = name,
                       .bytes = byte_range(buffer),
                       .written = (use & written) != 0,
                       .may_be_in_place = (use & in_place) != 0});
    return {.data = buffer.data, .dtype = dtype};
  }

  const char* op_;
  std::int64_t rows_;
  std::int64_t channels_;
  Buffer input_;
  rows::Extents extents_;
};

batch_norm::Forward job_of(const BatchNormForward& given) {
  Checker check(forward_name, given.rows, given.channels, given.input);
  const bool from_batch = given.statistics == BatchStatistics::batch;
  const bool follows = given.next_mean.present() || given.next_var.present();
  if (from_batch && given.rows == 1) {
    throw ArgumentError(forward_name, "input", "more than 1 value per channel when training",
                        "one row");
  }
  if (follows && !from_batch) {
    throw ArgumentError(forward_name, "statistics", "the batch's, for next_mean and next_var",
                        "others");
  }
  if (!(given.eps >= 0)) {
    throw ArgumentError(forward_name, "eps", "at least 0", number_text(given.eps));
  }
  const int running = follows || given.statistics == BatchStatistics::running ? required : read;
  const int next = written | in_place | (follows ? required : read);
  return {.rows = given.rows,
          .channels = given.channels,
          .statistics = given.statistics,
          .relu = given.relu,
          .eps = given.eps,
          .momentum = given.momentum,
          .input = check.matrix("input", given.input, required | in_place),
          .residual = check.matrix("residual", given.residual, read),
          .weight = check.vector("weight", given.weight, read),
          .bias = check.vector("bias", given.bias, read),
          .running_mean = check.vector("running_mean", given.running_mean, running | in_place),
          .running_var = check.vector("running_var", given.running_var, running | in_place),
          .output = check.matrix("output", given.output, written | required | in_place),
          .next_mean = check.vector("next_mean", given.next_mean, next),
          .next_var = check.vector("next_var", given.next_var, next),
          .coefficients = check.coefficients(
              given.coefficients, given.statistics == BatchStatistics::recorded ? read : written)};
}

batch_norm::Backward job_of(const BatchNormBackward& given) {
  Checker check(backward_name, given.rows, given.channels, given.input);
  const bool had_both = given.relu && given.grad_residual.present();
  return {.rows = given.rows,
          .channels = given.channels,
          .batch_statistics = given.batch_statistics,
          .relu = given.relu,
          .grad_output = check.matrix("grad_output", given.grad_output, required),
          .input = check.matrix("input", given.input, required),
          .output = check.matrix("output", given.output, had_both ? required : read),
          .grad_input = check.matrix("grad_input", given.grad_input, written),
          .grad_residual = check.matrix("grad_residual", given.grad_residual, written),
          .grad_weight = check.vector("grad_weight", given.grad_weight, written),
          .grad_bias = check.vector("grad_bias", given.grad_bias, written),
          .coefficients = check.coefficients(given.coefficients, read)};
}

std::int64_t bytes_for(const batch_norm::Forward& job, Device device) {
  return PUMICE_KERNEL(backend_for(device), batch_norm_bytes)(
      job.rows, job.channels, job.statistics == BatchStatistics::batch);
}

std::int64_t bytes_for(const batch_norm::Backward& job, Device device) {
  return PUMICE_KERNEL(backend_for(device), batch_norm_bytes)(job.rows, job.channels,
                                                              job.needs_sums());
}

}  // namespace

std::int64_t workspace_bytes(const BatchNormForward& arguments) {
  return bytes_for(job_of(arguments), arguments.input.device);
}

std::int64_t workspace_bytes(const BatchNormBackward& arguments) {
  return bytes_for(job_of(arguments), arguments.input.device);
}

void batch_norm_forward(const BatchNormForward& arguments, const Buffer& workspace, Stream stream) {
  const batch_norm::Forward job = job_of(arguments);
  const Device device = arguments.input.device;
  check_device(forward_name, "stream", stream.device, device);
  check_workspace(forward_name, workspace, bytes_for(job, device), device);
  PUMICE_KERNEL(backend_for(device), run_batch_norm_forward)(job, workspace.data, stream);
}

void batch_norm_backward(const BatchNormBackward& arguments, const Buffer& workspace,
                         Stream stream) {
  const batch_norm::Backward job = job_of(arguments);
  const Device device = arguments.input.device;
  check_device(backward_name, "stream", stream.device, device);
  check_workspace(backward_name, workspace, bytes_for(job, device), device);
  PUMICE_KERNEL(backend_for(device), run_batch_norm_backward)(job, workspace.data, stream);
}

}  // namespace pumice
