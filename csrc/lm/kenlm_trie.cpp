// KenLM's trie binaries. An n-gram's children are those that extend it by an older word, so a walk from the root meets
// words in the order in which our keys take them in. After the header:
//
//   word index   u64 number of words without <unk>, and a u64 hash for each 1-gram
//   codebooks    if quantised: u8 version, u8 bits of a probability's code, u8 bits of a back-off's, 5 of padding;
//                then from the 2-grams up, a float for each probability code and each back-off code
//   1-grams      (f32 probability, f32 back-off, u64 pointer) by word id, and two to spare
//   each order   records packed from the lowest bit up, with one to spare, and 8 bytes of padding:
//                  word | probability without its sign (31) | back-off (32) | pointer
//                  word | back-off code | probability code | pointer                      if quantised
//
// A pointer is the index of a record's first child, and the next record's pointer ends the children. The highest order
// has neither back-offs nor pointers. Short pointers keep only their low bits in the records. Those are then preceded
// by u8 version, u8 the most bits that may be left out, and an aligned u64 array: for each value of the high bits, the
// first record whose pointer has reached it.
#include "kenlm.h"

namespace w2v2::kenlm {
namespace {

constexpr u64 kUnigramBytes = 16;

int bit_width(u64 value) {
  int bits = 0;
  for (; value; value >>= 1) ++bits;
  return bits;
}

// The n-grams of one order above the first.
struct Level {
  u64 count = 0;
  const char* records = nullptr;
  int word_bits = 0, probability_bits = 31, backoff_bits = 32, pointer_bits = 0;
  const char *probabilities = nullptr, *backoffs = nullptr;  // Codebooks.
  const char* high_starts = nullptr;
  u64 highest_high = 0;

  // How far the walk has come: the next record, and the high bits of the last pointer read.
  u64 next = 0, high = 0;

  u64 record_bits() const { return u64(word_bits + probability_bits + backoff_bits + pointer_bits); }
  const char* record(u64 index) const { return records + index * record_bits() / 8; }

  // At most 57 bits.
  W2V2_INLINE u64 field(u64 index, int offset, int bits) const {
    const u64 bit = index * record_bits() + u64(offset);
    return load<u64>(records + bit / 8) >> bit % 8 & ((1ull << bits) - 1);
  }

  W2V2_INLINE Weights weights(u64 index) const {
    if (!probabilities) {
      return {as_negative(u32(field(index, word_bits, 31))),
              bits_as<float>(u32(field(index, word_bits + 31, backoff_bits)))};
    }
    return {load<float>(probabilities + 4 * field(index, word_bits + backoff_bits, probability_bits)),
            backoffs ? load<float>(backoffs + 4 * field(index, word_bits, backoff_bits)) : 0};
  }

  // For indices that never decrease.
  W2V2_INLINE u64 pointer(u64 index) {
    while (high < highest_high && load<u64>(high_starts + 8 * (high + 1)) <= index) ++high;
    return high << pointer_bits | field(index, word_bits + probability_bits + backoff_bits, pointer_bits);
  }
};

void take_codebooks(File& file, std::vector<Level>& levels) {
  const char* settings = file.take(8, "codebooks");
  if (settings[0] != 2) file.fail(settings, "the codebooks have an unknown version");
  const int probability_bits = u8(settings[1]), backoff_bits = u8(settings[2]);
  if (smaller(probability_bits, backoff_bits) < 1 || larger(probability_bits, backoff_bits) > 25) {
    file.fail(settings + 1, "quantised weights must have from 1 to 25 bits");
  }
  for (Level& level : levels) {
    level.probability_bits = probability_bits;
    level.probabilities = file.take(4ull << probability_bits, "codebooks");
    if (&level == &levels.back()) break;
    level.backoff_bits = backoff_bits;
    level.backoffs = file.take(4ull << backoff_bits, "codebooks");
  }
}

// The file does not say how many bits were left out. It is the fewest that make the level as small as it can be.
void take_high_bits(File& file, Level& level, u64 children) {
  const char* settings = file.take(2, "pointers");
  if (settings[0] != 0) file.fail(settings, "the compressed pointers have an unknown version");
  const int whole = level.pointer_bits;
  const auto size_in_bits = [&](int kept) { return (level.count + 1) * u64(kept) + 64 * (children >> kept); };
  for (int kept = whole; kept >= larger(whole - u8(settings[1]), 0); --kept) {
    if (size_in_bits(kept) < size_in_bits(level.pointer_bits)) level.pointer_bits = kept;
  }
  level.highest_high = children >> level.pointer_bits;
  // Eight bytes are set aside for the settings, and seven for aligning the array.
  file.take(8 - 2 + 7 + 8 * (level.highest_high + 1), "pointers");
  level.high_starts = settings + 8 + (8 - file.offset(settings) % 8) % 8;
}

// A depth-first walk, which reads each level once from start to end.
class Walk {
 public:
  Walk(const File& file, std::vector<Level> levels, const std::vector<std::string_view>& words, NgramModel& model)
      : file_(file), levels_(std::move(levels)), first_copies_(words.size()), model_(model) {
    // Words are sorted by their hashes, so the copies of a repeated one are adjacent.
    for (u32 id = 1; id < words.size(); ++id)
      first_copies_[id] = words[id] == words[id - 1] ? first_copies_[id - 1] : id;
    model.tables.resize(levels_.size());
    for (size_t n = 0; n < levels_.size(); ++n) {
      model.tables[n].reserve(levels_[n].count);
      inserters_.emplace_back(model.tables[n], "byte");
    }
  }

