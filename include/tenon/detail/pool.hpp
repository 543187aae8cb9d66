// Memory for one stream's tensors and workspaces, reused so that a warmed-up frame allocates nothing.
#pragma once

#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tenon/detail/driver.hpp>
#include <utility>

namespace tenon::detail {

class Pool : public std::enable_shared_from_this<Pool> {
 public:
  // A null context means host memory.
  explicit Pool(void* context) : context_(context) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    for (const auto& block : spare_) release(block.second);
  }

  // A graph's memory is written on every replay, so each capture has blocks of its own; 0 means no capture.
  std::shared_ptr<void> take(size_t bytes, uint64_t capture) {
    Key key{capture, size_class(bytes)};
    void* block = take_spare(key);
    if (!block) block = allocate(key.second);
    return {block, [pool = shared_from_this(), key](void* returned) {
              ignoring_errors([&] { pool->give_back(key, returned); });
            }};
  }

  // Frees the unused blocks of one capture, or of none.
  void trim(uint64_t capture) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto it = spare_.lower_bound({capture, 0}); it != spare_.end() && it->first.first == capture;
         it = spare_.erase(it)) {
      release(it->second);
    }
  }

  // For a capture that no graph will replay: frees its unused blocks now, and the others as they come back.
  void retire(uint64_t capture) {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      live_captures_.erase(capture);
    }
    trim(capture);
  }

 private:
  using Key = std::pair<uint64_t, size_t>;

  // Eight sizes for each doubling, so that slowly changing sizes keep finding their blocks.
  static size_t size_class(size_t bytes) {
    size_t grain = TENON_WORKSPACE_ALIGNMENT;
    while (grain < bytes / 16) grain *= 2;
    return bytes == 0 ? grain : (bytes + grain - 1) / grain * grain;
  }

  void give_back(Key key, void* block) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (key.first == 0 || live_captures_.count(key.first)) spare_.emplace(key, block);
    else release(block);
  }

  void* take_spare(Key& key) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (key.first != 0) live_captures_.insert(key.first);
    const auto found = spare_.lower_bound(key);
    if (found == spare_.end() || found->first.first != key.first || found->first.second / 2 > key.second)
      return nullptr;
    key = found->first;
    return spare_.extract(found).mapped();
  }

  void* allocate(size_t bytes) {
    try {
      return allocate_once(bytes);
    } catch (const Error& error) {
      if (error.status() != TENON_ERROR_OUT_OF_MEMORY) throw;
      trim(0);
      return allocate_once(bytes);
    }
  }

  void* allocate_once(size_t bytes) const {
    void* block = nullptr;
    if (context_) {
      const CurrentContext current(context_);
      const RelaxedCapture relaxed;
      TENON_DRIVER(cuMemAlloc_v2, &block, bytes);
    } else if (posix_memalign(&block, TENON_WORKSPACE_ALIGNMENT, bytes) != 0) {
      throw Error(TENON_ERROR_OUT_OF_MEMORY, "out of memory while allocating " + std::to_string(bytes) + " bytes");
    }
    return block;
  }

  void release(void* block) const noexcept {
    if (!context_) return std::free(block);
    ignoring_errors([&] {
      const CurrentContext current(context_);
      const RelaxedCapture relaxed;
      TENON_DRIVER(cuMemFree_v2, block);
    });
  }

  void* const context_;
  std::mutex mutex_;
  std::multimap<Key, void*> spare_;
  std::set<uint64_t> live_captures_;
};

}  // namespace tenon::detail
