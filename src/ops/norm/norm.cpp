// Validates a call, packs its strided views into the workspace and runs the back end's kernel.
#include "pumice/norm.h"

#include "core/checks.h"
#include "ops/norm/kernels.h"
#include "ops/norm/validation.h"

namespace pumice {
namespace {

rows::Operand operand_of(const Buffer& buffer) {
  return buffer.present() ? rows::Operand{buffer.data, buffer.dtype} : rows::Operand{};
}

rows::Operand operand_of(const std::optional<TensorView>& view) {
  return view ? rows::Operand{view->data, view->dtype} : rows::Operand{};
}

std::int64_t rows_of(const TensorView& view, std::int64_t width) {
  return width == 0 ? 0 : view.count() / width;
}

norm::Forward problem_of(const NormForward& arguments) {
  return {.rows = rows_of(arguments.input, arguments.width),
          .width = arguments.width,
          .centered = arguments.kind == NormKind::layer,
          .round_each_step = arguments.round_each_step,
          .eps = static_cast<float>(arguments.eps),
          .input = operand_of(arguments.input),
          .residual = operand_of(arguments.residual),
          .weight = operand_of(arguments.weight),
          .bias = operand_of(arguments.bias),
          .output = operand_of(arguments.output),
          .sum = operand_of(arguments.sum),
          .mean = static_cast<float*>(arguments.mean.data),
          .rstd = static_cast<float*>(arguments.rstd.data)};
}

norm::Backward problem_of(const NormBackward& arguments) {
  return {.rows = rows_of(arguments.saved, arguments.width),
          .width = arguments.width,
          .centered = arguments.kind == NormKind::layer,
          .from_output = arguments.from_output,
          .grad_output = operand_of(arguments.grad_output),
          .grad_sum = operand_of(arguments.grad_sum),
          .saved = operand_of(arguments.saved),
          .weight = operand_of(arguments.weight),
          .bias = operand_of(arguments.bias),
          .grad_input = operand_of(arguments.grad_input),
          .grad_weight = operand_of(arguments.grad_weight),
          .grad_bias = operand_of(arguments.grad_bias),
          .mean = static_cast<const float*>(arguments.mean.data),
          .rstd = static_cast<const float*>(arguments.rstd.data)};
}

std::int64_t packed_bytes(const std::optional<TensorView>& view) {
  if (!view || view->is_contiguous()) return 0;
  return round_up(view->count() * size_of(view->dtype), 64);
}

// Hands out the front of the workspace for contiguous copies.
class Packer {
 public:
  Packer(const char* op, Device device, const Buffer& workspace, std::int64_t bytes, Stream stream)
      : next_(static_cast<char*>(workspace.data)), stream_(stream) {
    check_device(op, "stream", stream.device, device);
    check_workspace(op, workspace, bytes, device);
  }

  void pack(const std::optional<TensorView>& view, rows::Operand& operand) {
    if (!view || view->is_contiguous()) return;
    PUMICE_KERNEL(backend_for(stream_.device), run_norm_packing)(
        {operand, strides_of(*view), view->count(), next_}, stream_);
    operand.data = next_;
    next_ += packed_bytes(view);
  }

  [[nodiscard]] float* rest() const { return reinterpret_cast<float*>(next_); }

 private:
  char* next_;
  Stream stream_;
};

}  // namespace

std::int64_t workspace_bytes(const NormForward& arguments) {
  norm::validate(arguments);
  const Device device = arguments.input.device;
  const auto floats = PUMICE_KERNEL(backend_for(device), norm_forward_floats);
  if (arguments.input.count() == 0) return 0;
  return packed_bytes(arguments.input) + packed_bytes(arguments.residual) +
         (size_of(DType::float32) * floats(problem_of(arguments), device));
}

std::int64_t workspace_bytes(const NormBackward& arguments) {
  norm::validate(arguments);
  const Device device = arguments.saved.device;
  const auto floats = PUMICE_KERNEL(backend_for(device), norm_backward_floats);
  if (arguments.width == 0) return 0;
  return packed_bytes(arguments.grad_output) + packed_bytes(arguments.grad_sum) +
         packed_bytes(arguments.saved) +
         (size_of(DType::float32) * floats(problem_of(arguments), device));
}

void norm_forward(const NormForward& arguments, const Buffer& workspace, Stream stream) {
  Packer packer(norm::name_of(arguments), arguments.input.device, workspace,
                workspace_bytes(arguments), stream);
  norm::Forward problem = problem_of(arguments);
  if (problem.rows == 0) return;
  packer.pack(arguments.input, problem.input);
  packer.pack(arguments.residual, problem.residual);
  PUMICE_KERNEL(backend_for(stream.device), run_norm_forward)(problem, packer.rest(), stream);
}

void norm_backward(const NormBackward& arguments, const Buffer& workspace, Stream stream) {
  Packer packer(norm::name_of(arguments), arguments.saved.device, workspace,
                workspace_bytes(arguments), stream);
  norm::Backward problem = problem_of(arguments);
  if (problem.width == 0) return;
  if (stream.device.kind == Device::Kind::cpu) norm::check_output_is_invertible(arguments);
  packer.pack(arguments.grad_output, problem.grad_output);
  packer.pack(arguments.grad_sum, problem.grad_sum);
  packer.pack(arguments.saved, problem.saved);
  PUMICE_KERNEL(backend_for(stream.device), run_norm_backward)(problem, packer.rest(), stream);
}

}  // namespace pumice
