// What the executor's scheduler (block.cpp), memory (memory.cpp) and grid (device.cpp) share.
#pragma once

#include <string>

#include "simt/executor/executor.h"

namespace pumice::simt::executor {

// Runs blockDim.x threads to their ends. Returns what went wrong, or an empty string.
std::string run_block(void (*body)(const void*), const void* context, bool backwards);

void poison_shared_memory(std::int64_t bytes);
bool shared_memory_was_overrun();

}  // namespace pumice::simt::executor
