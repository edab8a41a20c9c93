#include "sparse/row_checks.h"

#include "core/checks.h"
#include "pumice/error.h"

namespace pumice {
namespace {

std::string description(const TensorView& view) {
  return to_string(view.dtype) + " of shape " + to_string(view.shape());
}

}  // namespace

void check_matrix(std::string_view op, std::string_view argument, const TensorView& view) {
  if (view.rank != 2 || !view.is_contiguous()) {
    throw ArgumentError(op, argument, "a contiguous matrix", description(view));
  }
  check_row_count(op, view.sizes[0], argument);
}

Lists checked_lists(std::string_view op, const RowLists& lists, Device device,
                    const SparseCall& call) {
  const TensorView& members = lists.members;
  const int rank = lists.spans ? 1 : 2;
  if (members.dtype != DType::int32 || members.rank != rank) {
    throw ArgumentError(op, "members", lists.spans ? "an int32 vector" : "an int32 matrix",
                        description(members));
  }
  check_device(op, "members", members.device, device);
  Lists checked{.members = static_cast<const std::int32_t*>(members.data),
                .count = members.sizes[0],
                .slots = members.sizes[rank - 1],
                .list_stride = members.strides[0],
                .slot_stride = members.strides[rank - 1]};
  if (!lists.spans) return checked;

  const TensorView& spans = *lists.spans;
  check_matrix(op, "spans", spans);
  if (spans.dtype != DType::int32 || spans.sizes[1] != 2) {
    throw ArgumentError(op, "spans", "int32 of shape [lists, 2]", description(spans));
  }
  check_device(op, "spans", spans.device, device);
  checked.spans = static_cast<const std::int32_t*>(spans.data);
  checked.count = spans.sizes[0];
  const Target target(op, device, call.stream);
  if (target.is_device() && call.trusted) return checked;
  const HostIntegers on_host(target, checked.spans, spans.count());
  for (std::int64_t list = 0; list < checked.count; ++list) {
    const std::int64_t start = on_host[2 * list];
    const std::int64_t length = on_host[(2 * list) + 1];
    if (start < 0 || length < 0 || start + length > checked.slots) {
      throw ArgumentError(op, "spans", "within " + std::to_string(checked.slots) + " members",
                          std::to_string(length) + " from " + std::to_string(start));
    }
  }
  return checked;
}

}  // namespace pumice
