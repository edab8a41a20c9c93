// Reaches torch without linking to it: tensors and streams through DLPack's C exchange table,
// threads through its stable C symbols.
#pragma once

#include <nanobind/nanobind.h>

#include "pumice/tensor.h"

namespace pumice::bindings {

// Finds the table and routes Pumice's parallel work to torch's pool.
void connect_to_torch();

// `op` and `argument` name the tensor in errors. The caller keeps it alive.
TensorView view_of(nanobind::handle tensor, const char* op, const char* argument);

// The tensor must be contiguous. None gives an absent buffer.
Buffer buffer_of(nanobind::handle tensor, const char* op, const char* argument);

Stream current_stream(Device device);

}  // namespace pumice::bindings
