#include "optim/api/format_1.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/buffers.h"
#include "optim/api/storage.h"

namespace pumice::optim {
namespace {

constexpr std::string_view op = "Optimizer::load";

// One moment in the host's memory.
struct HostMoment {
  HostMoment(const StateFormat& format, bool is_signed, std::int64_t count)
      : values(format.value_count(count), format.coding(is_signed).dtype, {}),
        scales(format.scale_count(count), DType::float32, {}),
        moment{.codec = format.coding(is_signed).codec,
               .values = values.buffer(),
               .scales = scales.buffer()} {}

  Storage values;
  Storage scales;
  Moment moment;
};

Buffer buffer_of(std::vector<float>& values) {
  return {.data = values.data(), .count = std::ssize(values)};
}

}  // namespace

const StateFormat& format_1_code() { return format_of(op, Codec::tapered_unsigned); }

std::string upgraded_state(std::string_view stored, const SavedWeight& weight,
                           const std::vector<MomentKind>& kinds) {
  const std::int64_t count = weight.weight.count;
  std::vector<std::vector<float>> floats;
  for (const MomentKind& kind : kinds) {
    const HostMoment old(format_1_code(), kind.is_signed, count);
    for (const Buffer& part : {old.moment.values, old.moment.scales}) {
      std::memcpy(part.data, stored.data(), bytes_of(part));
      stored.remove_prefix(bytes_of(part));
    }
    decode_moment(op, old.moment, buffer_of(floats.emplace_back(count)), nullptr);
  }

  std::string upgraded;
  for (std::size_t m = 0; m < kinds.size(); ++m) {
    const StateFormat& format = format_of(op, weight.moments[m].codec);
    if (format.is_relative && kinds[m].is_signed) {
      const auto divisor = std::ranges::find(kinds, false, &MomentKind::is_signed) - kinds.begin();
      std::ranges::transform(
          floats[m], floats[divisor], floats[m].begin(),
          [](float mean, float square) { return square > 0 ? mean / std::sqrt(square) : 0; });
    }
    const HostMoment current(format, kinds[m].is_signed, count);
    encode_moment(op, buffer_of(floats[m]), current.moment, nullptr);
    for (const Buffer& part : {current.moment.values, current.moment.scales}) {
      upgraded.append(static_cast<const char*>(part.data), bytes_of(part));
    }
  }
  return upgraded;
}

}  // namespace pumice::optim
