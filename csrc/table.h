// A flat, read-only hash table with linear probing. N-grams, the lexicon and hotwords are each one of these.
//
// Keys are 64-bit hashes that are well mixed in their upper bits. What was hashed is not kept.
#pragma once

#include "portable.h"

namespace w2v2 {

template <class Value>
struct alignas(16) Entry {
  u64 key;  // Zero in a free slot, of which a table has at least one.
  Value value;
};

template <class Value>
struct Table {
  const Entry<Value>* entries;
  u64 slots;  // Zero if there is no table.

  W2V2_INLINE u64 home(u64 key) const { return multiply_high(key, slots); }

  // The slot that holds `key`, or the free one where it belongs.
  W2V2_INLINE u64 slot(u64 key) const {
    u64 at = home(key);
    while (entries[at].key != key && entries[at].key != 0) at = at + 1 == slots ? 0 : at + 1;
    return at;
  }

  W2V2_INLINE const Value* find(u64 key) const {
    const Entry<Value>& entry = entries[slot(key)];
    return entry.key ? &entry.value : nullptr;
  }
};

}  // namespace w2v2
