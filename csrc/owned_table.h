// The memory of a `Table` on the host, and how it is filled.
#pragma once

#include <utility>
#include <vector>

#include "table.h"

namespace w2v2 {

template <class Value>
class OwnedTable {
 public:
  Table<Value> view() const { return {entries_.data(), entries_.size()}; }
  u64 size() const { return size_; }
  u64 room() const { return room_; }
  // The furthest from its home that a key was inserted.
  u64 longest_probe() const { return longest_probe_; }

  // Makes room for `count` keys in all, in a table that they fill to two thirds.
  void reserve(u64 count) {
    if (count <= room_) return;
    const auto old = std::exchange(entries_, std::vector<Entry<Value>>(count + count / 2 + 1));
    room_ = count;
    for (const Entry<Value>& entry : old) {
      if (entry.key) entries_[view().slot(entry.key)] = entry;
    }
  }

  // Starts to load the slot where a search for `key` begins.
  W2V2_INLINE void prefetch(u64 key) const {
    const Entry<Value>* home = &entries_[view().home(key)];
#if !defined(_MSC_VER)
    __builtin_prefetch(home);
#elif defined(_M_X64)
    _mm_prefetch(reinterpret_cast<const char*>(home), _MM_HINT_T0);
#else
    __prefetch(home);
#endif
  }

  // The value of `key`, and whether the key is new. A new key's value is zero.
  std::pair<Value&, bool> insert(u64 key) {
    if (size_ == room_) reserve(2 * room_ + 8);
    const u64 home = view().home(key), slot = view().slot(key);
    longest_probe_ = larger<u64>(longest_probe_, slot - home + (slot < home ? entries_.size() : 0));
    Entry<Value>& entry = entries_[slot];
    const bool fresh = entry.key == 0;
    entry.key = key;
    size_ += fresh;
    return {entry.value, fresh};
  }

 private:
  std::vector<Entry<Value>> entries_ = std::vector<Entry<Value>>(1);
  u64 size_ = 0, room_ = 0, longest_probe_ = 0;
};

}  // namespace w2v2
