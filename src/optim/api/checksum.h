#pragma once

#include <cstdint>
#include <string_view>

namespace pumice::optim {

// zlib's CRC-32. `before` is that of the bytes that came earlier.
std::uint32_t crc32(std::string_view bytes, std::uint32_t before = 0);

}  // namespace pumice::optim
