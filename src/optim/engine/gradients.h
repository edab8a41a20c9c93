// The two halves of gradient clipping, each one pass over many tensors of one device.
#pragma once

#include <string>

#include "optim/engine/tensor_list.h"
#include "pumice/tensor.h"

namespace pumice::optim {

// How a gradient's stored values are read: value = stored * scale, which is one float32 or absent.
// The tapered code has one for each tile instead.
struct Scaling {
  Encoding encoding = Encoding::plain;
  Buffer scale;

  [[nodiscard]] const float* whole_scale() const {
    return encoding == Encoding::tapered ? nullptr : static_cast<const float*>(scale.data);
  }
  [[nodiscard]] Operand of(Operand stored) const {
    stored.encoding = encoding;
    if (encoding == Encoding::tapered) stored.tile_scales = static_cast<const float*>(scale.data);
    return stored;
  }
};

void check_gradient(std::string_view op, const TensorView& gradient, const Scaling& scaling,
                    Device device);

struct GradientEntry {
  Operand gradient;
  const float* scale;
  std::int64_t count;
  std::int64_t first_chunk;

  [[nodiscard]] PUMICE_INLINE double with_scale(double sum_of_squares) const {
    return scale == nullptr ? sum_of_squares : sum_of_squares * *scale * *scale;
  }
};

// A chunk whose sum of squares overflows float32 is summed again with its elements times this.
// A loss scale that never meets an overflow grows that far.
constexpr float overflow_gain = 0x1p-76F;

struct GradientJob {
  TensorList<GradientEntry> list;
  // Workspace.
  double* chunk_sums;
  void* list_copy;
};

class Gradients {
 public:
  // `op` names the caller in errors. With `writable`, each element must have its own memory,
  // and no gradient a scale.
  Gradients(std::string op, Device device, bool writable);

  void add(const TensorView& gradient, const Scaling& scaling = {});

  [[nodiscard]] std::int64_t workspace_bytes() const;

  // One float64 a tensor, summed in a fixed order: in float32 within a chunk, in float64 across
  // them. It is finite if, and only if, every element is.
  void sum_squares(const Buffer& sums, const Buffer& workspace, void* stream) const;

  // Multiplies in place by one float32 of the device. A factor of 1 touches no memory.
  void scale(const Buffer& factor, const Buffer& workspace, void* stream) const;

 private:
  [[nodiscard]] GradientJob job(const Buffer& workspace) const;

  std::string op_;
  Device device_;
  Backend backend_;
  bool writable_;
  TensorListBuilder<GradientEntry> tensors_;
};

}  // namespace pumice::optim

namespace pumice {
PUMICE_DECLARE_KERNEL(void sum_squares(const optim::GradientJob& job, double* sums, Stream stream))
PUMICE_DECLARE_KERNEL(void scale_gradients(const optim::GradientJob& job, const float* factor,
                                           Stream stream))
}  // namespace pumice
