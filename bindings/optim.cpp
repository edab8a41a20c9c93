#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "families.h"
#include "optim/engine/gradients.h"
#include "optim/engine/packing.h"
#include "optim/engine/step.h"
#include "optim/engine/table_code.h"
#include "pumice/error.h"
#include "torch_interop.h"

namespace nb = nanobind;

namespace pumice::bindings {
namespace {

using optim::Codec;
using optim::Encoding;
using optim::Options;
using optim::RuleRow;
using optim::StateFormat;
using optim::TableTask;
using optim::Trust;

// A checked call, with the Python objects whose memory it borrows.
template <class Work>
struct Prepared {
  Work work;
  Device device;
  nb::object borrowed;

  // Calls `launch(workspace, stream)` without the GIL.
  template <class Launch>
  void run(nb::handle workspace, Launch launch) const {
    const Buffer space = buffer_of(workspace, "pumice.optim", "workspace");
    run_on(device, [&](Stream stream) { launch(space, stream.handle); });
  }
};

// The tuples are laid out as pumice/_C/_optim.pyi describes.
optim::Moment moment_from(nb::handle item, const char* op) {
  if (!nb::isinstance<nb::tuple>(item) || nb::len(item) < 3) {
    return {.codec = Codec::float32, .values = own_buffer_of(item, op, "a parameter's state")};
  }
  const auto fields = nb::borrow<nb::tuple>(item);
  optim::Moment moment{.codec = static_cast<Codec>(nb::cast<std::uint8_t>(fields[0])),
                       .values = own_buffer_of(fields[1], op, "a parameter's state"),
                       .scales = own_buffer_of(fields[2], op, "the scales of a parameter's state")};
  if (fields.size() > 3) {
    moment.block_size = nb::cast<std::int64_t>(fields[3]);
    moment.paged = nb::cast<bool>(fields[4]);
  }
  return moment;
}

struct Gradient {
  TensorView view;
  optim::Scaling scaling;
};

// A tensor, or (payload, encoding, scale).
Gradient gradient_from(nb::handle item, const char* op) {
  if (!nb::isinstance<nb::tuple>(item)) return {.view = view_of(item, op, "a gradient")};
  const auto fields = nb::borrow<nb::tuple>(item);
  return {.view = view_of(fields[0], op, "a gradient"),
          .scaling = {.encoding = nb::cast<Encoding>(fields[1]),
                      .scale = buffer_of(fields[2], op, "a gradient's scale")}};
}

optim::Parameter parameter_from(nb::handle item, const char* op) {
  const auto fields = nb::cast<nb::tuple>(item);
  optim::Parameter parameter{.weight = view_of(fields[0], op, "a parameter"),
                             .identity = nb::cast<std::uint64_t>(fields[2])};
  const Gradient gradient = gradient_from(fields[1], op);
  parameter.gradient = gradient.view;
  parameter.gradient_scaling = gradient.scaling;
  if (nb::isinstance<nb::int_>(fields[3])) {
    parameter.step = nb::cast<std::int64_t>(fields[3]);
  } else {
    parameter.step_counter = own_buffer_of(fields[3], op, "step");
  }
  for (const nb::handle moment : nb::tuple(nb::handle(fields[4]))) {
    parameter.moments.at(parameter.moment_count++) = moment_from(moment, op);
  }
  parameter.squared_update_norm = buffer_of(fields[5], op, "the update norm");
  if (fields.size() == 7) {
    parameter.weight_remainders = buffer_of(fields[6], op, "a weight's remainders");
  } else if (fields.size() > 7) {
    parameter.weight_scale = buffer_of(fields[6], op, "a parameter's scale");
    parameter.weight_amax = buffer_of(fields[7], op, "a parameter's amax");
  }
  return parameter;
}

// `clip_factors` holds one value for all entries, or one for each.
Prepared<optim::Step> prepare_step(const char* op, const Options& options, const nb::list& entries,
                                   nb::handle lr, nb::handle loss_scale, nb::handle skip,
                                   nb::handle clip_factors) {
  const Device device = view_of(entries[0][0], op, "a parameter").device;
  const optim::Controls controls{.lr = buffer_of(lr, op, "lr"),
                                 .loss_scale = buffer_of(loss_scale, op, "the loss scale"),
                                 .skip = buffer_of(skip, op, "the skip flag")};
  Buffer clip_factor = buffer_of(clip_factors, op, "the clip factors");
  const bool one_each = std::cmp_equal(clip_factor.count, entries.size());
  if (one_each) clip_factor.count = 1;

  optim::Step step(op, options, controls, device);
  for (std::size_t index = 0; index < entries.size(); ++index) {
    if (index + 2 < entries.size()) prefetch_tensors(entries[index + 2]);
    optim::Parameter parameter = parameter_from(entries[index], op);
    parameter.clip_factor = clip_factor;
    step.add(parameter);
    if (one_each) clip_factor.data = static_cast<float*>(clip_factor.data) + 1;
  }
  return {.work = std::move(step),
          .device = device,
          .borrowed = nb::make_tuple(entries, lr, loss_scale, skip, clip_factors)};
}

void measure_step(const Prepared<optim::Step>& step, nb::handle trust_sums, nb::handle workspace) {
  const Buffer sums = buffer_of(trust_sums, "pumice.optim", "the trust sums");
  step.run(workspace,
           [&](const Buffer& space, void* stream) { step.work.measure(sums, space, stream); });
}

void run_step(const Prepared<optim::Step>& step, nb::handle workspace, nb::handle trust_sums) {
  const Buffer sums = buffer_of(trust_sums, "pumice.optim", "the trust sums");
  step.run(workspace,
           [&](const Buffer& space, void* stream) { step.work.run(space, stream, sums); });
}

Prepared<optim::Gradients> prepare_gradients(const char* op, const nb::list& tensors,
                                             bool writable) {
  const Device device = gradient_from(tensors[0], op).view.device;
  optim::Gradients gradients(op, device, writable);
  for (const nb::handle tensor : tensors) {
    const Gradient gradient = gradient_from(tensor, op);
    gradients.add(gradient.view, gradient.scaling);
  }
  return {.work = std::move(gradients), .device = device, .borrowed = tensors};
}

void run_table_task(const char* op, TableTask task, nb::handle values, nb::handle codes,
                    nb::handle scales, nb::handle table, std::int64_t block_size) {
  const optim::TableCoded tensor{.values = buffer_of(values, op, "the values"),
                                 .codes = buffer_of(codes, op, "the codes"),
                                 .scales = buffer_of(scales, op, "the scales"),
                                 .table = buffer_of(table, op, "the code table"),
                                 .block_size = block_size};
  run_on(tensor.values.device,
         [&](Stream stream) { optim::run_table_task(op, task, tensor, stream.handle); });
}

void encode_moment(const char* op, nb::handle values, nb::handle moment) {
  const Buffer from = buffer_of(values, op, "the values");
  const optim::Moment to = moment_from(moment, op);
  run_on(from.device, [&](Stream stream) { optim::encode_moment(op, from, to, stream.handle); });
}

void decode_moment(const char* op, nb::handle moment, nb::handle values) {
  const optim::Moment from = moment_from(moment, op);
  const Buffer to = buffer_of(values, op, "the values");
  run_on(to.device, [&](Stream stream) { optim::decode_moment(op, from, to, stream.handle); });
}

void pack_gradient(const char* op, nb::handle gradient, nb::handle codes, nb::handle scales,
                   bool adds, std::uint64_t noise_key) {
  const TensorView from = view_of(gradient, op, "a gradient");
  const Buffer to = buffer_of(codes, op, "the codes");
  const Buffer words = buffer_of(scales, op, "the scales");
  run_on(from.device, [&](Stream stream) {
    optim::pack_gradient(op, from, to, words, adds, noise_key, stream.handle);
  });
}

template <bool splits>
void convert_weight(const char* op, nb::handle weight, nb::handle remainders, nb::handle values) {
  const TensorView nearest = view_of(weight, op, "a parameter");
  const Buffer bytes = buffer_of(remainders, op, "a weight's remainders");
  const Buffer floats = buffer_of(values, op, "the values");
  run_on(nearest.device, [&](Stream stream) {
    if constexpr (splits) {
      optim::split_weight(op, floats, nearest, bytes, stream.handle);
    } else {
      optim::join_weight(op, nearest, bytes, floats, stream.handle);
    }
  });
}

nb::dict defaults_of(const RuleRow& row) {
  nb::dict defaults;
  for (const optim::OptionField& field : optim::option_fields()) {
    const auto lists = [&](const auto& names) { return std::ranges::count(names, field.name) > 0; };
    if (!lists(optim::common_settings) && !lists(row.settings)) continue;
    std::visit([&](auto member) { defaults[field.name] = row.defaults.*member; }, field.member);
  }
  return defaults;
}

// The rows live as long as the library.
template <class Table>
nb::dict rows_by_name(const Table& table) {
  nb::dict rows;
  for (const auto& row : table) rows[nb::cast(row.name)] = nb::cast(&row, nb::rv_policy::reference);
  return rows;
}

void bind_rules(nb::module_& module) {
  nb::enum_<Trust>(module, "Trust")
      .value("none", Trust::none)
      .value("lamb", Trust::lamb)
      .value("lars", Trust::lars)
      .value("clip", Trust::clip);
  nb::class_<Options> options(module, "StepOptions");
  options.def(nb::init<>()).def_rw("trust", &Options::trust);
  options.def_prop_ro("rule", [](const Options& self) { return static_cast<int>(self.rule); });
  for (const optim::OptionField& field : optim::option_fields()) {
    std::visit([&](auto member) { options.def_rw(field.name, member); }, field.member);
  }
  nb::class_<optim::MomentKind>(module, "MomentKind")
      .def_ro("name", &optim::MomentKind::name)
      .def_ro("signed", &optim::MomentKind::is_signed);
  nb::class_<RuleRow>(module, "UpdateRule")
      .def_ro("name", &RuleRow::name)
      .def_prop_ro("defaults", &defaults_of)
      .def_ro("moments", &RuleRow::moments, nb::rv_policy::copy)
      .def_ro("needs_step", &RuleRow::needs_step)
      .def("options", [](const RuleRow& row) { return row.defaults; });
  module.def("update_rules", [] { return rows_by_name(optim::rule_table()); });
  module.def("active_moments", &optim::active_moments);
  module.def("check_step_options", &optim::check_options);
}

void bind_formats(nb::module_& module) {
  nb::enum_<Encoding>(module, "GradientEncoding")
      .value("plain", Encoding::plain)
      .value("e4m3", Encoding::e4m3)
      .value("e5m2", Encoding::e5m2)
      .value("tapered", Encoding::tapered);
  nb::class_<StateFormat>(module, "StateFormat")
      .def_ro("name", &StateFormat::name)
      .def_ro("is_relative", &StateFormat::is_relative)
      .def_ro("smallest_count", &StateFormat::smallest_count)
      .def_ro("block_size", &StateFormat::block_size)
      .def_ro("has_table", &StateFormat::has_table)
      .def("codec", [](const StateFormat& format,
                       bool is_signed) { return static_cast<int>(format.coding(is_signed).codec); })
      .def("dtype", [](const StateFormat& format,
                       bool is_signed) { return to_string(format.coding(is_signed).dtype); })
      .def("value_count", &StateFormat::value_count)
      .def("scale_count", &StateFormat::scale_count);
  module.def("state_formats", [] { return rows_by_name(optim::state_formats); });
  module.def("format_for", &optim::format_for, nb::rv_policy::reference);
  module.def("state_bits_choices", [] {
    std::vector<int> choices;
    for (const optim::StateBits& row : optim::state_bits_table) choices.push_back(row.bits);
    return choices;
  });
  module.def("encode_moment", &encode_moment);
  module.def("decode_moment", &decode_moment);
  module.def("pack_gradient", &pack_gradient);
  module.def("split_weight", &convert_weight<true>);
  module.def("join_weight", &convert_weight<false>);
}

}  // namespace

void bind_optim(nb::module_& module) {
  bind_rules(module);
  bind_formats(module);

  using Step = Prepared<optim::Step>;
  nb::class_<Step>(module, "PreparedStep")
      .def("workspace_bytes", [](const Step& step) { return step.work.workspace_bytes(); })
      .def("measure", &measure_step)
      .def("run", &run_step, nb::arg(), nb::arg().none() = nb::none());
  module.def("prepare_step", &prepare_step, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none(), nb::arg().none(), nb::arg().none());

  using Gradients = Prepared<optim::Gradients>;
  const auto with_values = [](auto method) {
    return [method](const Gradients& gradients, nb::handle values, nb::handle workspace) {
      const Buffer buffer = buffer_of(values, "pumice.optim", "values");
      gradients.run(workspace, [&](const Buffer& space, void* stream) {
        (gradients.work.*method)(buffer, space, stream);
      });
    };
  };
  nb::class_<Gradients>(module, "PreparedGradients")
      .def("workspace_bytes", [](const Gradients& list) { return list.work.workspace_bytes(); })
      .def("sum_squares", with_values(&optim::Gradients::sum_squares))
      .def("scale", with_values(&optim::Gradients::scale));
  module.def("prepare_gradients", &prepare_gradients);

  nb::enum_<TableTask>(module, "TableTask")
      .value("decode", TableTask::decode)
      .value("encode", TableTask::encode)
      .value("measure_and_encode", TableTask::measure_and_encode);
  module.def("run_table_task", &run_table_task);
}

}  // namespace pumice::bindings
