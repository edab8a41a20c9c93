// The file of an Optimizer. docs/checkpoints.md gives the format.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "optim/engine/moment.h"
#include "pumice/tensor.h"

namespace pumice::optim {

struct SavedWeight {
  Buffer weight;
  int state_bits;
  std::vector<Moment> moments;
};

// What a file is written from, and what it must match to be read back.
struct CheckpointContents {
  std::string rule;
  std::vector<MomentKind> kinds;  // of each weight's moments
  Buffer steps;                   // int64, one for each weight
  std::vector<SavedWeight> weights;
  Stream stream;
};

void write_checkpoint(const std::filesystem::path& file, const CheckpointContents& contents);
void read_checkpoint(const std::filesystem::path& file, const CheckpointContents& contents);

}  // namespace pumice::optim
