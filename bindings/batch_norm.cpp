#include "pumice/batch_norm.h"

#include "core/buffers.h"
#include "families.h"
#include "torch_interop.h"

namespace nb = nanobind;

namespace pumice::bindings {
namespace {

template <class Arguments>
void run(void (*operation)(const Arguments&, const Buffer&, Stream), const Arguments& arguments,
         nb::handle input, const char* op) {
  const std::int64_t bytes = workspace_bytes(arguments);
  const Device device = arguments.input.device;
  if (device.kind == Device::Kind::cuda) {
    const nb::object scratch = new_workspace(input, arguments.input.dtype, bytes);
    run_on(device, operation, arguments, own_buffer_of(scratch, op, "workspace"));
    return;
  }
  const PooledBlock scratch(bytes);
  run_on(device, operation, arguments,
         Buffer{.data = scratch.data(), .count = bytes, .dtype = DType::uint8});
}

// `next` holds the next running mean, and then the variance.
void forward(nb::handle input, nb::handle residual, nb::handle weight, nb::handle bias,
             nb::handle running_mean, nb::handle running_var, nb::handle output,
             nb::handle coefficients, nb::handle next, std::int64_t rows, std::int64_t channels,
             BatchStatistics statistics, bool relu, double momentum, double eps) {
  const char* op = "batch_norm";
  BatchNormForward arguments{.rows = rows,
                             .channels = channels,
                             .statistics = statistics,
                             .relu = relu,
                             .eps = eps,
                             .momentum = momentum,
                             .input = buffer_of(input, op, "input"),
                             .residual = buffer_of(residual, op, "residual"),
                             .weight = buffer_of(weight, op, "weight"),
                             .bias = buffer_of(bias, op, "bias"),
                             .running_mean = buffer_of(running_mean, op, "running_mean"),
                             .running_var = buffer_of(running_var, op, "running_var"),
                             .output = buffer_of(output, op, "output"),
                             .coefficients = buffer_of(coefficients, op, "coefficients")};
  if (const Buffer both = buffer_of(next, op, "next"); both.present()) {
    arguments.next_mean = part_of(both, 0, both.count / 2);
    arguments.next_var = part_of(both, both.count / 2, both.count / 2);
  }
  run(batch_norm_forward, arguments, input, op);
}

void backward(nb::handle grad_output, nb::handle input, nb::handle output, nb::handle coefficients,
              nb::handle grad_input, nb::handle grad_residual, nb::handle grad_weight,
              nb::handle grad_bias, std::int64_t rows, std::int64_t channels, bool batch_statistics,
              bool relu) {
  const char* op = "batch_norm_backward";
  const BatchNormBackward arguments{.rows = rows,
                                    .channels = channels,
                                    .batch_statistics = batch_statistics,
                                    .relu = relu,
                                    .grad_output = buffer_of(grad_output, op, "grad_output"),
                                    .input = buffer_of(input, op, "input"),
                                    .output = buffer_of(output, op, "output"),
                                    .coefficients = buffer_of(coefficients, op, "coefficients"),
                                    .grad_input = buffer_of(grad_input, op, "grad_input"),
                                    .grad_residual = buffer_of(grad_residual, op, "grad_residual"),
                                    .grad_weight = buffer_of(grad_weight, op, "grad_weight"),
                                    .grad_bias = buffer_of(grad_bias, op, "grad_bias")};
  run(batch_norm_backward, arguments, input, op);
}

}  // namespace

void bind_batch_norm(nb::module_& module) {
  nb::enum_<BatchStatistics>(module, "BatchStatistics")
      .value("batch", BatchStatistics::batch)
      .value("running", BatchStatistics::running)
      .value("recorded", BatchStatistics::recorded);
  module.attr("batch_norm_max_channels") = batch_norm_max_channels;
  const auto tensor = nb::arg().none();
  const auto value = nb::arg();
  module.def("batch_norm_forward", &forward, tensor, tensor, tensor, tensor, tensor, tensor, tensor,
             tensor, tensor, value, value, value, value, value, value);
  module.def("batch_norm_backward", &backward, tensor, tensor, tensor, tensor, tensor, tensor,
             tensor, tensor, value, value, value, value);
}

}  // namespace pumice::bindings
