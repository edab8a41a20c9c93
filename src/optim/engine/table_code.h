// Quantization by any table of 256 levels: value = table[code] * scale of its block.
// It serves bitsandbytes' stand-alone functions.
#pragma once

#include <string_view>

#include "optim/engine/moment.h"
#include "pumice/tensor.h"

namespace pumice::optim {

struct TableCoded {
  Buffer values;  // float32, bfloat16 or float16
  Buffer codes;   // uint8
  Buffer scales;  // float32
  Buffer table;   // float32
  // A power of two from `smallest_block` up, or 0 for the whole tensor.
  std::int64_t block_size = 0;
};

constexpr int smallest_block = 32;

enum class TableTask : std::uint8_t {
  decode,              // writes the values
  encode,              // writes the nearest codes under the given scales; the table must ascend
  measure_and_encode,  // first sets each scale to its block's largest magnitude
};

void run_table_task(std::string_view op, TableTask task, const TableCoded& tensor, void* stream);

struct TableJob {
  Operand values;
  std::uint8_t* codes;
  float* scales;
  const float* table;
  std::int64_t count;
  std::int64_t scale_count;
  int block_shift;
  TableTask task;
  static constexpr std::int64_t first_chunk = 0;
};

}  // namespace pumice::optim

namespace pumice {
PUMICE_DECLARE_KERNEL(void table_task(const optim::TableJob& job, Stream stream))
}  // namespace pumice
