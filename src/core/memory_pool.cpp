#include "core/memory_pool.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <list>
#include <map>
#include <mutex>
#include <new>
#include <set>
#include <system_error>
#include <thread>

#include "core/huge_pages.h"
#include "core/portable.h"

namespace pumice {
namespace {

// Only touched pages cost memory, so a region is large enough to hold most steps whole.
constexpr std::int64_t region_bytes = std::int64_t{1} << 30;
// Faulting memory in again takes well under a hundredth of this time for each gigabyte.
constexpr std::chrono::seconds idle_period{10};

char* map_memory(std::int64_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return start == MAP_FAILED ? nullptr : static_cast<char*>(start);
}

// One mapping, and the free ranges in it as offsets.
class Region {
 public:
  Region(char* start, std::int64_t bytes) : start_(start), bytes_(bytes) {
    advise_huge_pages(start, bytes);
    add_gap(0, bytes);
  }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() { munmap(start_, bytes_); }

  [[nodiscard]] bool holds(const char* block) const {
    return block >= start_ && block < start_ + bytes_;
  }
  [[nodiscard]] bool is_unused() const { return by_size_.contains({bytes_, 0}); }

  // From the smallest gap that fits, or null.
  char* take(std::int64_t bytes) {
    const auto best = by_size_.lower_bound({bytes, 0});
    if (best == by_size_.end()) return nullptr;
    const auto [size, offset] = *best;
    remove_gap(offset, size);
    if (size > bytes) add_gap(offset + bytes, size - bytes);
    recent_end_ = std::max(recent_end_, offset + bytes);
    return start_ + offset;
  }

  void give_back(const char* block, std::int64_t bytes) {
    std::int64_t offset = block - start_;
    if (const auto next = by_offset_.find(offset + bytes); next != by_offset_.end()) {
      bytes += next->second;
      remove_gap(next->first, next->second);
    }
    if (const auto next = by_offset_.lower_bound(offset); next != by_offset_.begin()) {
      if (const auto [before, size] = *std::prev(next); before + size == offset) {
        remove_gap(before, size);
        offset = before;
        bytes += size;
      }
    }
    add_gap(offset, bytes);
  }

  // Drops the free pages beyond every block that was taken since the last call, or else all.
  // Returns whether it kept any.
  bool trim(bool keep_recent) {
    const std::int64_t kept = keep_recent ? recent_end_ : 0;
    const std::int64_t page = sysconf(_SC_PAGESIZE);
    for (const auto& [offset, size] : by_offset_) {
      const std::int64_t first = round_up(std::max(offset, kept), page);
      const std::int64_t end = (offset + size) / page * page;
      if (first < end) madvise(start_ + first, end - first, MADV_DONTNEED);
    }
    recent_end_ = 0;
    return kept > 0;
  }

 private:
  void add_gap(std::int64_t offset, std::int64_t size) {
    by_offset_.emplace(offset, size);
    by_size_.emplace(size, offset);
  }
  void remove_gap(std::int64_t offset, std::int64_t size) {
    by_offset_.erase(offset);
    by_size_.erase({size, offset});
  }

  char* start_;
  std::int64_t bytes_;
  std::int64_t recent_end_ = 0;
  std::map<std::int64_t, std::int64_t> by_offset_;
  std::set<std::pair<std::int64_t, std::int64_t>> by_size_;
};

class Pool {
 public:
  // Never destroyed: tensors and the trimming thread may outlive static objects.
  static Pool& instance() {
    static Pool& pool = *new Pool;
    return pool;
  }

  char* take(std::int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    for (Region& region : regions_) {
      if (char* block = region.take(bytes)) return block;
    }
    unmap_unused();
    // A small machine refuses a mapping that is larger than its memory.
    for (std::int64_t size = std::max(bytes, region_bytes);; size = std::max(bytes, size / 2)) {
      if (char* start = map_memory(size)) return regions_.emplace_back(start, size).take(bytes);
      if (size == bytes) throw std::bad_alloc();
    }
  }

  void give_back(char* block, std::int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    std::ranges::find_if(regions_, [&](const Region& region) {
      return region.holds(block);
    })->give_back(block, bytes);
    if (trimming_) return;
    try {
      std::thread([this] { trim_until_idle(); }).detach();
      trimming_ = true;
    } catch (const std::system_error&) {
      trim(false);
    }
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    trim(false);
  }

 private:
  Pool() {
    // A forked child has no trimming thread, and must not inherit a lock that it held.
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] {
                     instance().trimming_ = false;
                     instance().mutex_.unlock();
                   });
  }

  void unmap_unused() {
    std::erase_if(regions_, [](const Region& region) { return region.is_unused(); });
  }

  bool trim(bool keep_recent) {
    bool kept = false;
    for (Region& region : regions_) kept |= region.trim(keep_recent);
    if (!kept) unmap_unused();
    return kept;
  }

  void trim_until_idle() {
    for (bool more = true; more;) {
      std::this_thread::sleep_for(idle_period);
      const std::scoped_lock lock(mutex_);
      more = trimming_ = trim(true);
    }
  }

  std::mutex mutex_;
  // Oldest first, so that every step fills them in one order and touches the same pages.
  std::list<Region> regions_;
  bool trimming_ = false;
};

}  // namespace

PooledBlock::PooledBlock(std::int64_t bytes)
    : bytes_(round_up(std::max<std::int64_t>(bytes, 1), 64)),
      data_(Pool::instance().take(bytes_)) {}

PooledBlock::~PooledBlock() { Pool::instance().give_back(data_, bytes_); }

void release_pooled_memory() { Pool::instance().release(); }

}  // namespace pumice