  void run(const char* unigrams) {
    for (u32 word = 0; word < first_copies_.size(); ++word) {
      const char* pointer = unigrams + (word + 1) * kUnigramBytes + 8;
      if (const u64 end = load<u64>(pointer); end != levels_[0].next) visit(0, id_of(word), end, pointer);
    }
    for (size_t n = 0; n < levels_.size(); ++n) {
      const Level& level = levels_[n];
      if (level.next != level.count) {
        file_.fail(level.record(level.next), "no pointer leads to the last of the " + ngrams_name(int(n) + 2));
      }
      inserters_[n].finish();
    }
  }

 private:
  // Only one copy of a repeated word is part of any n-gram, and it may not be the first. It takes the first's place.
  W2V2_INLINE u32 id_of(u32 word) {
    const u32 id = first_copies_[word];
    if (id != word) model_.unigrams[id] = model_.unigrams[word];
    return id;
  }

  // Adds the children of `parent_key` and all below them. `pointer` is where the file has `end`.
  void visit(size_t depth, u64 parent_key, u64 end, const char* pointer) {
    Level& level = levels_[depth];
    if (end < level.next || end > level.count) {
      file_.fail(pointer, "a pointer into the " + ngrams_name(int(depth) + 2) + " is out of order or out of range");
    }
    for (u64 previous = 0; level.next < end; ++level.next) {
      const char* record = level.record(level.next);
      const u64 word = level.field(level.next, 0, level.word_bits);
      if (word < previous || word >= first_copies_.size()) {
        file_.fail(record, "a word of the " + ngrams_name(int(depth) + 2) + " is out of order or out of range");
      }
      previous = word;
      const u64 key = with_older_word(parent_key, id_of(u32(word)));
      inserters_[depth].add(key, file_.checked(level.weights(level.next), record), file_.offset(record));
      if (depth + 1 < levels_.size())
        visit(depth + 1, key, level.pointer(level.next + 1), level.record(level.next + 1));
    }
  }

  const File& file_;
  std::vector<Level> levels_;
  std::vector<u32> first_copies_;  // By word id.
  NgramModel& model_;
  std::vector<Inserter> inserters_;
};

}  // namespace

NgramModel read_trie(File& file, const Header& header) {
  const std::vector<u64>& counts = header.counts;
  const char* index = file.take(8 + 8 * counts[0], "word index");
  if (load<u64>(index) >= counts[0]) file.fail(index, "the number of words disagrees with the header");

  std::vector<Level> levels(counts.size() - 1);
  levels.back().backoff_bits = 0;
  if (header.is_quantized) take_codebooks(file, levels);
  const char* unigrams = file.take((counts[0] + 2) * kUnigramBytes, ngrams_name(1));
  for (size_t n = 0; n < levels.size(); ++n) {
    Level& level = levels[n];
    level.count = counts[n + 1];
    level.word_bits = bit_width(counts[0]);
    if (n + 1 < levels.size()) {
      level.pointer_bits = bit_width(counts[n + 2]);
      if (header.has_short_pointers) take_high_bits(file, level, counts[n + 2]);
    }
    level.records = file.take(((level.count + 1) * level.record_bits() + 7) / 8 + 8, ngrams_name(int(n) + 2));
  }

  NgramModel model;
  const std::vector<std::string_view> words = read_words(file, load<u64>(index) + 1, model);
  model.unigrams.resize(words.size());
  for (u64 id = 0; id < words.size(); ++id) {
    const char* unigram = unigrams + id * kUnigramBytes;
    model.unigrams[id] = file.checked(load<Weights>(unigram), unigram);
  }
  Walk(file, std::move(levels), words, model).run(unigrams);
  return model;
}

}  // namespace w2v2::kenlm
