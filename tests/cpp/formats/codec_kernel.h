// A test kernel that encodes one block with the given noise, and decodes it again.
#pragma once

#include <cstdint>

#include "optim/engine/step_job.h"

namespace pumice {

// `count` is a multiple of every vector width. Codes are not narrowed, so an excess shows.
struct CodecCall {
  optim::Codec codec;
  float largest;
  const float* values;
  const std::uint32_t* noise;
  std::int32_t* codes;
  float* decoded;
  int count;
};

// Returns the scale.
PUMICE_DECLARE_KERNEL(float round_trip(const CodecCall& call))

}  // namespace pumice
