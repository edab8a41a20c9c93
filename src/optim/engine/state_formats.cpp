#include "optim/engine/state_formats.h"

#include <algorithm>
#include <string>

#include "pumice/error.h"

namespace pumice::optim {

static_assert(std::ranges::all_of(state_formats,
                                  [](const StateFormat& format) {
                                    return format.block_size == 0 || format.block_size == tile_size;
                                  }),
              "codec_tile_cpu.h and codec_tile_cuda.h keep one scale for each tile");

const StateFormat& format_of(std::string_view op, Codec codec) {
  for (const StateFormat& format : state_formats) {
    if (format.signed_moment.codec == codec || format.divisor.codec == codec) return format;
  }
  throw ArgumentError(op, "a moment's codec", "that of a state format",
                      std::to_string(static_cast<int>(codec)));
}

const StateFormat& format_for(std::string_view op, const Options& options, std::string_view moment,
                              int state_bits, std::int64_t count) {
  const auto demand = static_cast<int>(moment_named(options, moment).demand(options));
  std::string choices;
  for (const auto& [bits, formats] : state_bits_table) {
    if (bits == state_bits) {
      const auto& format = *std::ranges::find(state_formats, formats[demand], &StateFormat::name);
      return count < format.smallest_count ? format_of(op, Codec::float32) : format;
    }
    choices += (choices.empty() ? "" : " or ") + std::to_string(bits);
  }
  throw ArgumentError(op, "state_bits", choices, std::to_string(state_bits));
}

}  // namespace pumice::optim
