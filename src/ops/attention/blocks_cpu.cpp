#include "ops/attention/blocks.h"

namespace pumice::PUMICE_TARGET {
namespace {

using attention::Forward;
using attention::Heads;

// One query's part of the mask, as what is added to its scores.
void read_mask_row(float* to, const Heads& mask, std::int64_t offset, std::int64_t count) {
  const std::int64_t stride = mask.column_stride;
  if (mask.dtype == DType::uint8) {
    const std::uint8_t* from = static_cast<const std::uint8_t*>(mask.data) + offset;
    std::int64_t j = 0;
    for (; stride == 1 && j + lanes <= count; j += lanes) {
      store(to + j, select(load_widened(from + j) != 0, Floats{}, broadcast<Floats>(-infinity)));
    }
    for (; j < count; ++j) to[j] = from[j * stride] != 0 ? 0 : -infinity;
  } else if (stride == 1) {
    widen(to, element_at(mask.data, mask.dtype, offset), mask.dtype, count);
  } else {
    for (std::int64_t j = 0; j < count; ++j) {
      widen(to + j, element_at(mask.data, mask.dtype, offset + (j * stride)), mask.dtype, 1);
    }
  }
}

// Returns whether it shows any key.
bool read_mask(const Scores& scores, const Forward& job, HeadRows queries, HeadRows keys) {
  const std::int64_t padded = round_up(keys.count, 4);
  UInts shown{};
  for (std::int64_t column = 0; column < queries.count; column += lanes) {
    for (std::int64_t i = 0; i < lanes; ++i) {
      // Lanes past the last query repeat it.
      const std::int64_t row = smaller(queries.first + column + i, queries.end() - 1);
      const std::int64_t offset = job.mask.offset(queries.batch, queries.head, row);
      read_mask_row(scores.mask_rows.row(i), job.mask,
                    offset + (keys.first * job.mask.column_stride), keys.count);
    }
    transpose_lanes(scores.mask.data + column, query_block, scores.mask_rows.data, key_block,
                    padded);
    for (std::int64_t j = 0; j < keys.count; ++j) {
      shown |= to_bits(load(scores.mask.row(j) + column)) ^ to_bits(-infinity);
    }
  }
  return reduce_max(select(shown != 0U, broadcast<Ints>(1), Ints{})) != 0;
}

void add_mask(const Scores& scores, std::int64_t queries, std::int64_t keys) {
  for (std::int64_t j = 0; j < keys; ++j) {
    for (std::int64_t column = 0; column < queries; column += lanes) {
      const Floats bias = load(scores.mask.row(j) + column);
      float* score = scores.values.row(j) + column;
      store(score, select(bias == -infinity, bias, load(score) + bias));
    }
  }
}

void hide_distant_keys(Matrix scores, const Forward& job, HeadRows queries, HeadRows keys) {
  for (std::int64_t j = 0; j < keys.count; ++j) {
    // The block's columns that see this key.
    const std::int64_t first = keys.first + j - job.ahead - queries.first;
    const std::int64_t last = keys.first + j + job.behind - queries.first;
    if (first <= 0 && last >= queries.count - 1) continue;
    const auto from = static_cast<std::int32_t>(first > 0 ? first : 0);
    const auto to = static_cast<std::int32_t>(smaller(last, query_block));
    for (std::int32_t column = 0; column < queries.count; column += lanes) {
      const Ints query = as_signed(lane_indices()) + column;
      const auto hidden = broadcast<Floats>(-infinity);
      float* score = scores.row(j) + column;
      store(score, select(query < from, hidden, select(query > to, hidden, load(score))));
    }
  }
}

}  // namespace

void read_rows(Matrix to, const Heads& from, HeadRows rows) {
  const std::int64_t padding = Matrices::padded(from.width) - from.width;
  for (std::int64_t i = 0; i < rows.count; ++i) {
    const std::int64_t offset = from.offset(rows.batch, rows.head, rows.first + i);
    widen(to.row(i), element_at(from.data, from.dtype, offset), from.dtype, from.width);
    if (padding > 0) memset(to.row(i) + from.width, 0, padding * sizeof(float));
  }
}

void read_both_ways(Matrix as_rows, Matrix as_columns, const Heads& from, HeadRows rows,
                    float factor) {
  read_rows(as_rows, from, rows);
  for (float* at = as_rows.data; at < as_rows.row(rows.count); at += lanes) {
    store(at, load(at) * factor);
  }
  const std::int64_t spare = round_up(rows.count, lanes) - rows.count;
  memset(as_rows.row(rows.count), 0, spare * as_rows.stride * sizeof(float));
  for (std::int64_t i = 0; i < rows.count; i += lanes) {
    transpose_lanes(as_columns.data + i, as_columns.stride, as_rows.row(i), as_rows.stride,
                    as_rows.stride);
  }
}

void write_rows(const Heads& to, HeadRows rows, Matrix from) {
  for (std::int64_t i = 0; i < rows.count; ++i) {
    narrow_to(to.data, to.dtype, to.offset(rows.batch, rows.head, rows.first + i), from.row(i),
              to.width);
  }
}

void write_columns(const Heads& to, HeadRows rows, Matrix from, const float* factors,
                   Matrix stage) {
  for (std::int64_t i = 0; i < rows.count; i += lanes) {
    for (std::int64_t feature = 0; feature < to.width; feature += 4) {
      Floats four[4];
      PUMICE_UNROLL
      for (int j = 0; j < 4; ++j) four[j] = load(from.row(feature + j) + i) * load(factors + i);
      store_columns(stage.row(i) + feature, stage.stride, four);
    }
  }
  write_rows(to, rows, stage);
}

bool Scores::compute(const Forward& job, HeadRows query_rows, HeadRows key_rows,
                     Matrix scaled_queries) const {
  const bool has_mask = job.mask.data != nullptr;
  if (has_mask && !read_mask(*this, job, query_rows, key_rows)) return false;
  read_rows(keys, job.key, key_rows);
  multiply_small({.output = values,
                  .left = keys,
                  .right = scaled_queries,
                  .rows = key_rows.count,
                  .columns = query_rows.count,
                  .depth = job.key.width});
  if (has_mask) add_mask(*this, query_rows.count, key_rows.count);
  hide_distant_keys(values, job, query_rows, key_rows);
  return true;
}

}  // namespace pumice::PUMICE_TARGET
