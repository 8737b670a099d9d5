// The ARPA text format:
//
//   \data\                            After any text.
//   ngram 1=4                         The number of n-grams of each order.
//   ngram 2=2
//   \1-grams:
//   -0.7  cat  -0.3                   log10 probability, the words from oldest to newest, optional log10 back-off.
//   ...
//   \2-grams:
//   -0.2  the cat
//   ...
//   \end\                             Only blank lines may follow.
//
// Looking up words and inserting n-grams both miss the cache. So lines are parsed in batches that prefetch the slots of
// their words, and the words of a batch are looked up once it is full.
#include <charconv>

#include "decimal.h"
#include "scanner.h"

namespace w2v2 {
namespace {

constexpr Weights kMissingUnknown = {-100, 0};  // What KenLM gives a model without <unk>.
constexpr float kRoundingError = 0.01f;         // IRSTLM rounds some log-probabilities to just above zero.
constexpr int kBatch = 32;

// Never zero. As in KenLM, two words with the same 64-bit hash are taken to be the same. Reads past the word's end.
W2V2_INLINE u64 hash_word(std::string_view word) {
  const auto mix = [](u64 bits) { return bits * 0x9e3779b97f4a7c15 ^ multiply_high(bits, 0x9e3779b97f4a7c15); };
  u64 hash = (word.size() + 1) * 0xd6e8feb86659fd93;
  for (; word.size() > 8; word.remove_prefix(8)) hash = mix(hash ^ load<u64>(word.data()));
  return mix(hash ^ (load<u64>(word.data()) & ~0ull >> (64 - 8 * word.size()))) | 1;
}

// In lower case and without blanks, which is how headers are compared.
std::string squeezed(std::string_view line) {
  std::string text;
  for (const char byte : line) {
    if (byte != ' ' && byte != '\t') text += to_lower(byte);
  }
  return text;
}

bool starts_with(std::string_view text, std::string_view prefix) { return text.substr(0, prefix.size()) == prefix; }

struct Line {
  u64 number;
  Weights weights;
  bool has_backoff;
  std::string_view words[kMaxOrder];
  u64 hashes[kMaxOrder];
};

class ArpaReader {
 public:
  ArpaReader(const ByteSource& source, u64 likely_bytes) : text_(source), likely_bytes_(likely_bytes) {}

  NgramModel read() && {
    skip_preamble();
    const std::vector<u64> counts = read_counts();
    read_unigrams(counts[0]);
    for (size_t n = 1; n < counts.size(); ++n) read_ngrams(int(n) + 1, counts[n]);
    expect("\\end\\");
    // Reading to the end also lets a compressed source verify its checksum.
    if (!next_text().empty()) text_.fail("there is text after \\end\\: " + quote(text_.rest()));
    return std::move(model_);
  }

 private:
  // Skips blank lines, and returns the line that it stops at: an empty one at the end of the file.
  std::string_view next_text() {
    while (!text_.at_end() && text_.rest().empty()) text_.next_line();
    return text_.rest();
  }

  void expect(const std::string& header) {
    const std::string_view line = next_text();
    if (line.empty()) text_.fail("the file ends before " + header + ", so it is truncated");
    if (squeezed(line) != header) text_.fail("expected " + header + ", found " + quote(line));
    text_.next_line();
  }

  void skip_preamble() {
    const std::string first(next_text());
    if (starts_with(first, "\xff\xfe") || starts_with(first, "\xfe\xff")) {
      text_.fail("the file is in UTF-16; convert it to UTF-8");
    }
    if (starts_with(first, "version https://git-lfs")) {
      text_.fail("this is a Git LFS pointer, not the model; fetch that with `git lfs pull`");
    }
    // These look like ARPA, but their numbers mean something else.
    if (first == "iARPA" || starts_with(first, "qARPA")) {
      text_.fail("this is a format of IRSTLM's own; convert it to ARPA with `compile-lm --text=yes`");
    }
    for (std::string_view line; squeezed(line = next_text()) != "\\data\\"; text_.next_line()) {
      if (line.empty() || line.find('\0') != line.npos) {
        text_.fail("found no \\data\\ header, so this is not an ARPA file" +
                   (first.empty() ? "" : "; it starts with " + quote(first)));
      }
    }
    text_.next_line();
  }

  std::vector<u64> read_counts() {
    std::vector<u64> counts;
    for (; counts.empty() || starts_with(squeezed(next_text()), "ngram"); text_.next_line()) {
      const std::string line = squeezed(next_text()), name = std::to_string(counts.size() + 1) + '=';
      if (line.empty()) text_.fail("the file ends before the n-gram counts, so it is truncated");
      const std::string prefix = "ngram" + name;
      const char* end = line.data() + line.size();
      u64 count = 0;
      const auto parsed = std::from_chars(line.data() + smaller(prefix.size(), line.size()), end, count);
      if (!starts_with(line, prefix) || parsed.ec != std::errc() || parsed.ptr != end) {
        text_.fail("expected \"ngram " + name + "COUNT\", found " + quote(text_.rest()));
      }
      if (counts.empty() && (count == 0 || count >= kNoWord)) text_.fail("a model has from 1 to 4 billion words");
      counts.push_back(count);
      if (counts.size() > kMaxOrder) text_.fail(kOrderTooHigh);
    }
    return counts;
  }

