// What the rotation's kernel receives. pumice/rope.h gives the meaning.
#pragma once

#include "core/dispatch.h"
#include "rows/row_set.h"

namespace pumice {

struct Rotation {
  std::int64_t turned;  // the features of a row that turn
  bool interleaved;
  bool transposed;
};

// The operands are input, cos, sin and output.
PUMICE_DECLARE_KERNEL(void run_rope(const rows::RowSet& set, Rotation rotation, Stream stream))

}  // namespace pumice
