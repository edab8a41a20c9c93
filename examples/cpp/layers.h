// Layers that keep what their backward pass needs. Features are [rows, channels].
#pragma once

#include <pumice/norm.h>
#include <pumice/optimizer.h>
#include <pumice/sparse.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "memory.h"
#include "scene.h"

struct Weight {
  Floats values;
  Floats gradient;

  Weight(std::int64_t count, float value) : values(count, value), gradient(count) {}

  pumice::Trainable trainable(bool decays) {
    return {.weight = buffer_of(values), .gradient = buffer_of(gradient), .decays = decays};
  }
};

// A 3x3x3 submanifold convolution.
class Convolution {
 public:
  Convolution(std::int64_t inputs, std::int64_t outputs, std::mt19937& random)
      : inputs_(inputs), outputs_(outputs), weight_(outputs * taps * inputs, 0) {
    std::normal_distribution<float> draw(0, 1 / std::sqrt(static_cast<float>(taps * inputs)));
    for (float& value : weight_.values) value = draw(random);
  }

  void list(std::vector<pumice::Trainable>& all) { all.push_back(weight_.trainable(true)); }

  Floats forward(Scene& scene, Floats input) {
    input_ = std::move(input);
    return convolve(scene, input_, weight_view(weight_.values), false);
  }

  Floats backward(Scene& scene, Floats grad_output) {
    const pumice::SparseTable table{.taps = taps, .neighbours = buffer_of(scene.neighbours)};
    run(pumice::sparse_conv_weight_gradient,
        pumice::SparseWeightGradient{.route = {.tables = {&table, 1}},
                                     .input = view_of(input_, {scene.rows, inputs_}),
                                     .grad_output = view_of(grad_output, {scene.rows, outputs_}),
                                     .grad_weight = weight_view(weight_.gradient)});
    pumice::TensorView transposed = weight_view(weight_.values);
    std::swap(transposed.sizes[1], transposed.sizes[3]);
    std::swap(transposed.strides[1], transposed.strides[3]);
    return convolve(scene, grad_output, transposed, true);
  }

 private:
  [[nodiscard]] pumice::TensorView weight_view(Floats& values) const {
    return view_of(values, {1, outputs_, taps, inputs_});
  }

  static Floats convolve(Scene& scene, Floats& input, const pumice::TensorView& weight,
                         bool mirrored) {
    const pumice::SparseTable table{.taps = taps, .neighbours = buffer_of(scene.neighbours)};
    Floats output(scene.rows * weight.sizes[1]);
    run(pumice::sparse_conv,
        pumice::SparseConv{.route = {.tables = {&table, 1}, .mirrored = mirrored},
                           .input = view_of(input, {scene.rows, weight.sizes[3]}),
                           .weight = weight,
                           .output = view_of(output, {scene.rows, weight.sizes[1]})});
    return output;
  }

  std::int64_t inputs_;
  std::int64_t outputs_;
  Weight weight_;
  Floats input_;
};

// LayerNorm, then ReLU.
class Activation {
 public:
  explicit Activation(std::int64_t width) : width_(width), gain_(width, 1), bias_(width, 0) {}

  void list(std::vector<pumice::Trainable>& all) {
    all.push_back(gain_.trainable(false));
    all.push_back(bias_.trainable(false));
  }

  Floats forward(Floats input) {
    input_ = std::move(input);
    const std::int64_t rows = std::ssize(input_) / width_;
    output_.resize(input_.size());
    mean_.resize(rows);
    rstd_.resize(rows);
    run(pumice::norm_forward, pumice::NormForward{.width = width_,
                                                  .input = view_of(input_, {rows, width_}),
                                                  .weight = buffer_of(gain_.values),
                                                  .bias = buffer_of(bias_.values),
                                                  .output = buffer_of(output_),
                                                  .mean = buffer_of(mean_),
                                                  .rstd = buffer_of(rstd_)});
    for (float& value : output_) value = std::max(value, 0.0F);
    return output_;
  }

  Floats backward(Floats grad_output) {
    const std::int64_t rows = std::ssize(mean_);
    for (std::size_t i = 0; i < output_.size(); ++i) {
      grad_output[i] = output_[i] > 0 ? grad_output[i] : 0;
    }
    Floats grad_input(input_.size());
    run(pumice::norm_backward,
        pumice::NormBackward{.width = width_,
                             .grad_output = view_of(grad_output, {rows, width_}),
                             .saved = view_of(input_, {rows, width_}),
                             .weight = buffer_of(gain_.values),
                             .mean = buffer_of(mean_),
                             .rstd = buffer_of(rstd_),
                             .grad_input = buffer_of(grad_input),
                             .grad_weight = buffer_of(gain_.gradient),
                             .grad_bias = buffer_of(bias_.gradient)});
    return grad_input;
  }

 private:
  std::int64_t width_;
  Weight gain_;
  Weight bias_;
  Floats input_;
  Floats output_;
  Floats mean_;
  Floats rstd_;
};
