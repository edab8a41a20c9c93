// The file of an Optimizer. docs/checkpoints.md gives the format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "pumice/tensor.h"

namespace pumice::optim {

// Divisors and scales are float32, and a step needs them to be in range.
enum class Holds : std::uint8_t { anything, divisors, scales };

struct SavedBuffer {
  Buffer buffer;
  Holds holds = Holds::anything;
};

struct SavedWeight {
  Buffer weight;
  int state_bits;
  std::vector<SavedBuffer> state;
};

// What a file is written from, and what it must match to be read back.
struct CheckpointContents {
  std::string rule;  // its name and its moments'
  Buffer steps;      // int64, one for each weight
  std::vector<SavedWeight> weights;
  Stream stream;
};

void write_checkpoint(const std::filesystem::path& file, const CheckpointContents& contents);
void read_checkpoint(const std::filesystem::path& file, const CheckpointContents& contents);

}  // namespace pumice::optim
