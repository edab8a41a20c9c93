#include "ops/norm/validation.h"

#include <cstring>
#include <limits>
#include <string>

#include "core/buffers.h"
#include "core/checks.h"
#include "core/strides.h"
#include "pumice/error.h"
#include "rows/arguments.h"

namespace pumice::norm {
namespace {

// Checks operands against the one that sets the shape and device, and against each other.
class Checker {
 public:
  Checker(const char* op, const char* name, const TensorView& leader, std::int64_t width)
      : op_(op), leader_(leader), width_(width), elements_(leader.count()) {
    view(name, leader);
    if (width < 0 || (elements_ > 0 && (width == 0 || elements_ % width != 0))) {
      throw ArgumentError(op, "width", "a divisor of " + std::to_string(elements_) + " elements",
                          std::to_string(width));
    }
  }

  void non_negative(const char* name, double value) const {
    if (value >= 0 && value <= std::numeric_limits<float>::max()) return;
    throw ArgumentError(op_, name, "finite and not negative", number_text(value));
  }

  void absent(const char* name, const Buffer& buffer, const char* when) const {
    if (buffer.present()) throw ArgumentError(op_, name, std::string("absent ") + when, "a buffer");
  }

  void dtype(const char* name, DType given, DType expected) const {
    check_dtype(op_, name, given, expected);
  }

  void view(const char* name, const TensorView& view) {
    rows::check_view(op_, name, view, leader_.shape(), leader_.device);
    extents_.add(op_, {name, byte_range(view), false, view.is_contiguous()});
  }

  void parameter(const char* name, const Buffer& buffer, bool written) {
    if (!buffer.present()) return;
    check_floating(op_, name, buffer.dtype);
    check(name, buffer, buffer.dtype, width_, written, false);
  }

  void statistic(const char* name, const Buffer& buffer, bool written) {
    if (written && !buffer.present()) return;
    check(name, buffer, DType::float32, width_ == 0 ? 0 : elements_ / width_, written, false);
  }

  void result(const char* name, const Buffer& buffer, DType dtype, bool may_be_in_place) {
    check_floating(op_, name, dtype);
    check(name, buffer, dtype, elements_, true, may_be_in_place);
  }

 private:
  void check(const char* name, const Buffer& buffer, DType dtype, std::int64_t count, bool written,
             bool may_be_in_place) {
    if (count == 0 && !buffer.present()) return;
    check_buffer(op_, name, buffer, dtype, count, leader_.device);
    extents_.add(op_, {name, byte_range(buffer), written, may_be_in_place});
  }

  const char* op_;
  const TensorView& leader_;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  std::int64_t width_;
  std::int64_t elements_;
  rows::Extents extents_;
};

template <class Bits>
std::int64_t first_zero(const Buffer& buffer) {
  for (std::int64_t i = 0; i < buffer.count; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, static_cast<const char*>(buffer.data) + (i * sizeof bits), sizeof bits);
    if (static_cast<Bits>(bits << 1U) == 0) return i;
  }
  return -1;
}

}  // namespace

const char* name_of(const NormForward& arguments) {
  return arguments.kind == NormKind::layer ? "layer_norm" : "rms_norm";
}

const char* name_of(const NormBackward& arguments) {
  return arguments.kind == NormKind::layer ? "layer_norm_backward" : "rms_norm_backward";
}

void validate(const NormForward& arguments) {
  const TensorView& input = arguments.input;
  Checker check(name_of(arguments), "input", input, arguments.width);
  check.non_negative("eps", arguments.eps);
  if (arguments.residual) {
    check.view("residual", *arguments.residual);
    const bool alike = arguments.residual->dtype == input.dtype;
    check.result("sum", arguments.sum, alike ? input.dtype : DType::float32, true);
  } else {
    check.absent("sum", arguments.sum, "without a residual");
  }
  check.parameter("weight", arguments.weight, false);
  check.parameter("bias", arguments.bias, false);
  check.result("output", arguments.output, arguments.output.dtype, true);
  if (arguments.kind == NormKind::rms) check.absent("mean", arguments.mean, "for RMSNorm");
  check.statistic("mean", arguments.mean, true);
  check.statistic("rstd", arguments.rstd, true);
}

void validate(const NormBackward& arguments) {
  const TensorView& saved = arguments.saved;
  const Buffer& grad_input = arguments.grad_input;
  Checker check(name_of(arguments), "saved", saved, arguments.width);
  check.view("grad_output", arguments.grad_output);
  if (arguments.from_output) check.dtype("grad_output", arguments.grad_output.dtype, saved.dtype);
  check.parameter("weight", arguments.weight, false);
  check.parameter("bias", arguments.bias, false);
  if (arguments.kind == NormKind::rms || arguments.from_output) {
    check.absent("mean", arguments.mean, "for RMSNorm and with from_output");
  } else {
    check.statistic("mean", arguments.mean, false);
  }
  check.statistic("rstd", arguments.rstd, false);

  if (grad_input.present() || arguments.grad_sum) {
    check.result("grad_input", grad_input, arguments.from_output ? grad_input.dtype : saved.dtype,
                 false);
  }
  if (arguments.grad_sum) {
    check.view("grad_sum", *arguments.grad_sum);
    check.dtype("grad_sum", arguments.grad_sum->dtype, grad_input.dtype);
  }
  check.parameter("grad_weight", arguments.grad_weight, true);
  check.parameter("grad_bias", arguments.grad_bias, true);
}

void check_output_is_invertible(const NormBackward& arguments) {
  const Buffer& weight = arguments.weight;
  if (!arguments.from_output || !weight.present()) return;
  const std::int64_t zero = weight.dtype == DType::float32 ? first_zero<std::uint32_t>(weight)
                                                           : first_zero<std::uint16_t>(weight);
  if (zero >= 0) {
    throw ArgumentError(name_of(arguments), "weight",
                        "free of zeros in the memory-efficient mode, which divides by it",
                        "a zero at index " + std::to_string(zero));
  }
}

}  // namespace pumice::norm
