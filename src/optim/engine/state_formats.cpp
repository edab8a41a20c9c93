#include "optim/engine/state_formats.h"

#include <algorithm>
#include <string>

#include "pumice/error.h"

namespace pumice::optim {

static_assert(
    std::ranges::all_of(state_formats,
                        [](const StateFormat& format) {
                          return format.value_bits % 8 == 0 &&
                                 (format.block_size == 0 || format.block_size == tile_size);
                        }),
    "codec_tile_cpu.h and codec_tile_cuda.h move whole bytes, and one scale for each tile");

const StateFormat& format_of(std::string_view op, Codec codec) {
  for (const StateFormat& format : state_formats) {
    if (format.signed_moment.codec == codec || format.divisor.codec == codec) return format;
  }
  throw ArgumentError(op, "a moment's codec", "that of a state format",
                      std::to_string(static_cast<int>(codec)));
}

const StateFormat& format_for(std::string_view op, int state_bits, std::int64_t count) {
  std::string choices;
  for (const StateFormat& format : state_formats) {
    if (format.state_bits == 0) continue;
    if (format.state_bits == state_bits) {
      return count < format.smallest_count ? format_of(op, Codec::float32) : format;
    }
    choices += (choices.empty() ? "" : " or ") + std::to_string(format.state_bits);
  }
  throw ArgumentError(op, "state_bits", choices, std::to_string(state_bits));
}

}  // namespace pumice::optim
