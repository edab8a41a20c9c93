// Host memory for activations and scratch, which is reused from one training step to the next.
//
// malloc serves a step badly either way: what it keeps is too fragmented to reuse, and what it
// returns costs page faults in the next step. The pool holds only large blocks, joins free
// neighbours, and so lets the backward pass's gradients take the activations' place. Memory that
// has not been needed for some seconds goes back to the system.
#pragma once

#include <cstdint>

namespace pumice {

// Uninitialized, at a multiple of 64 bytes. Any thread may destroy it.
class PooledBlock {
 public:
  // Throws std::bad_alloc if the system refuses.
  explicit PooledBlock(std::int64_t bytes);
  PooledBlock(const PooledBlock&) = delete;
  PooledBlock& operator=(const PooledBlock&) = delete;
  ~PooledBlock();

  [[nodiscard]] void* data() const { return data_; }

 private:
  std::int64_t bytes_;
  char* data_;
};

// Returns all of the pool's free memory to the system now.
void release_pooled_memory();

}  // namespace pumice
