#include "rows/arguments.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "core/buffers.h"
#include "core/checks.h"
#include "pumice/error.h"

namespace pumice::rows {
namespace {

std::int64_t width_of(const TensorView& view) {
  return view.rank == 0 ? 1 : view.sizes[view.rank - 1];
}

bool have_same_strides(const TensorView& a, const TensorView& b) {
  for (int d = 0; d < a.rank; ++d) {
    if (a.sizes[d] != 1 && a.strides[d] != b.strides[d]) return false;
  }
  return true;
}

// The dimensions before the last that have several elements, innermost or finest first.
int order_dimensions(const TensorView& view, bool by_stride,
                     std::array<int, RowSet::max_rank>& order) {
  const auto stride = [&](int d) { return by_stride ? std::abs(view.strides[d]) : 0; };
  int count = 0;
  for (int d = view.rank - 2; d >= 0; --d) {
    if (view.sizes[d] == 1) continue;
    int place = count++;
    for (; place > 0 && stride(order[place - 1]) > stride(d); --place) {
      order[place] = order[place - 1];
    }
    order[place] = d;
  }
  return count;
}

void join_rows(RowSet& set) {
  for (int k = 0; k < RowSet::max_operands; ++k) {
    const Operand& operand = set.operands[k];
    if (operand.data != nullptr && set.steps[k][0] != set.width * operand.element_size()) return;
  }
  set.width *= set.sizes[0];
  set.count /= set.sizes[0];
  set.sizes[0] = 1;
}

}  // namespace

void check_view(const char* op, const char* name, const TensorView& view,
                std::span<const std::int64_t> shape, Device device) {
  check_floating(op, name, view.dtype);
  check_device(op, name, view.device, device);
  if (std::ranges::any_of(view.shape(), [](std::int64_t size) { return size < 0; })) {
    throw ArgumentError(op, name, "of sizes that are not negative", to_string(view.shape()));
  }
  if (!std::ranges::equal(view.shape(), shape)) {
    throw ArgumentError(op, name, "of shape " + to_string(shape), to_string(view.shape()));
  }
  if (view.count() > 0 && view.data == nullptr) throw ArgumentError(op, name, "present", "nothing");
}

void Extents::add(const char* op, const Extent& extent) {
  for (std::size_t i = 0; i < count_; ++i) {
    const Extent& other = extents_.at(i);
    const bool in_place =
        extent.may_be_in_place && other.may_be_in_place && extent.written != other.written &&
        extent.bytes.begin == other.bytes.begin && extent.bytes.end == other.bytes.end;
    if (extent.bytes.overlaps(other.bytes) && (extent.written || other.written) && !in_place) {
      throw ArgumentError(op, extent.name, std::string("apart from ") + other.name,
                          "overlapping memory");
    }
  }
  extents_.at(count_++) = extent;
}

Arguments::Arguments(const char* op, const char* name, const TensorView& leader, Stream stream)
    : op_(op), views_{leader} {
  add(name, leader, Access::read);
  check_device(op, "stream", stream.device, leader.device);
}

void Arguments::add(const char* name, const std::optional<TensorView>& view, Access access) {
  if (!view) {
    ++count_;
    return;
  }
  check_view(op_, name, *view, views_[0].shape(), views_[0].device);
  if (access != Access::read) check_distinct_elements(op_, name, *view);
  append(name, *view, access);
}

void Arguments::add_broadcast(const char* name, const std::optional<TensorView>& view,
                              std::int64_t width) {
  if (!view) {
    ++count_;
    return;
  }
  const TensorView& leader = views_[0];
  check_view(op_, name, *view, view->shape(), leader.device);
  TensorView expanded{view->data, view->dtype, view->device, leader.rank, leader.sizes};
  expanded.sizes.at(leader.rank - 1) = width;
  const int missing = leader.rank - view->rank;
  bool fits = view->rank > 0 && missing >= 0 && width_of(*view) == width;
  for (int d = 0; fits && d < view->rank; ++d) {
    fits = view->sizes[d] == 1 || view->sizes[d] == expanded.sizes[d + missing];
    if (view->sizes[d] != 1) expanded.strides[d + missing] = view->strides[d];
  }
  if (!fits) {
    throw ArgumentError(op_, name,
                        "of last size " + std::to_string(width) + " and broadcastable to " +
                            to_string(expanded.shape()),
                        to_string(view->shape()));
  }
  append(name, expanded, Access::read);
}

void Arguments::check_per_row(const char* name, const Buffer& buffer, DType dtype,
                              std::int64_t per_row, Access access) {
  check_buffer(op_, name, buffer, dtype, per_row * row_count(), views_[0].device);
  extents_.add(op_, {name, byte_range(buffer), access != Access::read, false});
  indexes_rows_ = true;
}

void Arguments::append(const char* name, const TensorView& view, Access access) {
  if (view.count() > 0 && width_of(view) > 1 && view.strides[view.rank - 1] != 1) {
    throw ArgumentError(op_, name, "contiguous along its last dimension",
                        "a stride of " + std::to_string(view.strides[view.rank - 1]));
  }
  extents_.add(op_, {name, byte_range(view), access != Access::read,
                     access != Access::write && have_same_strides(views_[0], view)});
  written_.at(count_) = access != Access::read;
  views_.at(count_++) = view;
}

std::int64_t Arguments::row_count() const {
  std::int64_t rows = 1;
  for (int d = 0; d + 1 < views_[0].rank; ++d) rows *= views_[0].sizes[d];
  return rows;
}

RowSet Arguments::row_set(bool join) const {
  const TensorView& leader = views_[0];
  RowSet set{.count = row_count(), .width = width_of(leader)};
  if (set.count == 0) return set;
  for (int k = 0; k < count_; ++k) {
    const TensorView& view = views_[k];
    if (view.count() > 0) set.operands[k] = {view.data, view.dtype};
    if (written_[k] && view.is_contiguous()) {
      prepare_output({view.data, view.count(), view.dtype, view.device});
    }
  }

  std::array<int, RowSet::max_rank> order{};
  const int dimensions = order_dimensions(leader, !indexes_rows_, order);
  for (int i = 0; i < dimensions; ++i) {
    const auto step = [&](int k) {
      const Operand& operand = set.operands[k];
      return operand.data == nullptr ? 0 : views_[k].strides[order[i]] * operand.element_size();
    };
    const int last = set.rank - 1;
    bool merges = i > 0;
    for (int k = 0; k < count_; ++k) {
      merges = merges && step(k) == set.sizes[last] * set.steps[k][last];
    }
    if (merges) {
      set.sizes[last] *= leader.sizes[order[i]];
      continue;
    }
    const int d = i == 0 ? 0 : set.rank++;
    set.sizes[d] = leader.sizes[order[i]];
    for (int k = 0; k < count_; ++k) set.steps[k][d] = step(k);
  }
  if (join) join_rows(set);
  return set;
}

}  // namespace pumice::rows
