#include "optim/engine/packing.h"

#include "core/checks.h"
#include "formats/noise.h"
#include "pumice/error.h"

namespace pumice::optim {
namespace {

// Its layout, if it needs one, is the job's only one.
Operand operand_of(const TensorView& view) {
  return {.data = view.data, .layout = view.is_contiguous() ? -1 : 0, .dtype = view.dtype};
}

void convert(std::string_view op, const TensorView& weight, const Buffer& remainders,
             const Buffer& values, bool splits, void* stream) {
  check_buffer(op, "the values", values, DType::float32, weight.count(), weight.device);
  check_distinct_elements(op, "a parameter", weight);
  const RemainderJob job{.weight = operand_of(weight),
                         .layout = strides_of(weight),
                         .remainders = checked_remainders(op, weight, remainders),
                         .values = static_cast<float*>(values.data),
                         .count = weight.count(),
                         .splits = splits};
  PUMICE_KERNEL(backend_for(weight.device), convert_weight)(
      job, {.device = weight.device, .handle = stream});
}

}  // namespace

void pack_gradient(std::string_view op, const TensorView& gradient, const Buffer& codes,
                   const Buffer& scales, bool adds, std::uint64_t noise_key, void* stream) {
  check_floating(op, "a gradient", gradient.dtype);
  const Moment packed{.codec = Codec::tapered_signed, .values = codes, .scales = scales};
  const PackJob job{.gradient = operand_of(gradient),
                    .layout = strides_of(gradient),
                    .packed = checked_moment(op, packed, gradient.count(), gradient.device),
                    .count = gradient.count(),
                    .noise_key = derive_key(1, noise_key),
                    .adds = adds};
  PUMICE_KERNEL(backend_for(gradient.device), pack_tiles)(
      job, {.device = gradient.device, .handle = stream});
}

std::int8_t* checked_remainders(std::string_view op, const TensorView& weight,
                                const Buffer& remainders) {
  if (weight.dtype != DType::bfloat16 && weight.dtype != DType::float16) {
    throw ArgumentError(op, "a weight with remainders", "bfloat16 or float16",
                        to_string(weight.dtype));
  }
  check_buffer(op, "a weight's remainders", remainders, DType::int8, weight.count(), weight.device);
  return static_cast<std::int8_t*>(remainders.data);
}

void split_weight(std::string_view op, const Buffer& values, const TensorView& weight,
                  const Buffer& remainders, void* stream) {
  convert(op, weight, remainders, values, true, stream);
}

void join_weight(std::string_view op, const TensorView& weight, const Buffer& remainders,
                 const Buffer& values, void* stream) {
  convert(op, weight, remainders, values, false, stream);
}

}  // namespace pumice::optim
