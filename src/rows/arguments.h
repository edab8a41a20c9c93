// Checks the arguments of a row-wise operator. Every fault is an ArgumentError.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "core/strides.h"
#include "rows/row_set.h"

namespace pumice::rows {

// Of a dtype that check_floating accepts, with this shape, on this device.
void check_view(const char* op, const char* name, const TensorView& view,
                std::span<const std::int64_t> shape, Device device);

// Refuses memory that one argument writes and another one has too, unless a result exactly replaces
// an input and both allow that.
class Extents {
 public:
  struct Extent {
    const char* name;
    ByteRange bytes;
    bool written;
    bool may_be_in_place;
  };

  void add(const char* op, const Extent& extent);

 private:
  std::array<Extent, 10> extents_{};
  std::size_t count_ = 0;
};

enum class Access : std::uint8_t {
  read,
  write,
  write_maybe_in_place,  // may be the very memory of an input that is laid out as the leader is
};

// Checks each argument against the leader, which sets the shape and the device. The views become
// the operands of a RowSet in the order in which they are given, the leader first.
class Arguments {
 public:
  Arguments(const char* op, const char* name, const TensorView& leader, Stream stream);

  // Of the leader's shape. One that is absent still takes its place among the operands.
  void add(const char* name, const std::optional<TensorView>& view, Access access);
  // An input with rows of `width` elements, whose other dimensions broadcast to the leader's.
  void add_broadcast(const char* name, const std::optional<TensorView>& view, std::int64_t width);
  // Something that the formula indexes itself, with `per_row` elements for each row.
  void check_per_row(const char* name, const Buffer& buffer, DType dtype, std::int64_t per_row,
                     Access access);

  // Rows come in the order of the leader's memory, or after check_per_row in row-major order. With
  // `join`, rows that follow one another in every operand become one. Call it after all checks: it
  // asks for huge pages for the results.
  [[nodiscard]] RowSet row_set(bool join = false) const;

 private:
  void append(const char* name, const TensorView& view, Access access);
  [[nodiscard]] std::int64_t row_count() const;

  const char* op_;
  Extents extents_;
  std::array<TensorView, RowSet::max_operands> views_{};
  std::array<bool, RowSet::max_operands> written_{};
  int count_ = 0;
  bool indexes_rows_ = false;
};

}  // namespace pumice::rows
