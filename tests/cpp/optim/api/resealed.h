// Lets an edited checkpoint reach the checks that come after the checksum's.
#pragma once

#include <cstdint>
#include <string>

#include "optim/api/checksum.h"

namespace pumice::test {

// `file` with its last four bytes replaced by the checksum of the rest.
inline std::string resealed(std::string file) {
  file.resize(file.size() - 4);
  const std::uint32_t checksum = optim::crc32(file);
  return file.append(reinterpret_cast<const char*>(&checksum), 4);
}

}  // namespace pumice::test
