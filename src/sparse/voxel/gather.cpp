// Copies rows into the slots of lists.
#include <array>
#include <cstring>

#include "core/checks.h"
#include "core/huge_pages.h"
#include "pumice/error.h"
#include "sparse/ranges.h"
#include "sparse/row_checks.h"

namespace pumice {
namespace {

template <std::int64_t known_bytes>
void copy_lists(GatherJob job, std::int64_t begin, std::int64_t end) {
  const std::int64_t bytes = known_bytes > 0 ? known_bytes : job.bytes;
  for (std::int64_t list = begin; list < end; ++list) {
    char* const to = job.output + (list * job.slots * bytes);
    const char* const absent = job.filler + (job.filler_for_each_list ? list * bytes : 0);
    const std::int32_t* const members = job.lists.first(list);
    const std::int64_t length = smaller(job.lists.length(list), job.slots);
    std::int64_t slot = 0;
    for (; slot < length; ++slot) {
      const std::int64_t row = members[slot * job.lists.slot_stride];
      const bool is_row = row >= 0 && row < job.rows;
      std::memcpy(to + (slot * bytes), is_row ? job.input + (row * bytes) : absent, bytes);
    }
    for (; slot < job.slots; ++slot) std::memcpy(to + (slot * bytes), absent, bytes);
  }
}

}  // namespace

void gather_rows(std::string_view op, const TensorView& input, const RowLists& lists,
                 const Buffer& filler, const TensorView& output, const SparseCall& call) {
  const Target target(op, input.device, call.stream);
  check_matrix(op, "input", input);
  const Lists checked = checked_lists(op, lists, input.device, call);
  const std::int64_t channels = input.sizes[1];
  if (output.rank != 3 || output.sizes[0] != checked.count || output.sizes[2] != channels ||
      output.dtype != input.dtype || !output.is_contiguous()) {
    throw ArgumentError(op, "output", "contiguous [lists, slots, channels] of the input's dtype",
                        to_string(output.dtype) + " of shape " + to_string(output.shape()));
  }
  check_device(op, "output", output.device, input.device);
  if (output.count() == 0) return;
  const std::int64_t fillers = filler.count == channels ? 1 : checked.count;
  check_buffer(op, "filler", filler, input.dtype, fillers * channels, input.device);

  const GatherJob job{.lists = checked,
                      .input = static_cast<const char*>(input.data),
                      .filler = static_cast<const char*>(filler.data),
                      .output = static_cast<char*>(output.data),
                      .rows = input.sizes[0],
                      .slots = output.sizes[1],
                      .bytes = channels * size_of(input.dtype),
                      .filler_for_each_list = fillers > 1};
  if (target.is_device()) {
    PUMICE_DEVICE_KERNEL(target.backend, gather_slots)(job, call.stream);
    return;
  }
  advise_huge_pages(output.data, checked.count * job.slots * job.bytes);
  // A call to memcpy costs several times what copying a point of a few floats does.
  constexpr std::array copiers = {copy_lists<0>,  copy_lists<4>,  copy_lists<8>,
                                  copy_lists<12>, copy_lists<16>, copy_lists<20>};
  const auto copy = copiers[job.bytes % 4 == 0 && job.bytes <= 20 ? job.bytes / 4 : 0];
  parallel_ranges(
      checked.count, [&](std::int64_t begin, std::int64_t end) { copy(job, begin, end); },
      ceil_div(range_length, job.slots));
}

}  // namespace pumice
