#include "formats/floating.h"

#include "floating_kernel.h"

namespace pumice::PUMICE_TARGET {
namespace {

template <class Format>
void apply_to_vector_at(const FormatCall& call, int i) {
  using Storage = Format::Storage;
  const auto* values = static_cast<const float*>(call.from);
  auto* results = static_cast<float*>(call.to);
  UInts noise{};
  switch (call.operation) {
    case FormatOperation::nearest:
      store(results + i, Format::nearest(load(values + i)));
      break;
    case FormatOperation::stochastic:
      memcpy(&noise, call.noise + i, sizeof noise);
      store(results + i, Format::stochastic(load(values + i), noise));
      break;
    case FormatOperation::load:
      store(results + i, Format::load(static_cast<const Storage*>(call.from) + i));
      break;
    case FormatOperation::store:
      Format::store(static_cast<Storage*>(call.to) + i, load(values + i));
      break;
    case FormatOperation::store_exact:
      Format::store_exact(static_cast<Storage*>(call.to) + i, load(values + i));
      break;
  }
}

template <class Format>
void apply_to_lane_at(const FormatCall& call, int i) {
  using Storage = Format::Storage;
  const auto* values = static_cast<const float*>(call.from);
  auto* results = static_cast<float*>(call.to);
  switch (call.operation) {
    case FormatOperation::nearest:
      results[i] = Format::nearest(values[i]);
      break;
    case FormatOperation::stochastic:
      results[i] = Format::stochastic(values[i], call.noise[i]);
      break;
    case FormatOperation::load:
      results[i] = Format::decode(static_cast<const Storage*>(call.from)[i]);
      break;
    case FormatOperation::store:
    case FormatOperation::store_exact:
      static_cast<Storage*>(call.to)[i] = Format::encode(values[i]);
      break;
  }
}

}  // namespace

void apply_format(const FormatCall& call) {
  with_format(call.dtype, [&]<class Format>(Format /*format*/) {
    if (call.by_vector) {
      for (int i = 0; i < call.count; i += lanes) apply_to_vector_at<Format>(call, i);
    } else {
      for (int i = 0; i < call.count; ++i) apply_to_lane_at<Format>(call, i);
    }
  });
}

}  // namespace pumice::PUMICE_TARGET
