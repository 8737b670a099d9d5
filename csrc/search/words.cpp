#include "words.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <unordered_set>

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

std::string_view take_letter(std::string_view& text) {
  const std::string_view letter =
      text.substr(0, std::find_if(text.begin() + 1, text.end(), starts_letter) - text.begin());
  text.remove_prefix(letter.size());
  return letter;
}

void require_each_word(const NgramModel& model, size_t count) {
  if (count != model.unigrams.size()) throw std::invalid_argument("there must be one item for each word of the model");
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

Lexicon::Lexicon(std::shared_ptr<const NgramModel> ngrams, std::vector<u8> list)
    : model(std::move(ngrams)), listed(std::move(list)) {
  if (model->unigrams.size() > 1u << 30) throw std::invalid_argument("beam search takes at most 2^30 words");
  if (!listed.empty()) require_each_word(*model, listed.size());
}

void Lexicon::add(std::string_view lines, const std::vector<u8>& chosen) {
  const std::vector<std::string_view> spellings = split_lines(lines);
  require_each_word(*model, spellings.size());
  if (!chosen.empty()) require_each_word(*model, chosen.size());
  std::vector<u32> words;
  for (u32 word = 0; word < spellings.size(); ++word) {
    if (chosen.empty() || chosen[word]) words.push_back(word);
  }
  const std::vector<Weights>& unigrams = model->unigrams;
  std::stable_sort(words.begin(), words.end(),
                   [&](u32 a, u32 b) { return unigrams[a].probability > unigrams[b].probability; });

  prefixes.reserve(count_prefixes(spellings) + 1);  // A full table would double on the next look at it.
  for (const u32 word : words) {
    each_prefix(spellings[word], [&](u64 hash, int, std::string_view rest) {
      LexiconPrefix& prefix = prefixes.insert(hash).first;
      prefix.starts_listed |= !listed.empty() && listed[word];
      if (!rest.empty()) {
        prefix.next_letters |= letter_bit(rest[0], rest.size() > 1 ? rest[1] : 0);
      } else if (prefix.word == kUnknownWord) {
        prefix.word = word;
        prefix.listed = listed.empty() || listed[word];
      }
    });
  }
}

std::vector<u8> spellable(std::string_view lines, std::string_view letters) {
  std::unordered_set<std::string_view> known;
  while (!letters.empty()) known.insert(take_letter(letters));
  std::vector<u8> flags;
  for (std::string_view word : split_lines(lines)) {
    bool fits = !word.empty();
    while (fits && !word.empty()) fits = known.count(take_letter(word));
    flags.push_back(fits);
  }
  return flags;
}

bool is_most(const NgramModel& model, const std::vector<u8>& chosen) {
  require_each_word(model, chosen.size());
  const std::string lines = model.ordinary_lines();
  double lead = 0;
  size_t word = 0;
  for (const std::string_view line : split_lines(lines)) {
    if (!line.empty()) lead += (chosen[word] ? 1 : -1) * std::pow(10., model.unigrams[word].probability);
    ++word;
  }
  return lead >= 0;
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
