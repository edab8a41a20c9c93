#include "core/huge_pages.h"

#include <memory>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace pumice {

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  auto space = static_cast<std::size_t>(bytes);
  if (space < 2 * huge_page || std::align(huge_page, huge_page, data, space) == nullptr) return;
  madvise(data, space - (space % huge_page), MADV_HUGEPAGE);
#endif
}

}  // namespace pumice
