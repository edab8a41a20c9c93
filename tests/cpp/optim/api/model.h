// Weights and gradients for a pumice::Optimizer, and files for its checkpoints.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include "optim/tensors.h"
#include "pumice/optimizer.h"

namespace pumice::test {

// Sizes on both sides of the one from which state has 8 bits. The last weight does not decay.
class Model {
 public:
  explicit Model(const std::vector<int>& counts = {4100, 0, 7}, DType dtype = DType::float32) {
    for (const int count : counts) {
      weights.emplace_back(count, dtype, Layout::contiguous, count);
      gradients.emplace_back(count, dtype, Layout::contiguous, 0);
    }
  }

  std::vector<Trainable> trainables() {
    const auto whole = [](Tensor& tensor) {
      const TensorView view = tensor.view();
      return Buffer{.data = view.data, .count = view.count(), .dtype = view.dtype};
    };
    std::vector<Trainable> all;
    all.reserve(weights.size());
    for (std::size_t i = 0; i < weights.size(); ++i) {
      all.push_back({whole(weights[i]), whole(gradients[i]), i + 1 < weights.size()});
    }
    return all;
  }

  void draw_gradients(int step, float gain = 1) {
    Draws draws(step);
    for (Tensor& gradient : gradients) {
      const auto count = static_cast<int>(gradient.view().count());
      for (int i = 0; i < count; ++i) gradient.set(i, gain * draws.value());
    }
  }

  void train(Optimizer& optimizer, int steps) {
    for (int each = 0; each < steps; ++each) {
      draw_gradients(static_cast<int>(optimizer.steps_taken()));
      optimizer.step();
    }
  }

  [[nodiscard]] std::vector<float> values() const {
    std::vector<float> all;
    for (const Tensor& weight : weights) std::ranges::copy(weight.values(), back_inserter(all));
    return all;
  }

  std::vector<Tensor> weights;
  std::vector<Tensor> gradients;
};

class Folder {
 public:
  Folder() { std::filesystem::create_directory(path); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() { std::filesystem::remove_all(path); }

  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("pumice-test-" + std::to_string(getpid()));
  const std::filesystem::path file = path / "checkpoint";
};

inline std::string contents_of(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  return {std::istreambuf_iterator<char>(stream), {}};
}

inline void write_file(const std::filesystem::path& file, std::string_view contents) {
  std::ofstream(file, std::ios::binary) << contents;
}

}  // namespace pumice::test
