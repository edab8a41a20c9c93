#include "optim/engine/clipping.h"
#include "simt/simt.h"

namespace pumice::PUMICE_TARGET {
namespace {

__global__ void total_and_clip(optim::ClipJob job) {
  double total = 0;
  for (std::int64_t i = lane_index(); i < job.count; i += warp_size) total += job.sums[i];
  total = warp_sum(total);
  if (lane_index() == 0) write_controls(job, total);
}

}  // namespace

void find_controls(const optim::ClipJob& job, Stream stream) {
  launch("step controls", total_and_clip, {}, stream, job);
}

}  // namespace pumice::PUMICE_TARGET
