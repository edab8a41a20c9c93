#include "optim/api/checksum.h"

#include <array>
#include <cstring>

namespace pumice::optim {
namespace {

// tables[k][b] is the remainder of byte b followed by k zero bytes, to take eight bytes a turn.
constexpr auto tables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> result{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t remainder = byte;
    for (auto& table : result) {
      for (int bit = 0; bit < 8; ++bit)
        remainder = (remainder >> 1) ^ ((remainder & 1) * 0xEDB88320);
      table[byte] = remainder;
    }
  }
  return result;
}();

}  // namespace

std::uint32_t crc32(std::string_view bytes, std::uint32_t before) {
  std::uint32_t remainder = ~before;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data(), 8);
    word ^= remainder;
    remainder = 0;
    for (int k = 0; k < 8; ++k) remainder ^= tables[7 - k][(word >> (8 * k)) & 0xFF];
  }
  for (const unsigned char byte : bytes) {
    remainder = (remainder >> 8) ^ tables[0][(remainder ^ byte) & 0xFF];
  }
  return ~remainder;
}

}  // namespace pumice::optim
