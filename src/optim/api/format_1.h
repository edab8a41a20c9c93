// The 8-bit state of checkpoint format 1, which is only read.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "optim/api/checkpoint.h"

namespace pumice::optim {

// The format of all its 8-bit moments.
const StateFormat& format_1_code();

// `stored` has the codes and the scales of each moment of `weight`. Returns them as a file of the
// current format has them.
std::string upgraded_state(std::string_view stored, const SavedWeight& weight,
                           const std::vector<MomentKind>& kinds);

}  // namespace pumice::optim
