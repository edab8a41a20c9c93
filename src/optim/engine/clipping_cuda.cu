#include "optim/engine/clipping.h"
#include "simt/simt.h"

namespace pumice::PUMICE_TARGET {
namespace {

__global__ void judge(optim::ClipJob job) {
  double total = 0;
  for (std::int64_t i = lane_index(); i < job.count; i += warp_size) total += job.sums[i];
  total = warp_sum(total);
  if (lane_index() == 0) give_verdict(job, total);
}

}  // namespace

void judge_gradients(const optim::ClipJob& job, Stream stream) {
  launch("judge_gradients", judge, {}, stream, job);
}

}  // namespace pumice::PUMICE_TARGET
