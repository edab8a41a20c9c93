#include "optim/api/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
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

bool is_named(int descriptor, const std::filesystem::path& file) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(descriptor, &opened) == 0 && ::lstat(file.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

std::filesystem::path folder_of(const std::filesystem::path& file) {
  return file.has_parent_path() ? file.parent_path() : ".";
}

// A draft is locked for as long as its writer lives.
void remove_dead_drafts(const std::filesystem::path& file) {
  const std::string prefix = file.filename().string() + ".partial";
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(folder_of(file), unreadable)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(prefix) || name == prefix ||
        name.find_first_not_of("0123456789", prefix.size()) != std::string::npos) {
      continue;
    }
    const int draft = ::open(entry.path().c_str(), O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (draft < 0) continue;
    if (::flock(draft, LOCK_EX | LOCK_NB) == 0 && is_named(draft, entry.path())) {
      ::unlink(entry.path().c_str());
    }
    ::close(draft);
  }
}

// Without this, a power cut could undo the rename. Not every folder can be opened or synced.
void sync_folder_of(const std::filesystem::path& file) {
  const int folder = ::open(folder_of(file).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;
  const int cause = ::fsync(folder) == 0 ? 0 : errno;
  ::close(folder);
  errno = cause;
  if (cause != 0 && cause != EINVAL && cause != ENOTSUP) fail("write", file);
}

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
  struct stat old{};
  const bool exists = ::stat(file_.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    errno = S_ISDIR(old.st_mode) ? EISDIR : EINVAL;
    fail("replace", file_);
  }
  remove_dead_drafts(file_);
  // Not mkstemp, whose files only their owner can read.
  for (int attempt = 0; descriptor_ < 0; ++attempt) {
    draft_ = file_.string() + ".partial" + std::to_string(attempt);
    descriptor_ = ::open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor_ < 0 && errno != EEXIST) fail("write", file_);
    if (descriptor_ < 0) continue;
    // Where the file system has no locks, nobody removes drafts.
    ::flock(descriptor_, LOCK_EX);
    // Another writer may have taken it for a dead one before it was locked.
    if (!is_named(descriptor_, draft_)) ::close(std::exchange(descriptor_, -1));
  }
  if (exists) ::fchmod(descriptor_, old.st_mode & 0777U);
}

Replacement::~Replacement() {
  if (!draft_.empty()) ::unlink(draft_.c_str());
  ::close(descriptor_);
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
  sync_folder_of(file_);
}

}  // namespace pumice::optim
