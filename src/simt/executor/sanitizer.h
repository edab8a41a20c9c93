// AddressSanitizer's interface, or nothing in a build without it.
#pragma once

#ifdef __SANITIZE_ADDRESS__
#define PUMICE_WITH_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define PUMICE_WITH_ASAN
#endif
#endif

#ifdef PUMICE_WITH_ASAN
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes) static_cast<void>(0)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes) static_cast<void>(0)
#endif
