#include "pumice/attention.h"

#include "families.h"
#include "torch_interop.h"

namespace nb = nanobind;

namespace pumice::bindings {
namespace {

constexpr const char* op = "attention";

// The backward pass, if there are gradients.
void attend(nb::handle query, nb::handle key, nb::handle value, nb::handle mask, nb::handle output,
            nb::handle statistics, double scale, bool causal, std::int64_t window, double dropout,
            std::uint64_t seed, nb::handle grad_output, nb::handle grad_query, nb::handle grad_key,
            nb::handle grad_value) {
  const AttentionForward forward{.query = view_of(query, op, "query"),
                                 .key = view_of(key, op, "key"),
                                 .value = view_of(value, op, "value"),
                                 .mask = optional_view_of(mask, op, "mask"),
                                 .scale = scale,
                                 .causal = causal,
                                 .window = window,
                                 .dropout = dropout,
                                 .seed = seed,
                                 .output = view_of(output, op, "output"),
                                 .statistics = buffer_of(statistics, op, "statistics")};
  if (grad_output.is_none()) {
    run_on_host(attention_forward, forward);
    return;
  }
  run_on_host(attention_backward,
              AttentionBackward{.forward = forward,
                                .grad_output = view_of(grad_output, op, "grad_output"),
                                .grad_query = view_of(grad_query, op, "grad_query"),
                                .grad_key = view_of(grad_key, op, "grad_key"),
                                .grad_value = view_of(grad_value, op, "grad_value")});
}

}  // namespace

void bind_attention(nb::module_& module) {
  const auto tensor = nb::arg().none();
  const auto value = nb::arg();
  module.def("attention", &attend, tensor, tensor, tensor, tensor, tensor, tensor, value, value,
             value, value, value, tensor, tensor, tensor, tensor);
}

}  // namespace pumice::bindings
