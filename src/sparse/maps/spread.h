// sparse_spread on a device, which may share its wait with sparse_index.
#pragma once

#include "sparse/maps/kernels.h"
#include "sparse/target.h"

namespace pumice {

// `pending` is a report on the device that queued work is still to fill in, or null. The result is
// that report, with the cells reached.
MapReport spread_on_device(const Target& target, const SparseSpread& spread,
                           const Buffer& workspace, MapReport* pending);

}  // namespace pumice
