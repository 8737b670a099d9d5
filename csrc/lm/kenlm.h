// What the two families of KenLM binaries share. Such a file is an image of little-endian memory:
//
//   header       see kenlm.cpp
//   word index   hashes of the words, which we have no use for
//   n-grams      see kenlm_probing.cpp and kenlm_trie.cpp
//   words        in the order of their ids, each followed by a zero byte
//
// No offsets are stored: each section's size follows from the counts in the header. So both readers first find every
// section and read the words at the very end, which vouches for the counts, and only then allocate tables.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "reading.h"

namespace w2v2::kenlm {

struct Header {
  bool has_rest_costs, is_quantized, has_short_pointers;
  float slots_per_key;
  std::vector<u64> counts;  // By order, from the 1-grams up. None is above the file's size in bits.
};

// A file, handed out section by section.
class File {
 public:
  explicit File(std::string_view bytes) : start_(bytes.data()), rest_(bytes) {}

  std::string_view rest() const { return rest_; }
  u64 offset(const char* at) const { return u64(at - start_); }
  [[noreturn]] void fail(const char* at, const std::string& problem) const { fail_at("byte", offset(at), problem); }

  const char* take(u64 size, const std::string& name) {
    const char* section = rest_.data();
    if (size > rest_.size()) {
      fail(section, "the file is truncated or corrupt: it has " + std::to_string(rest_.size()) + " of the " +
                        std::to_string(size) + " bytes of its " + name);
    }
    rest_.remove_prefix(size_t(size));
    return section;
  }

  // `at` is where the file has the weights.
  W2V2_INLINE Weights checked(Weights weights, const char* at) const {
    if (!(weights.probability <= kLargestWeight && weights.backoff <= kLargestWeight)) {
      fail(at, "a weight is too large or not a number");
    }
    return weights;
  }

 private:
  const char* start_;
  std::string_view rest_;
};

// Where a probability's sign bit is left out, or used as a flag.
W2V2_INLINE float as_negative(u32 bits) { return bits_as<float>(bits | 0x80000000u); }

// Reads the last section into the model's words and sentence marks, and returns the words by id.
std::vector<std::string_view> read_words(File& file, u64 count, NgramModel& model);

// Each reads all that follows the header.
NgramModel read_probing(File& file, const Header& header);
NgramModel read_trie(File& file, const Header& header);

}  // namespace w2v2::kenlm
