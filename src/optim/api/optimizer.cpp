#include "pumice/optimizer.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "core/buffers.h"
#include "core/checks.h"
#include "optim/api/checkpoint.h"
#include "optim/api/storage.h"
#include "optim/api/update_rules.h"
#include "optim/engine/clipping.h"
#include "optim/engine/gradients.h"
#include "optim/engine/step.h"
#include "pumice/error.h"
#include "simt/device.h"

namespace pumice {
namespace {

using namespace optim;

TensorView view_of(const Buffer& buffer) {
  return TensorView::contiguous(buffer.data, buffer.dtype, {buffer.count}, buffer.device);
}

void check_settings(std::string_view op, const OptimizerSettings& settings) {
  if (settings.max_grad_norm && !(*settings.max_grad_norm > 0)) {
    throw ArgumentError(op, "max_grad_norm", "positive", number_text(*settings.max_grad_norm));
  }
}

void check_no_overlap(std::string_view op, std::span<const Trainable> trainables) {
  std::vector<std::pair<ByteRange, bool>> ranges;
  for (const Trainable& each : trainables) {
    if (each.weight.count == 0) continue;
    ranges.emplace_back(byte_range(each.weight), true);
    ranges.emplace_back(byte_range(each.gradient), false);
  }
  std::ranges::sort(ranges, {}, [](const auto& each) { return each.first.begin; });
  decltype(ByteRange::end) end_of_any{};
  decltype(ByteRange::end) end_of_weights{};
  for (const auto& [range, is_weight] : ranges) {
    if (range.begin < (is_weight ? end_of_any : end_of_weights)) {
      throw ArgumentError(op, "each weight", "in memory of its own", "an overlap");
    }
    end_of_any = std::max(end_of_any, range.end);
    if (is_weight) end_of_weights = range.end;
  }
}

void check_trainables(std::string_view op, std::span<const Trainable> trainables) {
  if (trainables.empty()) throw ArgumentError(op, "the trainables", "at least one", "none");
  const Device device = trainables.front().weight.device;
  for (std::size_t index = 0; index < trainables.size(); ++index) {
    const std::int64_t count = trainables[index].weight.count;
    const auto check = [&](const char* role, const Buffer& buffer) {
      const std::string name = role + std::to_string(index);
      if (count < 0) throw ArgumentError(op, name + "'s count", "0 or more", std::to_string(count));
      check_floating_buffer(op, name, buffer, count, device);
    };
    check("weight ", trainables[index].weight);
    check("gradient ", trainables[index].gradient);
  }
  check_no_overlap(op, trainables);
}

}  // namespace

class Optimizer::Implementation {
 public:
  Implementation(const UpdateRule& rule, std::span<const Trainable> trainables,
                 const OptimizerSettings& settings)
      : name_(row_of(rule).name),
        options_(options_of(rule)),
        max_grad_norm_(settings.max_grad_norm) {
    check_settings(name_, settings);
    check_trainables(name_, trainables);
    const auto count = static_cast<std::int64_t>(trainables.size());
    saved_.stream = {.device = trainables.front().weight.device, .handle = settings.stream};
    saved_.rule = name_;
    saved_.kinds = active_moments(options_);
    saved_.steps = allocate_state(count, DType::int64);
    sums_ = Storage(count, DType::float64, saved_.stream);
    controls_ = Storage(control_count, DType::float32, saved_.stream);
    for (const Trainable& each : trainables) add(each, settings.state_bits);
  }

  void step(std::optional<double> loss_scale) {
    const double scale = loss_scale.value_or(1);
    const bool usable =
        scale >= std::numeric_limits<float>::min() && scale <= std::numeric_limits<float>::max();
    if (!usable) {
      throw ArgumentError(name_, "loss_scale", "a positive float", number_text(scale));
    }
    const bool measures = max_grad_norm_ || loss_scale;
    const Step steps[] = {prepare(true, measures), prepare(false, measures)};
    reserve(std::max(steps[0].workspace_bytes(), steps[1].workspace_bytes()));
    if (measures) measure(scale);
    measured_ = measures;
    for (const Step& each : steps) each.run(workspace_.buffer(), saved_.stream.handle);
  }

  [[nodiscard]] double lr() const { return options_.lr; }

  void set_lr(double lr) {
    check_options(name_, {.lr = lr});
    options_.lr = lr;
  }

  [[nodiscard]] std::int64_t state_bytes() const {
    std::int64_t bytes = 0;
    for (const Storage& each : state_) bytes += bytes_of(each.buffer());
    return bytes;
  }

  [[nodiscard]] std::int64_t steps_taken() const {
    return read<std::int64_t>(part_of(saved_.steps, 0, 1));
  }

  [[nodiscard]] std::optional<double> last_control(int index) const {
    if (!measured_) return std::nullopt;
    return read<float>(control(index));
  }

  void save(const std::filesystem::path& file) const { write_checkpoint(file, saved_); }

  void load(const std::filesystem::path& file) {
    read_checkpoint(file, saved_);
    measured_ = false;
  }

