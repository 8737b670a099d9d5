// An n-gram model on the host, and the readers that make one.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "../owned_table.h"
#include "ngrams.h"

namespace w2v2 {

// A file that is not a sound model. The message starts with the place: "line 12: ..." or "byte 4096: ...".
struct FormatError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct NgramModel {
  // The words in the order of their ids, each followed by a line feed. The first is always "<unk>".
  // Only a binary can repeat a word, and then its first id is the one to use.
  std::string words;
  // By word id: whether its line in an ARPA file has a back-off column. Empty for a binary, which does not say.
  std::vector<u8> has_backoff;
  std::vector<Weights> unigrams;
  std::vector<OwnedTable<Weights>> tables;  // From the 2-grams up.
  // `kNoWord` for a mark that the model lacks.
  u32 sentence_start = kNoWord, sentence_end = kNoWord;

  // `words`, with the lines of "<unk>", "<s>" and "</s>" left empty.
  std::string ordinary_lines() const;
  // By word id, the words that count as known: as in pyctcdecode, those with a back-off weight. Empty if there are
  // none.
  std::vector<u8> default_list() const;

  Ngrams view() const {
    Ngrams ngrams{int(tables.size()) + 1, sentence_start, sentence_end, unigrams.data(), {}};
    for (size_t n = 0; n < tables.size(); ++n) ngrams.tables[n] = tables[n].view();
    return ngrams;
  }
};

std::vector<std::string_view> split_lines(std::string_view text);

// Fills a buffer with a file's next bytes, and returns their number: zero at the end.
using ByteSource = std::function<size_t(char* buffer, size_t size)>;

// `likely_bytes` is about how much `source` will give. It bounds what is allocated on the header's word alone.
NgramModel read_arpa(const ByteSource& source, u64 likely_bytes);

constexpr std::string_view kKenlmStart = "mmap lm ";

// A whole KenLM binary: probing or trie, quantised or not.
NgramModel read_kenlm(std::string_view file);

}  // namespace w2v2
