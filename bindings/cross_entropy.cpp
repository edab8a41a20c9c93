#include "pumice/cross_entropy.h"

#include "families.h"
#include "torch_interop.h"

namespace nb = nanobind;

namespace pumice::bindings {
namespace {

LogitSlice slice_of(const char* op, nb::handle logits, nb::handle target, nb::handle class_weight,
                    std::int64_t first_word, double logit_scale, double soft_cap) {
  return {.logits = view_of(logits, op, "logits"),
          .target = buffer_of(target, op, "target"),
          .class_weight = buffer_of(class_weight, op, "class_weight"),
          .first_word = first_word,
          .logit_scale = logit_scale,
          .soft_cap = soft_cap};
}

void measure(nb::handle logits, nb::handle target, nb::handle class_weight, nb::handle statistics,
             std::int64_t first_word, double logit_scale, double soft_cap) {
  const char* op = "cross_entropy_measure";
  const LogitSlice slice =
      slice_of(op, logits, target, class_weight, first_word, logit_scale, soft_cap);
  run_on(slice.logits.device, cross_entropy_measure, slice,
         buffer_of(statistics, op, "statistics"));
}

void gradient(nb::handle logits, nb::handle target, nb::handle class_weight, nb::handle statistics,
              nb::handle factors, nb::handle grad, std::int64_t first_word, double logit_scale,
              double soft_cap) {
  const char* op = "cross_entropy_gradient";
  const LogitSlice slice =
      slice_of(op, logits, target, class_weight, first_word, logit_scale, soft_cap);
  run_on(slice.logits.device, cross_entropy_gradient, slice,
         buffer_of(statistics, op, "statistics"), buffer_of(factors, op, "factors"),
         view_of(grad, op, "grad"));
}

}  // namespace

void bind_cross_entropy(nb::module_& module) {
  const auto tensor = nb::arg().none();
  const auto value = nb::arg();
  module.def("cross_entropy_measure", &measure, tensor, tensor, tensor, tensor, value, value,
             value);
  module.def("cross_entropy_gradient", &gradient, tensor, tensor, tensor, tensor, tensor, tensor,
             value, value, value);
}

}  // namespace pumice::bindings
