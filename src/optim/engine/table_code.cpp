#include "optim/engine/table_code.h"

#include <bit>

#include "core/checks.h"
#include "pumice/error.h"

namespace pumice::optim {

void run_table_task(std::string_view op, TableTask task, const TableCoded& tensor, void* stream) {
  const Device device = tensor.values.device;
  const std::int64_t count = tensor.values.count;
  const auto block = static_cast<std::uint64_t>(tensor.block_size);
  if (block != 0 && (tensor.block_size < smallest_block || !std::has_single_bit(block))) {
    throw ArgumentError(op, "the block size", "a power of two from 32 up",
                        std::to_string(tensor.block_size));
  }
  const std::int64_t scale_count = block == 0 ? 1 : ceil_div(count, tensor.block_size);
  check_floating(op, "the values", tensor.values.dtype);
  check_buffer(op, "the codes", tensor.codes, DType::uint8, count, device);
  check_buffer(op, "the scales", tensor.scales, DType::float32, scale_count, device);
  check_buffer(op, "the code table", tensor.table, DType::float32, 256, device);
  const TableJob job{
      .values = {.data = tensor.values.data, .layout = -1, .dtype = tensor.values.dtype},
      .codes = static_cast<std::uint8_t*>(tensor.codes.data),
      .scales = static_cast<float*>(tensor.scales.data),
      .table = static_cast<const float*>(tensor.table.data),
      .count = count,
      .scale_count = scale_count,
      .block_shift = block == 0 ? whole_tensor_shift : std::countr_zero(block),
      .task = task};
  if (scale_count == 0) return;
  PUMICE_KERNEL(backend_for(device), table_task)(job, {.device = device, .handle = stream});
}

}  // namespace pumice::optim
