#include "optim/api/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>
#include <utility>

namespace pumice::optim {
namespace {

[[noreturn]] void fail(const char* action, const std::filesystem::path& file) {
  const int cause = errno;
  throw std::system_error(cause, std::generic_category(),
                          std::string("pumice: cannot ") + action + " " + file.string());
}

struct Closer {
  void operator()(std::FILE* stream) const { std::fclose(stream); }
};

}  // namespace

std::string read_at_most(const std::filesystem::path& file, std::int64_t bytes) {
  const std::unique_ptr<std::FILE, Closer> stream(std::fopen(file.c_str(), "rbe"));
  if (!stream) fail("read", file);
  std::string contents(bytes, '\0');
  contents.resize(std::fread(contents.data(), 1, contents.size(), stream.get()));
  if (std::ferror(stream.get()) != 0) fail("read", file);
  return contents;
}

Replacement::Replacement(std::filesystem::path file) : file_(std::move(file)) {
  // Not mkstemp, whose files only their owner can read.
  for (int attempt = 0; descriptor_ < 0; ++attempt) {
    draft_ = file_.string() + ".partial" + std::to_string(attempt);
    descriptor_ = ::open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor_ < 0 && errno != EEXIST) fail("write", file_);
  }
}

Replacement::~Replacement() {
  ::close(descriptor_);
  if (!draft_.empty()) ::unlink(draft_.c_str());
}

void Replacement::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail("write", file_);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void Replacement::commit() {
  if (::fsync(descriptor_) != 0) fail("write", file_);
  if (::rename(draft_.c_str(), file_.c_str()) != 0) fail("replace", file_);
  draft_.clear();
}

}  // namespace pumice::optim
