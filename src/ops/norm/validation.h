// Checks the arguments of a normalization. Each function throws an ArgumentError.
#pragma once

#include "pumice/norm.h"

namespace pumice::norm {

const char* name_of(const NormForward& arguments);
const char* name_of(const NormBackward& arguments);

void validate(const NormForward& arguments);
void validate(const NormBackward& arguments);

// Reads the weight, which must be in CPU memory.
void check_output_is_invertible(const NormBackward& arguments);

}  // namespace pumice::norm
