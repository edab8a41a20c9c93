// Trains a sparse network to tell sheets, poles and balls apart by their voxels' neighbours alone.
//
//   segment_shapes [CHECKPOINT]
//
// With a checkpoint, it saves as it goes and resumes if the file exists. It fails unless the
// network has learnt.
#include <pumice/optimizer.h>
#include <pumice/runtime.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <numeric>
#include <span>

#include "layers.h"

namespace {

constexpr std::int64_t width = 32;
constexpr std::int64_t steps = 300;
constexpr double peak_lr = 0.01;

class Network {
 public:
  explicit Network(std::mt19937 random) : head_(width, shape_count, random) {
    for (const std::int64_t inputs : {std::int64_t{1}, width, width}) {
      blocks_.push_back({Convolution(inputs, width, random), Activation(width)});
    }
  }

  std::vector<pumice::Trainable> trainables() {
    std::vector<pumice::Trainable> all;
    for (Block& block : blocks_) {
      block.convolution.list(all);
      block.activation.list(all);
    }
    head_.list(all);
    return all;
  }

  Floats forward(Scene& scene) {
    Floats features(scene.rows, 1);
    for (Block& block : blocks_) {
      features = block.activation.forward(block.convolution.forward(scene, std::move(features)));
    }
    return head_.forward(scene, std::move(features));
  }

  void backward(Scene& scene, Floats gradient) {
    gradient = head_.backward(scene, std::move(gradient));
    for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
      gradient =
          block->convolution.backward(scene, block->activation.backward(std::move(gradient)));
    }
  }

 private:
  struct Block {
    Convolution convolution;
    Activation activation;
  };
  std::vector<Block> blocks_;
  Convolution head_;
};

struct Score {
  double loss = 0;
  double accuracy = 0;
};

// The mean cross entropy. The logits become its gradient.
Score score(Floats& logits, const Scene& scene) {
  Score result;
  const float share = 1 / static_cast<float>(scene.rows);
  for (std::int64_t row = 0; row < scene.rows; ++row) {
    const std::span values(&logits[row * shape_count], shape_count);
    const auto truth = static_cast<int>(scene.shapes[row]);
    const auto guess = std::ranges::max_element(values) - values.begin();
    const float top = values[guess];
    result.accuracy += guess == truth ? share : 0;
    for (float& value : values) value = std::exp(value - top);
    const float sum = std::accumulate(values.begin(), values.end(), 0.0F);
    result.loss -= std::log(values[truth] / sum) * share;
    for (float& value : values) value *= share / sum;
    values[truth] -= share;
  }
  return result;
}

double train(const std::filesystem::path& checkpoint) {
  Network network{std::mt19937(0)};
  pumice::Optimizer optimizer(pumice::AdamW{}, network.trainables(), {.max_grad_norm = 1.0});
  if (std::filesystem::exists(checkpoint)) optimizer.load(checkpoint);
  std::printf("Pumice %s on %s: %.0f kB of optimizer state, from step %d\n",
              pumice::version().c_str(), to_string(pumice::cpu_backend()).c_str(),
              static_cast<double>(optimizer.state_bytes()) / 1e3,
              static_cast<int>(optimizer.steps_taken()));

  for (std::int64_t step = optimizer.steps_taken() + 1; step <= steps; ++step) {
    std::mt19937 random(step);
    Scene scene = random_scene(random);
    Floats logits = network.forward(scene);
    const Score result = score(logits, scene);
    network.backward(scene, std::move(logits));
    optimizer.set_lr(peak_lr * static_cast<double>(steps + 1 - step) / steps);
    optimizer.step();
    if (step % 50 != 0) continue;
    std::printf("step %3d  loss %.3f\n", static_cast<int>(step), result.loss);
    if (!checkpoint.empty()) optimizer.save(checkpoint);
  }

  std::mt19937 unseen(steps + 1);
  Scene scene = random_scene(unseen);
  Floats logits = network.forward(scene);
  return score(logits, scene).accuracy;
}

}  // namespace

int main(int count, char** arguments) try {
  const double accuracy = train(count > 1 ? arguments[1] : "");
  std::printf("%.1f%% of a new scene's voxels are right\n", 100 * accuracy);
  return accuracy > 0.9 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
