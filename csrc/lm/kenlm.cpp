// The header and the words of a KenLM binary, format version 5. The header, by byte:
//
//     0  a line that names the format and its version, padded with zeros
//    56  known floats and integers, which give away another byte order or alignment
//    88  u8   the order
//    92  f32  hash-table slots per key
//    96  u32  the layout: 0 probing, 1 probing with rest costs, 2 trie, +1 if quantised, +2 with short pointers
//   100  u8   whether the file ends with the words
//   104  u32  the layout's own version
//   108  u64  the number of n-grams of each order, then padding to a multiple of 8 bytes
#include "kenlm.h"

#include <algorithm>

#include "scanner.h"

namespace w2v2 {
namespace kenlm {
namespace {

using namespace std::string_view_literals;

const std::string kRebuild = "; use the ARPA file instead, or convert it again with a current build_binary";

void check_format(File& file) {
  constexpr auto kName = "mmap lm http://kheafield.com/code "sv;
  const char* start = file.rest().data();
  const std::string_view line = file.rest().substr(0, smaller<size_t>(file.rest().substr(0, 56).find('\n'), 56));
  if (line.substr(0, kName.size()) != kName.substr(0, line.size())) file.fail(start, "this is not a KenLM binary");

  const char* known = file.take(88, "header") + 56;
  const std::string_view version = line.substr(smaller(kName.size(), line.size()));
  if (version == "incomplete") file.fail(start, "build_binary stopped before it had finished this file" + kRebuild);
  if (version != "format version 5") {
    file.fail(start, "the file has " + quote(version) + ", and only format version 5 is supported" + kRebuild);
  }
  const u32 expected[] = {0, bits_as<u32>(1.f), bits_as<u32>(-.5f), 1, ~0u, 0, 1, 0};
  if (memcmp(known, expected, sizeof expected) != 0) {
    file.fail(known, "the file is corrupt, or was made on a big-endian or an old 32-bit machine" + kRebuild);
  }
}

NgramModel read(File file) {
  check_format(file);
  const char* fields = file.take(20, "header");
  const u32 order = u8(fields[0]), layout = load<u32>(fields + 8), version = load<u32>(fields + 16);
  const bool is_trie = layout >= 2;
  if (order < 2) file.fail(fields, "the order is " + std::to_string(order) + ", which no KenLM binary has");
  if (order > kMaxOrder) file.fail(fields, kOrderTooHigh);
  if (layout > 5) file.fail(fields + 8, "the layout " + std::to_string(layout) + " is unknown" + kRebuild);
  if (!fields[12]) {
    file.fail(fields + 12, "the file was made with `build_binary -v`, and lacks the words that decoding needs" +
                               kRebuild + ", without -v");
  }
  if (version != (is_trie ? 1 : 0)) {
    file.fail(fields + 16, "version " + std::to_string(version) + " of this layout is not supported" + kRebuild);
  }

  Header header{layout == 1, layout == 3 || layout == 5, layout >= 4, load<float>(fields + 4), {}};
  if (!is_trie && !(header.slots_per_key >= 1 && header.slots_per_key <= 1e4f)) {
    file.fail(fields + 4, "the number of hash-table slots per key is out of range");
  }
  const char* counts = file.take(8 * order + 4, "header");
  for (int n = 1; n <= int(order); ++n, counts += 8) {
    const u64 count = header.counts.emplace_back(load<u64>(counts));
    // This also keeps the sizes that are computed from the counts far from overflow.
    if (count / 8 > file.rest().size() || (n == 1 && count >= kNoWord)) {
      file.fail(counts,
                "the file is truncated or corrupt: it has no room for " + std::to_string(count) + ' ' + ngrams_name(n));
    }
  }
  return is_trie ? read_trie(file, header) : read_probing(file, header);
}

}  // namespace

std::vector<std::string_view> read_words(File& file, u64 count, NgramModel& model) {
  const std::string_view all = file.rest();
  if (all.substr(0, 6) != "<unk>\0"sv) {
    file.fail(all.data(), "the file is truncated or corrupt: its words should start here, with <unk>");
  }
  std::vector<std::string_view> words;
  std::string_view rest = all;
  for (u32 id = 0; id < count; ++id) {
    const std::string_view word = words.emplace_back(rest.substr(0, rest.find('\0')));
    if (word.size() == rest.size()) {
      file.fail(rest.data(),
                "the file is truncated after " + std::to_string(id) + " of its " + std::to_string(count) + " words");
    }
    if (word.empty() || word.find('\n') != word.npos) file.fail(rest.data(), "the word " + quote(word) + " is corrupt");
    if (word == "<s>") model.sentence_start = smaller(model.sentence_start, id);
    if (word == "</s>") model.sentence_end = smaller(model.sentence_end, id);
    rest.remove_prefix(word.size() + 1);
  }
  if (!rest.empty()) file.fail(rest.data(), "the file goes on after its " + std::to_string(count) + " words");
  model.words = all;
  std::replace(model.words.begin(), model.words.end(), '\0', '\n');
  return words;
}

}  // namespace kenlm

NgramModel read_kenlm(std::string_view file) { return kenlm::read(kenlm::File(file)); }

}  // namespace w2v2
