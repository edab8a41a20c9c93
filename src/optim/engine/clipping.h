// From each gradient's sum of squares to the step's controls, without leaving the device.
#pragma once

#include <cmath>

#include "core/dispatch.h"
#include "core/portable.h"

namespace pumice::optim {

// The float32 values of a job's `controls`.
constexpr int control_norm = 0;
constexpr int control_clip_factor = 1;
constexpr int control_skip = 2;
constexpr int control_loss_scale = 3;
constexpr int control_count = 4;

struct ClipJob {
  const double* sums;
  std::int64_t count;
  double loss_scale;
  float max_norm;  // infinite for no limit
  float* controls;
};

// torch's factor, its 1e-6 included.
PUMICE_INLINE void write_controls(const ClipJob& job, double total) {
  const auto norm = static_cast<float>(::sqrt(total) / job.loss_scale);
  const bool finite = norm <= 0x1.FFFFFEp127F;
  const float factor = job.max_norm / (norm + 1e-6F);
  job.controls[control_norm] = norm;
  job.controls[control_clip_factor] = factor < 1 ? factor : 1;
  job.controls[control_skip] = finite ? 0 : 1;
  job.controls[control_loss_scale] = static_cast<float>(job.loss_scale);
}

}  // namespace pumice::optim

namespace pumice {
PUMICE_DECLARE_KERNEL(void find_controls(const optim::ClipJob& job, Stream stream))
}  // namespace pumice
