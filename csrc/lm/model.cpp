#include "model.h"

namespace w2v2 {

std::vector<std::string_view> split_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, text.find('\n')));
    text.remove_prefix(smaller(text.size(), lines.back().size() + 1));
  }
  return lines;
}

namespace {

bool is_mark(std::string_view word) { return word == "<unk>" || word == "<s>" || word == "</s>"; }

}  // namespace

std::string NgramModel::ordinary_lines() const {
  std::string lines;
  for (const std::string_view word : split_lines(words)) lines.append(is_mark(word) ? "" : word) += '\n';
  return lines;
}

std::vector<u8> NgramModel::default_list() const {
  const std::vector<std::string_view> all = split_lines(words);
  for (size_t word = 0; word < has_backoff.size(); ++word) {
    if (has_backoff[word] && !is_mark(all[word])) return has_backoff;
  }
  return {};
}

}  // namespace w2v2