 private:
  struct Member {
    Parameter parameter;
    bool decays;
  };

  Buffer allocate_state(std::int64_t count, DType dtype) {
    return state_.emplace_back(count, dtype, saved_.stream).buffer();
  }

  void add(const Trainable& trainable, int state_bits) {
    const auto index = static_cast<std::int64_t>(members_.size());
    const std::int64_t count = trainable.weight.count;
    // A file records 32 bits for a rule without moments.
    SavedWeight saved{
        .weight = trainable.weight,
        .state_bits = saved_.kinds.empty() || count < smallest_coded ? 32 : state_bits};
    Parameter parameter{.weight = view_of(trainable.weight),
                        .gradient = view_of(trainable.gradient),
                        .step_counter = part_of(saved_.steps, index, 1),
                        .identity = static_cast<std::uint64_t>(index)};
    for (const MomentKind& kind : saved_.kinds) {
      const StateFormat& format = format_for(name_, options_, kind.name, state_bits, count);
      const auto [codec, dtype] = format.coding(kind.is_signed);
      Moment moment{.codec = codec, .values = allocate_state(format.value_count(count), dtype)};
      moment.scales = allocate_state(format.scale_count(count), DType::float32);
      parameter.moments.at(parameter.moment_count++) = saved.moments.emplace_back(moment);
    }
    saved_.weights.push_back(std::move(saved));
    members_.push_back({.parameter = parameter, .decays = trainable.decays});
  }

  [[nodiscard]] Buffer control(int index) const { return part_of(controls_.buffer(), index, 1); }

  [[nodiscard]] Step prepare(bool decays, bool measures) const {
    Options options = options_;
    if (!decays) options.weight_decay = 0;
    const Controls controls{.loss_scale = control(control_loss_scale),
                            .skip = control(control_skip)};
    Step step(name_, options, measures ? controls : Controls{}, saved_.stream.device);
    for (const Member& member : members_) {
      if (member.decays != decays) continue;
      Parameter parameter = member.parameter;
      if (measures) parameter.clip_factor = control(control_clip_factor);
      step.add(parameter);
    }
    return step;
  }

  void measure(double loss_scale) {
    const Stream stream = saved_.stream;
    Gradients gradients(name_, stream.device, false);
    for (const Member& member : members_) gradients.add(member.parameter.gradient);
    reserve(gradients.workspace_bytes());
    gradients.sum_squares(sums_.buffer(), workspace_.buffer(), stream.handle);

    const bool limited = max_grad_norm_ && *max_grad_norm_ <= std::numeric_limits<float>::max();
    const ClipJob job{.sums = static_cast<const double*>(sums_.buffer().data),
                      .count = sums_.buffer().count,
                      .loss_scale = loss_scale,
                      .max_norm = limited ? static_cast<float>(*max_grad_norm_)
                                          : std::numeric_limits<float>::infinity(),
                      .controls = static_cast<float*>(controls_.buffer().data)};
    if (const Backend backend = backend_for(stream.device); runs_cuda_kernels(backend)) {
      PUMICE_DEVICE_KERNEL(backend, find_controls)(job, stream);
    } else {
      write_controls(job, std::accumulate(job.sums, job.sums + job.count, 0.0));
    }
  }

  void reserve(std::int64_t bytes) {
    if (bytes > workspace_.buffer().count) workspace_ = Storage(bytes, DType::uint8, saved_.stream);
  }

  template <class T>
  [[nodiscard]] T read(const Buffer& single) const {
    T value{};
    read_buffer(single, &value, saved_.stream);
    return value;
  }

  std::string name_;
  Options options_;
  std::optional<double> max_grad_norm_;
  std::vector<Member> members_;
  std::vector<Storage> state_;
  CheckpointContents saved_;
  Storage sums_;
  Storage controls_;
  Storage workspace_;
  bool measured_ = false;
};

Optimizer::Optimizer(const UpdateRule& rule, std::span<const Trainable> trainables,
                     const OptimizerSettings& settings)
    : implementation_(std::make_unique<Implementation>(rule, trainables, settings)) {}
Optimizer::Optimizer(Optimizer&& other) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&& other) noexcept = default;
Optimizer::~Optimizer() = default;

void Optimizer::step(std::optional<double> loss_scale) { implementation_->step(loss_scale); }
double Optimizer::lr() const { return implementation_->lr(); }
void Optimizer::set_lr(double lr) { implementation_->set_lr(lr); }
std::int64_t Optimizer::state_bytes() const { return implementation_->state_bytes(); }
std::int64_t Optimizer::steps_taken() const { return implementation_->steps_taken(); }

bool Optimizer::step_skipped() const {
  return implementation_->last_control(control_skip).value_or(0) != 0;
}

std::optional<double> Optimizer::grad_norm() const {
  return implementation_->last_control(control_norm);
}

void Optimizer::save(const std::filesystem::path& file) const { implementation_->save(file); }
void Optimizer::load(const std::filesystem::path& file) { implementation_->load(file); }

}  // namespace pumice
