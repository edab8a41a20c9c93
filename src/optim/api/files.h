// Whole files, read and replaced. Failures throw a std::system_error that names the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace pumice::optim {

std::string read_at_most(const std::filesystem::path& file, std::int64_t bytes);

// Written beside `file`, which it replaces on `commit`. Without that it leaves nothing behind,
// and the draft of a killed process is removed by the next Replacement of that file.
class Replacement {
 public:
  explicit Replacement(std::filesystem::path file);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  void append(std::string_view bytes);
  void commit();

 private:
  std::filesystem::path file_;
  std::filesystem::path draft_;
  int descriptor_ = -1;
};

}  // namespace pumice::optim
