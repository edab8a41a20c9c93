// An optimizer that owns its state and borrows the caller's weights and gradients.
//
//   pumice::Optimizer optimizer(pumice::AdamW{.lr = 0.01}, trainables, {.max_grad_norm = 1.0});
//   ... write the gradients ...
//   optimizer.step();
//
// One thread at a time may use it. On CUDA, `step` only queues work.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>

#include "pumice/error.h"
#include "pumice/tensor.h"
#include "pumice/update_rules.h"

namespace pumice {

// Each buffer is float32, bfloat16 or float16, and must outlive the optimizer.
struct Trainable {
  Buffer weight;
  Buffer gradient;     // only read
  bool decays = true;  // whether the rule's weight_decay applies
};

struct OptimizerSettings {
  int state_bits = 8;  // or 4, or 32, which a weight of fewer than 4,096 elements always gets
  // Limits the joint norm of all gradients. A step whose norm is not finite is skipped.
  std::optional<double> max_grad_norm = std::nullopt;
  // The cudaStream_t for all work, the freeing of the state included. Unused on the CPU.
  void* stream = nullptr;
};

class Optimizer {
 public:
  // The weights are on one device, and overlap neither each other nor a gradient. The list itself
  // is copied.
  Optimizer(const UpdateRule& rule, std::span<const Trainable> trainables,
            const OptimizerSettings& settings = {});
  // After a move, `other` may only be assigned to or destroyed.
  Optimizer(Optimizer&& other) noexcept;
  Optimizer& operator=(Optimizer&& other) noexcept;
  ~Optimizer();

  // Gradients are divided by `loss_scale`. With one, a gradient that is not finite skips the step.
  void step(std::optional<double> loss_scale = std::nullopt);

  [[nodiscard]] double lr() const;
  void set_lr(double lr);
  [[nodiscard]] std::int64_t state_bytes() const;

  // These and the checkpoints wait for the stream.

  [[nodiscard]] std::int64_t steps_taken() const;  // without the skipped ones
  [[nodiscard]] bool step_skipped() const;
  // The last step's norm, unscaled and unclipped, if it had `max_grad_norm` or a loss scale.
  [[nodiscard]] std::optional<double> grad_norm() const;

  // A checkpoint holds the weights and the state, but not settings such as lr. `save` replaces the
  // file atomically. `load` throws a CheckpointError, and changes nothing, unless the file is whole
  // and comes from the same rule, sizes, dtypes and state bits. Either throws a std::system_error
  // if the system refuses.
  void save(const std::filesystem::path& file) const;
  void load(const std::filesystem::path& file);

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace pumice
