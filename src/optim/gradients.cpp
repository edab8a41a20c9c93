#include "optim/gradients.h"

#include <utility>

#include "core/checks.h"
#include "pumice/error.h"

namespace pumice::optim {
namespace {

std::int64_t chunk_sum_bytes(const TensorList<GradientEntry>& list) {
  return round_up(list.chunk_count * std::int64_t{sizeof(double)}, 16);
}

}  // namespace

void check_gradient(std::string_view op, const TensorView& gradient, const Scaling& scaling,
                    Device device) {
  if (scaling.encoding == Encoding::plain) {
    check_floating(op, "a gradient", gradient.dtype);
  } else if (gradient.dtype != DType::uint8) {
    throw ArgumentError(op, "an FP8 gradient", "stored as uint8", to_string(gradient.dtype));
  }
  check_device(op, "a gradient", gradient.device, device);
  if (scaling.scale.present() || scaling.encoding != Encoding::plain) {
    check_buffer(op, "a gradient's scale", scaling.scale, DType::float32, 1, device);
  }
}

Gradients::Gradients(std::string op, Device device, bool writable)
    : op_(std::move(op)),
      device_(device),
      backend_(backend_for(device)),
      writable_(writable),
      tensors_(backend_) {}

void Gradients::add(const TensorView& gradient, const Scaling& scaling) {
  check_gradient(op_, gradient, scaling, device_);
  if (writable_ && scaling.scale.present()) {
    throw ArgumentError(op_, "a gradient", "without a scale", "a scaled one");
  }
  if (writable_) check_distinct_elements(op_, "a gradient", gradient);
  tensors_.add({.gradient = tensors_.operand(gradient, scaling.encoding),
                .scale = static_cast<const float*>(scaling.scale.data),
                .count = gradient.count()});
}

std::int64_t Gradients::workspace_bytes() const {
  const TensorList<GradientEntry> list = tensors_.list();
  return chunk_sum_bytes(list) + (runs_cuda_kernels(backend_) ? list.bytes() : 0);
}

GradientJob Gradients::job(const Buffer& workspace) const {
  check_workspace(op_, workspace, workspace_bytes(), device_);
  const TensorList<GradientEntry> list = tensors_.list();
  return {.list = list,
          .chunk_sums = static_cast<double*>(workspace.data),
          .list_copy = static_cast<char*>(workspace.data) + chunk_sum_bytes(list)};
}

void Gradients::sum_squares(const Buffer& sums, const Buffer& workspace, void* stream) const {
  const GradientJob work = job(workspace);
  check_buffer(op_, "sums", sums, DType::float64, work.list.entry_count, device_);
  if (work.list.entry_count == 0) return;
  PUMICE_KERNEL(backend_, sum_squares)
  (work, static_cast<double*>(sums.data), {.device = device_, .handle = stream});
}

void Gradients::scale(const Buffer& factor, const Buffer& workspace, void* stream) const {
  if (!writable_) throw ArgumentError(op_, "the gradients", "writable", "read-only ones");
  const GradientJob work = job(workspace);
  check_buffer(op_, "factor", factor, DType::float32, 1, device_);
  if (work.list.chunk_count == 0) return;
  PUMICE_KERNEL(backend_, scale_gradients)
  (work, static_cast<const float*>(factor.data), {.device = device_, .handle = stream});
}

}  // namespace pumice::optim
