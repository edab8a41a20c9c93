// One optimizer step over many tensors of one device.
//
// Adding parameters checks them and writes nothing, so a caller can build all of its steps before
// it runs any. Weights and moments are updated in place; gradients are only read.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "optim/engine/gradients.h"
#include "optim/engine/step_job.h"
#include "pumice/tensor.h"

namespace pumice::optim {

struct Parameter {
  TensorView weight;
  TensorView gradient;
  std::array<Moment, max_moments> moments;
  int moment_count = 0;
  // One int64 that counts the steps taken and is advanced on the device; or else `step`, from 1.
  Buffer step_counter;
  std::int64_t step = 0;
  // Keys the rounding noise. Parameters should differ in it, and replicas of one agree.
  std::uint64_t identity = 0;
  // Optional, one float32 each.
  Buffer clip_factor;
  Buffer squared_update_norm;
  Scaling gradient_scaling;
  // Optional, one float32 each, for a float16 weight that stands for stored * scale. The step
  // replaces them by a fresh power of two and by the largest finite weight's magnitude.
  Buffer weight_scale;
  Buffer weight_amax;
  // Optional: an int8 for each element of a 16-bit weight, as formats/remainder.h describes.
  Buffer weight_remainders;
};

// Optional float32 values that the device reads when the step runs, so the host need not wait.
struct Controls {
  Buffer lr;
  Buffer loss_scale;
  Buffer skip;  // if not zero, nothing is written
};

class Step {
 public:
  // `op` names the optimizer in errors.
  Step(std::string op, const Options& options, const Controls& controls, Device device);

  void add(const Parameter& parameter);

  [[nodiscard]] std::int64_t workspace_bytes() const;

  // For shards, whose trust ratios need the norms of the whole tensors. `measure` writes nothing
  // but `trust_sums`: two float64 for each parameter, the squared norms of its weight and of its
  // ratio's divisor. The caller adds them up across the shards, and gives them to `run`.
  void measure(const Buffer& trust_sums, const Buffer& workspace, void* stream) const;
  void run(const Buffer& workspace, void* stream, const Buffer& trust_sums = {}) const;

 private:
  MomentEntry add_moment(const Moment& moment, std::int64_t count);
  void add_weight_scale(const Parameter& parameter, ParameterEntry& entry);
  template <class T>
  T* single_value(const char* argument, const Buffer& buffer, DType dtype) const;
  [[nodiscard]] StepJob job_in(const Buffer& workspace) const;
  [[nodiscard]] TrustSums<double>* checked_sums(const Buffer& trust_sums) const;
  [[nodiscard]] bool weights_share_memory() const;
  void run_one_by_one(StepJob job, Stream stream) const;

  std::string op_;
  Device device_;
  Backend backend_;
  StepJob job_{};
  TensorListBuilder<ParameterEntry> tensors_;
  std::vector<ByteRange> weight_ranges_;
};

}  // namespace pumice::optim
