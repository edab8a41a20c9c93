// Chooses among the copies of a kernel. The build compiles each *_cpu.cpp once per instruction
// set and each *_cuda.cu for CUDA and for the SIMT executor, in namespace pumice::PUMICE_TARGET.
#pragma once

#include "pumice/runtime.h"
#include "pumice/tensor.h"

namespace pumice {

// Throws a BackendError that says how to rebuild if this build cannot serve `device`.
Backend backend_for(Device device);

// For kernels that have no CUDA copy: the chosen back end, or the fastest in the executor's place.
Backend host_backend();

// Whether the processor can add products of 16-bit integers to this back end's vectors in one
// instruction.
bool has_vnni(Backend backend);

constexpr bool runs_cuda_kernels(Backend backend) {
  return backend == Backend::cuda || backend == Backend::simt;
}

template <class Kernel>
Kernel* choose_kernel(Backend backend, Kernel* scalar, Kernel* avx2, Kernel* avx512, Kernel* neon,
                      Kernel* simt, Kernel* cuda) {
  Kernel* const kernels[] = {scalar, avx2, avx512, neon, simt, cuda};
  return kernels[static_cast<int>(backend)];
}

}  // namespace pumice

// Declares a function in every target's namespace. Use it inside namespace pumice.
// clang-format off
#define PUMICE_DECLARE_KERNEL(...)  \
  namespace scalar { __VA_ARGS__; } \
  namespace avx2 { __VA_ARGS__; }   \
  namespace avx512 { __VA_ARGS__; } \
  namespace neon { __VA_ARGS__; }   \
  namespace simt { __VA_ARGS__; }   \
  namespace cuda { __VA_ARGS__; }
// clang-format on

#ifdef PUMICE_WITH_X86
#define PUMICE_IF_X86(kernel) kernel
#else
#define PUMICE_IF_X86(kernel) nullptr
#endif
#ifdef PUMICE_WITH_NEON
#define PUMICE_IF_NEON(kernel) kernel
#else
#define PUMICE_IF_NEON(kernel) nullptr
#endif
#ifdef PUMICE_WITH_SIMT
#define PUMICE_IF_SIMT(kernel) kernel
#else
#define PUMICE_IF_SIMT(kernel) nullptr
#endif
#ifdef PUMICE_WITH_CUDA
#define PUMICE_IF_CUDA(kernel) kernel
#else
#define PUMICE_IF_CUDA(kernel) nullptr
#endif

// The copy of kernel `name` for a back end that backend_for returned.
#define PUMICE_KERNEL(backend, name)                                               \
  ::pumice::choose_kernel<decltype(::pumice::scalar::name)>(                       \
      backend, ::pumice::scalar::name, PUMICE_IF_X86(::pumice::avx2::name),        \
      PUMICE_IF_X86(::pumice::avx512::name), PUMICE_IF_NEON(::pumice::neon::name), \
      PUMICE_IF_SIMT(::pumice::simt::name), PUMICE_IF_CUDA(::pumice::cuda::name))

// The same for a kernel that has only a *_cpu.cpp. It is null for the other back ends.
#define PUMICE_CPU_KERNEL(backend, name)                                                    \
  ::pumice::choose_kernel<decltype(::pumice::scalar::name)>(                                \
      backend, ::pumice::scalar::name, PUMICE_IF_X86(::pumice::avx2::name),                 \
      PUMICE_IF_X86(::pumice::avx512::name), PUMICE_IF_NEON(::pumice::neon::name), nullptr, \
      nullptr)
