#include "pumice/norm.h"

#include <memory>

#include "core/buffers.h"
#include "core/portable.h"
#include "families.h"
#include "torch_interop.h"

namespace nb = nanobind;

namespace pumice::bindings {
namespace {

struct alignas(64) CacheLine {
  std::byte bytes[64];
};

// One tensor holds each row's mean, for LayerNorm, and then each row's rstd.
template <class Arguments>
void split_statistics(Arguments& arguments, const Buffer& statistics) {
  arguments.rstd = statistics;
  if (arguments.kind != NormKind::layer || !statistics.present()) return;
  const std::int64_t rows = statistics.count / 2;
  arguments.mean = part_of(statistics, 0, rows);
  arguments.rstd = part_of(statistics, rows, rows);
}

// Only on CUDA is the workspace a tensor. On the CPU that would add some microseconds.
template <class Arguments>
void run(void (*operation)(const Arguments&, const Buffer&, Stream), const Arguments& arguments,
         nb::handle like, const TensorView& view, const char* op) {
  const std::int64_t bytes = workspace_bytes(arguments);
  Buffer workspace;
  nb::object tensor;
  std::unique_ptr<CacheLine[]> lines;
  if (bytes > 0 && view.device.kind == Device::Kind::cuda) {
    tensor = new_workspace(like, view.dtype, bytes);
    workspace = buffer_of(tensor, op, "workspace");
  } else if (bytes > 0) {
    lines = std::make_unique_for_overwrite<CacheLine[]>(ceil_div(bytes, sizeof(CacheLine)));
    workspace = {.data = lines.get(), .count = bytes, .dtype = DType::uint8};
  }
  run_on(view.device, operation, arguments, workspace);
}

void forward(nb::handle input, nb::handle residual, nb::handle weight, nb::handle bias,
             nb::handle output, nb::handle sum, nb::handle statistics, std::int64_t width,
             double eps, bool centered, bool round_each_step) {
  const char* op = centered ? "layer_norm" : "rms_norm";
  NormForward arguments{.kind = centered ? NormKind::layer : NormKind::rms,
                        .width = width,
                        .eps = eps,
                        .round_each_step = round_each_step,
                        .input = view_of(input, op, "input"),
                        .residual = optional_view_of(residual, op, "residual"),
                        .weight = buffer_of(weight, op, "weight"),
                        .bias = buffer_of(bias, op, "bias"),
                        .output = buffer_of(output, op, "output"),
                        .sum = buffer_of(sum, op, "sum")};
  split_statistics(arguments, buffer_of(statistics, op, "statistics"));
  run(norm_forward, arguments, input, arguments.input, op);
}

void backward(nb::handle grad_output, nb::handle grad_sum, nb::handle saved, nb::handle statistics,
              nb::handle weight, nb::handle bias, nb::handle grad_input, nb::handle grad_weight,
              nb::handle grad_bias, std::int64_t width, bool centered, bool from_output) {
  const char* op = centered ? "layer_norm_backward" : "rms_norm_backward";
  NormBackward arguments{.kind = centered ? NormKind::layer : NormKind::rms,
                         .width = width,
                         .from_output = from_output,
                         .grad_output = view_of(grad_output, op, "grad_output"),
                         .grad_sum = optional_view_of(grad_sum, op, "grad_sum"),
                         .saved = view_of(saved, op, "saved"),
                         .weight = buffer_of(weight, op, "weight"),
                         .bias = buffer_of(bias, op, "bias"),
                         .grad_input = buffer_of(grad_input, op, "grad_input"),
                         .grad_weight = buffer_of(grad_weight, op, "grad_weight"),
                         .grad_bias = buffer_of(grad_bias, op, "grad_bias")};
  split_statistics(arguments, buffer_of(statistics, op, "statistics"));
  if (from_output) arguments.mean = {};
  run(norm_backward, arguments, saved, arguments.saved, op);
}

}  // namespace

void bind_norm(nb::module_& module) {
  const auto tensor = nb::arg().none();
  const auto value = nb::arg();
  module.def("norm_forward", &forward, tensor, tensor, tensor, tensor, tensor, tensor, tensor,
             value, value, value, value);
  module.def("norm_backward", &backward, tensor, tensor, tensor, tensor, tensor, tensor, tensor,
             tensor, tensor, value, value, value);
}

}  // namespace pumice::bindings
