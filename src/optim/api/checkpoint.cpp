#include "optim/api/checkpoint.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/buffers.h"
#include "optim/api/checksum.h"
#include "optim/api/files.h"
#include "optim/api/storage.h"
#include "pumice/error.h"

namespace pumice::optim {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view magic = "pumice optimizer\n";
constexpr std::string_view version = "format 1\n";
// Far beyond any run, and far from overflow.
constexpr std::int64_t most_steps = std::int64_t{1} << 53;
// Bounds the host memory that saving takes.
constexpr std::int64_t elements_a_write = std::int64_t{1} << 22;

std::string header_of(const CheckpointContents& contents) {
  std::string header = std::string(magic) + std::string(version) + contents.rule + "\n" +
                       std::to_string(contents.weights.size()) + " weights\n";
  for (const SavedWeight& each : contents.weights) {
    header += std::to_string(each.weight.count) + " " + to_string(each.weight.dtype) + " with " +
              std::to_string(each.state_bits) + "-bit state\n";
  }
  return header;
}

std::vector<Buffer> body_of(const CheckpointContents& contents) {
  std::vector<Buffer> body{contents.steps};
  for (const SavedWeight& each : contents.weights) {
    body.push_back(each.weight);
    for (const SavedBuffer& state : each.state) body.push_back(state.buffer);
  }
  return body;
}

template <class T>
T value_at(std::string_view bytes, std::size_t offset) {
  T value{};
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

// The line that begins at `start`, fit to print whatever the file holds.
std::string quoted_line(std::string_view text, std::size_t start) {
  std::string line(text.substr(start, std::min<std::size_t>(text.find('\n', start) - start, 80)));
  std::ranges::replace_if(line, [](char c) { return c < ' ' || c > '~'; }, '?');
  return "'" + line + "'";
}

// Why a step could not use `stored`, or nothing.
std::string_view fault_in(std::string_view stored, Holds holds) {
  if (holds == Holds::anything) return {};
  for (std::size_t at = 0; at < stored.size(); at += sizeof(float)) {
    const auto value = value_at<float>(stored, at);
    // Divisors may be infinite or NaN: such gradients leave them so in 32-bit state.
    if (holds == Holds::divisors && value < 0) return "a negative divisor";
    if (holds == Holds::scales && (std::signbit(value) || !std::isfinite(value))) {
      return "a negative or non-finite scale";
    }
  }
  return {};
}

// A checksum shows that a file is as it was written, not that its writer was right.
std::string objection_to_body(std::string_view body, const CheckpointContents& contents) {
  std::size_t offset = bytes_of(contents.steps);
  for (std::size_t index = 0; index < contents.weights.size(); ++index) {
    const auto steps = value_at<std::int64_t>(body, index * sizeof(std::int64_t));
    if (steps < 0 || steps > most_steps) return "has a step count of " + std::to_string(steps);
    offset += bytes_of(contents.weights[index].weight);
    for (const auto& [buffer, holds] : contents.weights[index].state) {
      const std::string_view fault = fault_in(body.substr(offset, bytes_of(buffer)), holds);
      if (!fault.empty()) {
        return "has " + std::string(fault) + " in the state of weight " + std::to_string(index);
      }
      offset += bytes_of(buffer);
    }
  }
  return {};
}

// Why a file cannot be loaded, or nothing.
std::string objection_to(std::string_view file, std::string_view header, std::size_t size,
                         const CheckpointContents& contents) {
  const auto agreed =
      static_cast<std::size_t>(std::ranges::mismatch(file, header).in1 - file.begin());
  if (agreed < std::min(file.size(), header.size())) {
    if (agreed < magic.size()) return "is not a checkpoint of a pumice::Optimizer";
    const std::size_t line = header.rfind('\n', agreed - 1) + 1;
    const bool is_version = line == magic.size();
    return "has " + quoted_line(file, line) +
           (is_version ? " where this release reads " : " where this optimizer has ") +
           quoted_line(header, line);
  }
  if (file.size() < size) {
    return "is cut short: " + std::to_string(file.size()) + " of " + std::to_string(size) +
           " bytes";
  }
  if (file.size() > size) return "is longer than its " + std::to_string(size) + " bytes";
  const std::size_t end = size - sizeof(std::uint32_t);
  if (crc32(file.substr(0, end)) != value_at<std::uint32_t>(file, end)) {
    return "is damaged: its checksum does not match";
  }
  return objection_to_body(file.substr(header.size()), contents);
}

}  // namespace

void write_checkpoint(const std::filesystem::path& file, const CheckpointContents& contents) {
  Replacement output(file);
  std::string bytes = header_of(contents);
  std::uint32_t checksum = crc32(bytes);
  output.append(bytes);
  for (const Buffer& buffer : body_of(contents)) {
    for (std::int64_t first = 0; first < buffer.count; first += elements_a_write) {
      const Buffer part = part_of(buffer, first, std::min(elements_a_write, buffer.count - first));
      bytes.resize(bytes_of(part));
      read_buffer(part, bytes.data(), contents.stream);
      checksum = crc32(bytes, checksum);
      output.append(bytes);
    }
  }
  output.append({reinterpret_cast<const char*>(&checksum), sizeof checksum});
  output.commit();
}

void read_checkpoint(const std::filesystem::path& file, const CheckpointContents& contents) {
  const std::string header = header_of(contents);
  const std::vector<Buffer> body = body_of(contents);
  auto size = static_cast<std::int64_t>(header.size() + sizeof(std::uint32_t));
  for (const Buffer& buffer : body) size += bytes_of(buffer);

  // The optimizer's own sizes bound what is read, so no file can ask for more memory.
  const std::string bytes = read_at_most(file, size + 1);
  const std::string objection = objection_to(bytes, header, size, contents);
  if (!objection.empty()) throw CheckpointError("pumice: " + file.string() + " " + objection);

  const char* next = bytes.data() + header.size();
  for (const Buffer& buffer : body) {
    write_buffer(next, buffer, contents.stream);
    next += bytes_of(buffer);
  }
}

}  // namespace pumice::optim
