// Each activation is x times a distribution function, which keeps both of its tails accurate.
#include "ops/swiglu/kernels.h"
#include "rows/driver.h"

namespace pumice::PUMICE_TARGET {
namespace {

// (1 + tanh(u)) / 2 = sigmoid(2u), where u = sqrt(2 / pi) * (x + 0.044715 x^3).
PUMICE_INLINE Tangent<Lanes> nearly_normal_distribution(Lanes x) {
  constexpr float linear = 1.59576912F;
  constexpr float cubic = 0.0713548163F;
  // The sigmoid is flat long before this bound, and an infinite square would make the slope NaN.
  const Lanes square = min(broadcast<Lanes>(1e4F), x * x);
  const Tangent<Lanes> outer = sigmoid(x * polynomial(square, linear, cubic));
  return {outer.value, outer.slope * polynomial(square, linear, 3 * cubic)};
}

// Calls `use(i, tangent)` with the activation of each value in `gate`.
template <class Tile, class Values, class Use>
PUMICE_DEVICE_INLINE void activate(Activation activation, const Tile& tile, const Values& gate,
                                   const Use& use) {
  const auto times_gate = [&](int i, Tangent<Lanes> share) {
    use(i, Tangent<Lanes>{gate[i] * share.value, fma(gate[i], share.slope, share.value)});
  };
  if (activation == Activation::silu) {
    tile.each([&](int i) { times_gate(i, sigmoid(gate[i])); });
  } else if (activation == Activation::gelu) {
    tile.each([&](int i) { times_gate(i, normal_distribution(gate[i])); });
  } else {
    tile.each([&](int i) { times_gate(i, nearly_normal_distribution(gate[i])); });
  }
}

template <class Tile, class Values>
PUMICE_DEVICE_INLINE void multiply(const Tile& tile, Values& values, const rows::Operand& by) {
  if (by.data == nullptr) return;
  const Values factors = tile.load(by);
  tile.each([&](int i) { values[i] *= factors[i]; });
}

// The places that both passes' RowSets share.
constexpr int gate = 0;
constexpr int up = 1;

struct GateForward {
  static constexpr int operands = 3;
  static constexpr bool element_wise = true;

  Activation activation;

  template <class Team>
  PUMICE_DEVICE_INLINE void operator()(Team& team, const rows::RowPiece<operands>& row) const {
    constexpr int output = 2;
    team.sweep(row.width, [&](auto tile) {
      auto values = tile.fill(0);
      activate(activation, tile, tile.load(row[gate]),
               [&](int i, Tangent<Lanes> at) { values[i] = at.value; });
      multiply(tile, values, row[up]);
      tile.store(row[output], values);
    });
  }
};

struct GateBackward {
  static constexpr int operands = 5;
  static constexpr bool element_wise = true;

  Activation activation;

  template <class Team>
  PUMICE_DEVICE_INLINE void operator()(Team& team, const rows::RowPiece<operands>& row) const {
    constexpr int grad_output = 2;
    constexpr int grad_gate = 3;
    constexpr int grad_up = 4;
    team.sweep(row.width, [&](auto tile) {
      auto for_up = tile.load(row[grad_output]);
      auto for_gate = for_up;
      activate(activation, tile, tile.load(row[gate]), [&](int i, Tangent<Lanes> at) {
        for_up[i] *= at.value;
        for_gate[i] *= at.slope;
      });
      if (row[grad_up].data != nullptr) tile.store(row[grad_up], for_up);
      if (row[grad_gate].data == nullptr) return;
      multiply(tile, for_gate, row[up]);
      tile.store(row[grad_gate], for_gate);
    });
  }
};

}  // namespace

void run_swiglu_forward(const rows::RowSet& set, Activation activation, Stream stream) {
  for_each_row("swiglu", set, GateForward{activation}, stream);
}

void run_swiglu_backward(const rows::RowSet& set, Activation activation, Stream stream) {
  for_each_row("swiglu_backward", set, GateBackward{activation}, stream);
}

}  // namespace pumice::PUMICE_TARGET
