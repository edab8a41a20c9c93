#include "pumice/cross_entropy.h"

#include <cmath>
#include <limits>

#include "core/checks.h"
#include "ops/cross_entropy/kernels.h"
#include "pumice/error.h"
#include "rows/arguments.h"

namespace pumice {
namespace {

using rows::Access;

void check_settings(const char* op, const LogitSlice& slice) {
  using Limits = std::numeric_limits<float>;
  if (slice.first_word < 0) {
    throw ArgumentError(op, "first_word", "zero or more", std::to_string(slice.first_word));
  }
  if (!(std::abs(slice.logit_scale) <= Limits::max())) {
    throw ArgumentError(op, "logit_scale", "finite", number_text(slice.logit_scale));
  }
  const bool caps = slice.soft_cap >= Limits::min() && slice.soft_cap <= Limits::max();
  if (!caps && slice.soft_cap != 0) {
    throw ArgumentError(op, "soft_cap", "positive and finite, or zero for none",
                        number_text(slice.soft_cap));
  }
}

rows::Arguments check_slice(const char* op, const LogitSlice& slice, const Buffer& statistics,
                            Access access, Stream stream) {
  const TensorView& logits = slice.logits;
  if (logits.rank != 2) {
    throw ArgumentError(op, "logits", "of shape [tokens, words]", to_string(logits.shape()));
  }
  check_settings(op, slice);
  rows::Arguments arguments(op, "logits", logits, stream);
  std::optional<TensorView> class_weight;
  if (const Buffer& weight = slice.class_weight; weight.present()) {
    check_buffer(op, "class_weight", weight, DType::float32, logits.sizes[1], logits.device);
    class_weight = TensorView::contiguous(weight.data, weight.dtype, {weight.count}, weight.device);
  }
  arguments.add_broadcast("class_weight", class_weight, logits.sizes[1]);
  arguments.check_per_row("target", slice.target, DType::int64, 1, Access::read);
  arguments.check_per_row("statistics", statistics, DType::float32, 4, access);
  return arguments;
}

cross_entropy::Slice for_kernels(const LogitSlice& slice, const Buffer& statistics) {
  return {.targets = static_cast<const std::int64_t*>(slice.target.data),
          .first_word = slice.first_word,
          .scale = static_cast<float>(slice.logit_scale),
          .cap = static_cast<float>(slice.soft_cap),
          .inverse_cap = slice.soft_cap > 0 ? static_cast<float>(1 / slice.soft_cap) : 0,
          .statistics = static_cast<cross_entropy::Statistics*>(statistics.data)};
}

}  // namespace

void cross_entropy_measure(const LogitSlice& slice, const Buffer& statistics, Stream stream) {
  const rows::Arguments arguments =
      check_slice("cross_entropy_measure", slice, statistics, Access::write, stream);
  PUMICE_KERNEL(backend_for(stream.device), run_cross_entropy_measure)(
      arguments.row_set(), for_kernels(slice, statistics), stream);
}

void cross_entropy_gradient(const LogitSlice& slice, const Buffer& statistics,
                            const Buffer& factors, const TensorView& grad, Stream stream) {
  rows::Arguments arguments =
      check_slice("cross_entropy_gradient", slice, statistics, Access::read, stream);
  arguments.check_per_row("factors", factors, DType::float32, 3, Access::read);
  arguments.add("grad", grad, Access::write_maybe_in_place);
  PUMICE_KERNEL(backend_for(stream.device), run_cross_entropy_gradient)(
      arguments.row_set(), for_kernels(slice, statistics),
      static_cast<const cross_entropy::Factors*>(factors.data), stream);
}

}  // namespace pumice
