#include "words.h"

#include <algorithm>
#include <stdexcept>

namespace w2v2 {
namespace {

// Calls `body` with the hash of each prefix that ends on a whole letter, its letters, and the rest of the word.
template <class Body>
void each_prefix(std::string_view word, Body body) {
  u64 hash = kNoLetters;
  int letters = 0;
  for (size_t at = 0; at < word.size(); ++at) {
    hash = hash_step(hash, u8(word[at]));
    const std::string_view rest = word.substr(at + 1);
    if (rest.empty() || starts_letter(u8(rest[0]))) body(hash, ++letters, rest);
  }
}

// The distinct prefixes of the words. In sorted order, each word adds those that the one before it lacks.
u64 count_prefixes(std::vector<std::string_view> words) {
  std::sort(words.begin(), words.end());
  u64 count = 0;
  std::string_view before;
  for (const std::string_view word : words) {
    auto fresh = std::mismatch(word.begin(), word.end(), before.begin(), before.end()).first;
    while (fresh != word.end() && fresh != word.begin() && !starts_letter(u8(*fresh))) --fresh;
    count += std::count_if(fresh, word.end(), [](char byte) { return starts_letter(u8(byte)); });
    before = word;
  }
  return count;
}

}  // namespace

Pieces::Pieces(const std::vector<std::string>& pieces, u32 blank) : blank(blank), offsets{0} {
  if (pieces.size() > kMaxTokens) {
    throw std::invalid_argument("beam search takes at most " + std::to_string(kMaxTokens) + " tokens, not " +
                                std::to_string(pieces.size()));
  }
  if (blank >= pieces.size()) throw std::invalid_argument("the blank is not among the tokens");
  const auto append = [&](std::string_view piece) {
    bytes.insert(bytes.end(), piece.begin(), piece.end());
    offsets.push_back(u32(bytes.size()));
  };
  for (u32 token = 0; token < pieces.size(); ++token) append(token == blank ? "" : pieces[token]);
  append(" ");  // `Scorer::closing`.
}

void Lexicon::add(const std::vector<std::string_view>& spellings, const std::vector<bool>& listed,
                  const std::vector<u32>& words) {
  const size_t known = std::min({spellings.size(), listed.size(), model->unigrams.size(), size_t(1) << 30});
  prefixes.reserve(count_prefixes(spellings) + 1);  // A full table would double on the next look at it.
  for (const u32 word : words) {
    if (word >= known) throw std::invalid_argument("no word has the id " + std::to_string(word));
    each_prefix(spellings[word], [&](u64 hash, int, std::string_view rest) {
      LexiconPrefix& prefix = prefixes.insert(hash).first;
      prefix.starts_listed |= listed[word] && has_list;
      if (!rest.empty()) {
        prefix.next_letters |= letter_bit(rest[0], rest.size() > 1 ? rest[1] : 0);
      } else if (prefix.word == kUnknownWord) {
        prefix.word = word;
        prefix.listed = listed[word];
      }
    });
  }
}

Hotwords::Hotwords(const std::vector<std::string>& words) {
  // Nearly every look-up misses, and in a sparse table a miss ends at the first slot.
  size_t bytes = 0;
  for (const std::string& word : words) bytes += word.size();
  prefixes.reserve(2 * bytes);
  for (const std::string& word : words) {
    const auto length = std::count_if(word.begin(), word.end(), [](char byte) { return starts_letter(u8(byte)); });
    each_prefix(word, [&](u64 hash, int letters, std::string_view rest) {
      HotwordPrefix& prefix = prefixes.insert(hash).first;
      prefix = {std::max(prefix.share, float(letters) / float(length)), prefix.whole || rest.empty()};
    });
  }
}

}  // namespace w2v2
