#include "pumice/fp8.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "families.h"
#include "pumice/error.h"
#include "torch_interop.h"

namespace nb = nanobind;

namespace pumice::bindings {
namespace {

using OptionalName = std::optional<std::string_view>;

ScaledFormat format_named(std::string_view name, const char* op) {
  if (name == "e4m3") return ScaledFormat::e4m3;
  if (name == "e5m2") return ScaledFormat::e5m2;
  if (name == "float16") return ScaledFormat::float16;
  throw ArgumentError(op, "format", "e4m3, e5m2 or float16", name);
}

CastInput input_of(nb::handle values, OptionalName format, nb::handle scale, const char* op) {
  return {.values = view_of(values, op, "input"),
          .format = format ? std::optional(format_named(*format, op)) : std::nullopt,
          .scale = buffer_of(scale, op, "the input's scale")};
}

void measure(nb::handle values, OptionalName input_format, nb::handle input_scale, bool per_row,
             nb::handle amax) {
  const CastInput input = input_of(values, input_format, input_scale, "amax");
  const Buffer result = buffer_of(amax, "amax", "amax");
  run_on(input.values.device, measure_amax, input, per_row, result);
}

void cast(nb::handle values, OptionalName input_format, nb::handle input_scale,
          std::string_view format, bool per_row, bool amax_is_given, nb::handle history,
          nb::handle amax, nb::handle scale, nb::handle payload, nb::handle transposed,
          nb::handle rounded) {
  const char* op = "quantize";
  const ScaledCast arguments{.input = input_of(values, input_format, input_scale, op),
                             .format = format_named(format, op),
                             .per_row = per_row,
                             .amax_is_given = amax_is_given,
                             .history = buffer_of(history, op, "history"),
                             .amax = buffer_of(amax, op, "amax"),
                             .scale = buffer_of(scale, op, "scale"),
                             .payload = buffer_of(payload, op, "payload"),
                             .transposed = buffer_of(transposed, op, "transposed"),
                             .rounded = buffer_of(rounded, op, "rounded")};
  run_on(arguments.input.values.device, scaled_cast, arguments);
}

void sum(nb::handle payloads, std::string_view format, bool stacked, nb::handle scales,
         float factor, nb::handle output) {
  const char* op = "dequantize";
  const ScaledSum arguments{.payloads = view_of(payloads, op, "payloads"),
                            .format = format_named(format, op),
                            .stacked = stacked,
                            .scales = buffer_of(scales, op, "scales"),
                            .factor = factor,
                            .output = buffer_of(output, op, "output")};
  run_on(arguments.payloads.device, scaled_sum, arguments);
}

void record(nb::handle history, nb::handle amax) {
  const Buffer entries = buffer_of(history, "record_amax", "history");
  record_amax(entries, buffer_of(amax, "record_amax", "amax"), current_stream(entries.device));
}

}  // namespace

void bind_fp8(nb::module_& module) {
  const auto optional = nb::arg().none();
  const auto value = nb::arg();
  module.def("fp8_amax", &measure, value, optional, optional, value, value);
  module.def("fp8_cast", &cast, value, optional, optional, value, value, value, optional, value,
             value, optional, optional, optional);
  module.def("fp8_sum", &sum);
  module.def("fp8_record", &record);
}

}  // namespace pumice::bindings