  // No more n-grams than the file has room for, at a byte and a separator for each field.
  u64 believable(int order, u64 count) const { return smaller(count, likely_bytes_ / u64(2 * order + 2)); }

  void read_unigrams(u64 count) {
    ids_.reserve(believable(1, count));
    model_.words = "<unk>\n";
    model_.unigrams = {kMissingUnknown};
    model_.has_backoff = {false};
    // Longer n-grams may use either spelling, even if no unigram does.
    for (const char* unknown : {"<unk>\0\0\0", "<UNK>\0\0\0"}) ids_.insert(hash_word(unknown)).first = kUnknownWord;

    read_section(1, count, [&](const Line& line) {
      const auto [id, fresh] = ids_.insert(line.hashes[0]);
      if (ids_.longest_probe() > kLongestProbe) text_.fail(line.number, "thousands of words have nearly the same hash");
      // As in KenLM, the first entry of a repeated word counts, but the last one of <unk>.
      if (fresh) {
        id = u32(model_.unigrams.size());
        model_.unigrams.push_back(line.weights);
        model_.has_backoff.push_back(line.has_backoff);
        model_.words.append(line.words[0]) += '\n';
        if (line.words[0] == "<s>") model_.sentence_start = id;
        if (line.words[0] == "</s>") model_.sentence_end = id;
      } else if (id == kUnknownWord) {
        model_.unigrams[id] = line.weights;
        model_.has_backoff[id] = line.has_backoff;
      }
    });
  }

  void read_ngrams(int order, u64 count) {
    OwnedTable<Weights>& table = model_.tables.emplace_back();
    table.reserve(believable(order, count));
    Inserter inserter(table, "line");
    read_section(order, count, [&](const Line& line) {
      // A header that has been right so far is trusted further.
      if (table.size() == table.room()) table.reserve(smaller(count, 4 * table.size() + 64));
      u64 key = id_of(line, order - 1);
      for (int n = order - 2; n >= 0; --n) key = with_older_word(key, id_of(line, n));
      inserter.add(key, line.weights, line.number);
    });
    inserter.finish();
  }

  W2V2_INLINE u32 id_of(const Line& line, int n) const {
    const u32* id = ids_.view().find(line.hashes[n]);
    if (!id) text_.fail(line.number, "the word " + quote(line.words[n]) + " is not among the 1-grams");
    return *id;
  }

  // Gives `use` each n-gram of a section, and stops at the next header.
  template <class Use>
  void read_section(int order, u64 count, Use use) {
    expect('\\' + ngrams_name(order) + ':');
    const auto declared = [&] { return std::to_string(count) + ' ' + ngrams_name(order) + " that the header counts"; };
    Line batch[kBatch];
    u64 found = 0;
    while (!next_text().empty() && text_.rest()[0] != '\\') {
      if (found == count) text_.fail("there are more than the " + declared());
      // A batch points into the scanner's block, so it ends with that, and at any line that may not be an n-gram.
      const int room = int(smaller<u64>(kBatch, count - found));
      int size = 0;
      do {
        parse(order, batch[size++]);
      } while (size < room && text_.next_line_in_block() && text_.peek() == '-');
      for (int n = 0; n < size; ++n) use(batch[n]);
      found += u64(size);
      if (text_.line() == batch[size - 1].number) text_.next_line();
    }
    if (found < count) {
      text_.fail((text_.at_end() ? "the file is truncated after " : "the section ends after ") + std::to_string(found) +
                 " of the " + declared());
    }
  }

  W2V2_INLINE void parse(int order, Line& line) {
    line.number = text_.line();
    const std::string_view probability = text_.field();
    line.weights.probability = smaller(parse_weight(probability, kRoundingError, "log10 probability"), 0.f);
    for (int n = 0; n < order; ++n) {
      line.words[n] = text_.field();
      if (line.words[n].empty()) text_.fail("the line has too few words for one of the " + ngrams_name(order));
      line.hashes[n] = hash_word(line.words[n]);
      ids_.prefetch(line.hashes[n]);
    }
    const std::string_view backoff = text_.field();
    line.has_backoff = !backoff.empty();
    line.weights.backoff = line.has_backoff ? parse_weight(backoff, kLargestWeight, "back-off weight") : 0;
    if (line.has_backoff && !text_.field().empty()) {
      text_.fail("the line has too many fields for one of the " + ngrams_name(order));
    }
  }

  W2V2_INLINE float parse_weight(std::string_view field, float largest, const char* what) const {
    const float weight = parse_decimal(field);
    if (!(weight <= largest)) {
      text_.fail("the " + (what + (' ' + quote(field))) + (std::isnan(weight) ? " is not a number" : " is too large"));
    }
    return weight;
  }

  Scanner text_;
  u64 likely_bytes_;
  OwnedTable<u32> ids_;  // By `hash_word`.
  NgramModel model_;
};

}  // namespace

NgramModel read_arpa(const ByteSource& source, u64 likely_bytes) { return ArpaReader(source, likely_bytes).read(); }

}  // namespace w2v2
