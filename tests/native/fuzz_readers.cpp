// A mutation fuzzer for the n-gram readers, to be built with -fsanitize=address,undefined.
//
//   fuzz_readers SEED ROUNDS FILE...
//
// Damages each file ROUNDS times. A reader must throw a `FormatError`, or return a model that is safe to score with.
// Prints a line for each round: the error's message, or "accepted".
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <random>

#include "lm/model.h"

using namespace w2v2;

// The files are a few kilobytes, and the ARPA reader's block is a megabyte.
extern "C" const char* __asan_default_options() { return "max_allocation_size_mb=2:quarantine_size_mb=16"; }

namespace {

std::mt19937_64 generator;

size_t below(size_t limit) { return limit ? generator() % limit : 0; }

template <class T, size_t size>
T one_of(const T (&choices)[size]) {
  return choices[below(size)];
}

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::abort();
}

void damage_bytes(std::string& file) {
  const size_t at = below(file.size());
  switch (below(6)) {
    case 0:
      return file.resize(at);
    case 1:
      return void(file.erase(at, 1 + below(16)));
    case 2:
      return void(file.insert(at, file.substr(below(file.size()), 1 + below(64))));
    default:
      file[at] ^= char(1 << below(8));
  }
}

// Replaces, repeats or drops a field or a line, often in the header.
void damage_text(std::string& file) {
  static const char* const kFields[] = {
      "",     "-inf", "inf",      "nan",        "1e999",        "-1e-999",   "-1e99999999999999999999",
      "0",    "-",    "9999",     "4294967294", "<unk>",        "<UNK>",     "18446744073709551615",
      "<s>",  "</s>", "\\data\\", "\\end\\",    "\\2-grams:",   "\r",        "-0.00000000000000000000001",
      "\r\n", "\n",   "\xff\xfe", "\xf0\x9f",   "\xef\xbb\xbf", "ngram 5=0", "\nngram 7=1\n"};
  const char* separators = below(2) ? "\n" : " \t\n=";
  const size_t start = file.find_last_of(separators, below(below(4) ? file.size() : 60)) + 1;
  const size_t size = smaller(file.find_first_of(separators, start), file.size()) - start;
  switch (below(4)) {
    case 0:
      return void(file.insert(start, file.substr(start, size + 1)));
    case 1:
      return void(file.erase(start, size + 1));
    default:
      file.replace(start, size, one_of(kFields));
  }
}

// Overwrites or nudges an aligned number, often one of those that decide the layout.
void damage_binary(std::string& file) {
  static const u64 kNumbers[] = {0,          1,          2,          3,          4,          5,          6,
                                 25,         255,        0x7f800000, 0xff800000, 0x7fc00000, 0x7f7fffff, 0x3f800000,
                                 0xffffffff, 1ull << 32, 1ull << 57, 1ull << 61, 1ull << 63, ~0ull};
  const size_t width = one_of({size_t(1), size_t(4), size_t(8)});
  const size_t anywhere = one_of({88 + below(72), below(800), below(file.size())});
  const size_t at = width == 1 ? anywhere : anywhere / 4 * 4;
  if (at + width > file.size()) return;
  u64 number = 0;
  memcpy(&number, &file[at], width);
  number = below(2) ? one_of(kNumbers) : number + below(9) - 4;
  memcpy(&file[at], &number, width);
}

NgramModel read(const std::string& file, bool is_binary) {
  if (is_binary) {
    const std::vector<char> exact(file.begin(), file.end());  // A string's spare room would hide overruns.
    return read_kenlm({exact.data(), exact.size()});
  }
  size_t at = 0;
  const ByteSource source = [&](char* buffer, size_t size) {
    const size_t copied = file.copy(buffer, smaller(size, 1 + below(4096)), at);
    at += copied;
    return copied;
  };
  return read_arpa(source, below(2) ? file.size() : 0);
}

void check(const NgramModel& model) {
  const auto is_sound = [](Weights weights) { return weights.probability < INFINITY && weights.backoff < INFINITY; };
  const size_t words = model.unigrams.size();
  require(model.words.rfind("<unk>\n", 0) == 0 && model.words.back() == '\n', "the words start with <unk>");
  require(size_t(std::count(model.words.begin(), model.words.end(), '\n')) == words, "each id has a word");
  require(model.has_backoff.empty() || model.has_backoff.size() == words, "each id has a back-off flag");
  require(std::all_of(model.unigrams.begin(), model.unigrams.end(), is_sound), "no 1-gram is NaN or +inf");
  for (const u32 mark : {model.sentence_start, model.sentence_end}) {
    require(mark == kNoWord || mark < words, "the sentence marks are words");
  }
  for (const auto& owned : model.tables) {
    const Table<Weights> table = owned.view();
    u64 keys = 0;
    for (const Entry<Weights>* entry = table.entries; entry < table.entries + table.slots; ++entry) {
      keys += entry->key != 0;
      require(!entry->key || (table.find(entry->key) == &entry->value && is_sound(entry->value)), "n-grams are sound");
    }
    require(keys == owned.size() && keys < table.slots, "a table has its keys and a free slot");
  }

  const Ngrams ngrams = model.view();
  Context context = ngrams.start(below(2));
  for (int n = 0; n < 100; ++n) {
    const u32 word = u32(below(words));
    require(ngrams.score(context, word) < INFINITY, "no score is NaN or +inf");
    context.push(word);
  }
}

}  // namespace

int main(int count, char** arguments) {
  require(count > 3, "the arguments are SEED ROUNDS FILE...");
  generator.seed(std::stoull(arguments[1]));
  for (int argument = 3; argument < count; ++argument) {
    std::ifstream stream(arguments[argument], std::ios::binary);
    const std::string original(std::istreambuf_iterator<char>(stream), {});
    const bool is_binary = original.rfind("mmap lm", 0) == 0;
    check(read(original, is_binary));

    for (int round = std::stoi(arguments[2]); round > 0; --round) {
      std::string file = original;
      do {
        (below(4) == 0 ? damage_bytes : is_binary ? damage_binary : damage_text)(file);
      } while (below(3) == 0 && !file.empty());
      try {
        check(read(file, is_binary));
        std::puts("accepted");
      } catch (const FormatError& error) {
        std::puts(error.what());
      }
    }
  }
}
