// What the readers of all formats share.
#pragma once

#include <limits>
#include <string>

#include "model.h"

namespace w2v2 {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// Far above any real weight, and low enough that no sum of weights overflows. SRILM writes back-offs of up to 100.
constexpr float kLargestWeight = 1e4f;
// Among a billion sound keys, the worst is about 300 slots from home. Keys that pile up would take quadratic time.
constexpr u64 kLongestProbe = 4096;

static_assert(kMaxOrder == 6);
constexpr const char* kOrderTooHigh = "models of an order above 6 are not supported";

// Files and hosts are little-endian.
template <class T>
W2V2_INLINE T load(const char* bytes) {
  T value;
  memcpy(&value, bytes, sizeof value);
  return value;
}

// `unit` is "line" or "byte".
[[noreturn]] inline void fail_at(const char* unit, u64 place, const std::string& problem) {
  throw FormatError(unit + (' ' + std::to_string(place)) + ": " + problem);
}

inline std::string ngrams_name(int order) { return std::to_string(order) + "-grams"; }

// Adds n-grams to a table. Each would miss the cache, so it waits in a short queue while its slot is fetched.
// Of a repeated n-gram the first counts, as in KenLM.
class Inserter {
 public:
  Inserter(OwnedTable<Weights>& table, const char* unit) : table_(table), unit_(unit) {}

  // `place` is where the file has the n-gram.
  W2V2_INLINE void add(u64 key, Weights weights, u64 place) {
    table_.prefetch(key);
    Waiting& oldest = queue_[added_ % kQueue];
    if (added_++ >= kQueue) insert(oldest);
    oldest = {key, weights, place};
  }

  void finish() {
    for (u64 n = added_ - smaller(added_, kQueue); n < added_; ++n) insert(queue_[n % kQueue]);
    added_ = 0;
  }

 private:
  static constexpr u64 kQueue = 32;

  struct Waiting {
    u64 key;
    Weights weights;
    u64 place;
  };

  W2V2_INLINE void insert(const Waiting& ngram) {
    if (ngram.key == 0) fail_at(unit_, ngram.place, "the n-gram's hash is zero, which is reserved");
    const auto [weights, fresh] = table_.insert(ngram.key);
    if (fresh) weights = ngram.weights;
    if (table_.longest_probe() > kLongestProbe) {
      fail_at(unit_, ngram.place, "thousands of n-grams have nearly the same hash, so the file is corrupt");
    }
  }

  OwnedTable<Weights>& table_;
  const char* unit_;
  Waiting queue_[kQueue];
  u64 added_ = 0;
};

}  // namespace w2v2
