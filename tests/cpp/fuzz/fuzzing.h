// What the fuzzers share.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <span>

namespace pumice::test {

inline void require(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "It is not so that %s\n", claim);
  std::abort();
}

// Gives zeros once it is used up.
class Input {
 public:
  explicit Input(std::span<const std::uint8_t> bytes) : bytes_(bytes) {}

  [[nodiscard]] bool empty() const { return bytes_.empty(); }

  std::uint8_t byte() {
    if (empty()) return 0;
    const std::uint8_t first = bytes_.front();
    bytes_ = bytes_.subspan(1);
    return first;
  }

  // Mostly from `least` to `least + 7`; otherwise beside a power of two, of either sign.
  std::int64_t number(std::int64_t least) {
    const int kind = byte();
    if (kind < 224) return least + (kind % 8);
    const std::uint64_t near = (std::uint64_t{1} << (byte() % 64)) + (kind % 8) - 4;
    return static_cast<std::int64_t>(kind < 248 ? near : 0 - near);
  }

 private:
  std::span<const std::uint8_t> bytes_;
};

}  // namespace pumice::test
