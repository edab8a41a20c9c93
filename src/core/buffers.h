// The sizes and parts of buffers.
#pragma once

#include <cstdint>

#include "core/strides.h"
#include "pumice/tensor.h"

namespace pumice {

std::int64_t bytes_of(const Buffer& buffer);
ByteRange byte_range(const Buffer& buffer);

// `count` elements from `first` on.
Buffer part_of(const Buffer& buffer, std::int64_t first, std::int64_t count);

// advise_huge_pages, if the buffer is in the host's memory.
void prepare_output(const Buffer& output);

}  // namespace pumice
