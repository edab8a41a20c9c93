#include "optim/engine/gradients.h"

#include <utility>

#include "core/checks.h"
#include "core/scratch.h"
#include "pumice/error.h"

namespace pumice::optim {
namespace {

// Points the job at its parts of `workspace`, which may be null, and returns their size.
std::int64_t lay_out(GradientJob& job, void* workspace, Backend backend) {
  WorkspaceScratch scratch(workspace);
  job.chunk_sums = scratch.take<double>(job.list.chunk_count);
  job.list_copy = scratch.take<char>(runs_cuda_kernels(backend) ? job.list.bytes() : 0);
  return scratch.bytes_taken();
}

}  // namespace

void check_gradient(std::string_view op, const TensorView& gradient, const Scaling& scaling,
                    Device device) {
  const bool is_packed = scaling.encoding == Encoding::tapered;
  if (scaling.encoding == Encoding::plain) {
    check_floating(op, "a gradient", gradient.dtype);
  } else if (is_packed) {
    check_dtype(op, "a packed gradient", gradient.dtype, DType::int8);
  } else if (gradient.dtype != DType::uint8) {
    throw ArgumentError(op, "an FP8 gradient", "stored as uint8", to_string(gradient.dtype));
  }
  check_device(op, "a gradient", gradient.device, device);
  if (scaling.scale.present() || scaling.encoding != Encoding::plain) {
    check_buffer(op, "a gradient's scale", scaling.scale, DType::float32,
                 is_packed ? ceil_div(gradient.count(), tile_size) : 1, device);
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
  tensors_.add({.gradient = scaling.of(tensors_.operand(gradient)),
                .scale = scaling.whole_scale(),
                .count = gradient.count()});
}

std::int64_t Gradients::workspace_bytes() const {
  GradientJob work{.list = tensors_.list()};
  return lay_out(work, nullptr, backend_);
}

GradientJob Gradients::job(const Buffer& workspace) const {
  check_workspace(op_, workspace, workspace_bytes(), device_);
  GradientJob work{.list = tensors_.list()};
  lay_out(work, workspace.data, backend_);
  return work;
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
