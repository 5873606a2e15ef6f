#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <vector>

namespace inphase {

/// Allocates KV cache pages or state slots by index, with reference counts.
class Pool {
 public:
  explicit Pool(int64_t size) { grow_to(size); }

  void grow_to(int64_t size) {
    for (auto id = static_cast<int32_t>(size); id-- > std::ssize(users_);) {
      free_.push_back(id);
    }
    users_.resize(size, 0);
  }

  int64_t size() const { return std::ssize(users_); }
  int64_t free_count() const { return std::ssize(free_); }

  int32_t acquire() {
    TORCH_CHECK(!free_.empty(), "the pool is exhausted");
    const int32_t id = free_.back();
    free_.pop_back();
    return share(id);
  }

  int32_t share(int32_t id) {
    ++users_[id];
    return id;
  }

  void release(int32_t id) {
    TORCH_CHECK(users_[id] > 0, "released ", id, ", which is free");
    if (--users_[id] == 0) {
      free_.push_back(id);
    }
  }

 private:
  std::vector<int32_t> users_;
  std::vector<int32_t> free_;
};

}  // namespace inphase
