#include "optim/api/checkpoint.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/buffers.h"
#include "optim/api/checksum.h"
#include "optim/api/files.h"
#include "optim/api/format_1.h"
#include "optim/api/storage.h"
#include "pumice/error.h"

namespace pumice::optim {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view magic = "pumice optimizer\n";
constexpr int current_version = 2;
// Far beyond any run, and far from overflow.
constexpr std::int64_t most_steps = std::int64_t{1} << 53;
// Bounds the host memory that saving takes.
constexpr std::int64_t elements_a_write = std::int64_t{1} << 22;

// Divisors and scales are float32, and a step needs them to be in range.
enum class Holds : std::uint8_t { anything, divisors, scales, scales_with_parity };

struct Part {
  Buffer buffer;
  Holds holds;
};

std::string first_lines(int version) {
  return std::string(magic) + "format " + std::to_string(version) + "\n";
}

std::string header_of(const CheckpointContents& contents, int version) {
  std::string header = first_lines(version) + contents.rule;
  for (const MomentKind& kind : contents.kinds) (header += ' ') += kind.name;
  header += "\n" + std::to_string(contents.weights.size()) + " weights\n";
  for (const SavedWeight& each : contents.weights) {
    header += std::to_string(each.weight.count) + " " + to_string(each.weight.dtype) + " with " +
              std::to_string(each.state_bits) + "-bit state\n";
  }
  return header;
}

// For the codes of format 1, the buffers give only sizes.
std::vector<Part> state_of(const SavedWeight& weight, const std::vector<MomentKind>& kinds,
                           int version) {
  std::vector<Part> parts;
  for (std::size_t m = 0; m < kinds.size(); ++m) {
    const Moment& moment = weight.moments[m];
    const bool is_signed = kinds[m].is_signed;
    if (moment.codec == Codec::float32) {
      parts.push_back({moment.values, is_signed ? Holds::anything : Holds::divisors});
    } else if (version == 1) {
      const DType dtype = format_1_code().coding(is_signed).dtype;
      parts.push_back({{.count = weight.weight.count, .dtype = dtype}, Holds::anything});
      parts.push_back({moment.scales, Holds::scales});
    } else {
      parts.push_back({moment.values, Holds::anything});
      parts.push_back({moment.scales, Holds::scales_with_parity});
    }
  }
  return parts;
}

std::vector<Buffer> body_of(const CheckpointContents& contents, int version) {
  std::vector<Buffer> body{contents.steps};
  for (const SavedWeight& each : contents.weights) {
    body.push_back(each.weight);
    for (const Part& part : state_of(each, contents.kinds, version)) body.push_back(part.buffer);
  }
  return body;
}

std::size_t file_size(const CheckpointContents& contents, int version) {
  std::size_t size = header_of(contents, version).size() + sizeof(std::uint32_t);
  for (const Buffer& buffer : body_of(contents, version)) size += bytes_of(buffer);
  return size;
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
    if (holds == Holds::divisors) {
      if (value < 0) return "a negative divisor";
    } else if (std::signbit(value) || !std::isfinite(value)) {
      return "a negative or non-finite scale";
    }
    const bool is_odd = std::popcount(std::bit_cast<std::uint32_t>(value)) % 2 == 1;
    if (holds == Holds::scales_with_parity && is_odd) return "a scale with a flipped bit";
  }
  return {};
}

// A checksum shows that a file is as it was written, not that its writer was right.
std::string objection_to_body(std::string_view body, const CheckpointContents& contents,
                              int version) {
  std::size_t offset = bytes_of(contents.steps);
  for (std::size_t index = 0; index < contents.weights.size(); ++index) {
    const auto steps = value_at<std::int64_t>(body, index * sizeof(std::int64_t));
    if (steps < 0 || steps > most_steps) return "has a step count of " + std::to_string(steps);
    offset += bytes_of(contents.weights[index].weight);
    for (const auto& [buffer, holds] : state_of(contents.weights[index], contents.kinds, version)) {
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
std::string objection_to(std::string_view file, const CheckpointContents& contents, int version) {
  const std::string header = header_of(contents, version);
  const std::size_t size = file_size(contents, version);
  const auto agreed =
      static_cast<std::size_t>(std::ranges::mismatch(file, header).in1 - file.begin());
  if (agreed < std::min(file.size(), header.size())) {
    if (agreed < magic.size()) return "is not a checkpoint of a pumice::Optimizer";
    const std::size_t line = header.rfind('\n', agreed - 1) + 1;
    const bool is_version = line == magic.size();
    return "has " + quoted_line(file, line) +
           (is_version ? " where this release reads up to " : " where this optimizer has ") +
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
  return objection_to_body(file.substr(header.size()), contents, version);
}

// A body of format 1 in the current format.
std::string upgraded(std::string_view body, const CheckpointContents& contents) {
  const auto take = [&](std::size_t size) {
    const std::string_view taken = body.substr(0, size);
    body.remove_prefix(size);
    return taken;
  };
  std::string result(take(bytes_of(contents.steps)));
  for (const SavedWeight& each : contents.weights) {
    result += take(bytes_of(each.weight));
    std::size_t size = 0;
    for (const Part& part : state_of(each, contents.kinds, 1)) size += bytes_of(part.buffer);
    const std::string_view state = take(size);
    result +=
        each.state_bits == 32 ? std::string(state) : upgraded_state(state, each, contents.kinds);
  }
  return result;
}

}  // namespace

void write_checkpoint(const std::filesystem::path& file, const CheckpointContents& contents) {
  Replacement output(file);
  std::string bytes = header_of(contents, current_version);
  std::uint32_t checksum = crc32(bytes);
  output.append(bytes);
  for (const Buffer& buffer : body_of(contents, current_version)) {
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
  // The optimizer's own sizes bound what is read, so no file can ask for more memory.
  const auto most = static_cast<std::int64_t>(file_size(contents, current_version));
  std::string bytes = read_at_most(file, most + 1);
  const int version = bytes.starts_with(first_lines(1)) ? 1 : current_version;
  const std::string objection = objection_to(bytes, contents, version);
  if (!objection.empty()) throw CheckpointError("pumice: " + file.string() + " " + objection);

  bytes.erase(0, header_of(contents, version).size());
  if (version == 1) bytes = upgraded(bytes, contents);
  const char* next = bytes.data();
  for (const Buffer& buffer : body_of(contents, current_version)) {
    write_buffer(next, buffer, contents.stream);
    next += bytes_of(buffer);
  }
}

}  // namespace pumice::optim
