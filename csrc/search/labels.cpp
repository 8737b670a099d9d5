#include "labels.h"

#include <algorithm>
#include <string_view>

namespace w2v2 {
namespace {

constexpr std::string_view kWordStart = "\xe2\x96\x81", kUnknown = "\xe2\x81\x87", kContinuation = "##";

bool continues(const std::string& label) {
  return label.size() > kContinuation.size() && label.compare(0, kContinuation.size(), kContinuation) == 0;
}

// `old` has no capitals, and matches them too.
void replace(std::string& text, std::string_view old, std::string_view fresh) {
  const auto same = [](char a, char b) { return (a >= 'A' && a <= 'Z' ? a - 'A' + 'a' : a) == b; };
  std::string replaced;
  for (auto at = text.begin();;) {
    const auto found = std::search(at, text.end(), old.begin(), old.end(), same);
    replaced.append(at, found);
    if (found == text.end()) break;
    replaced += fresh;
    at = found + old.size();
  }
  text = std::move(replaced);
}

}  // namespace

std::vector<std::string> spell(std::vector<std::string> labels, const std::optional<std::string>& word_delimiter) {
  const bool word_pieces = std::find(labels.begin(), labels.end(), word_delimiter) == labels.end() &&
                           std::any_of(labels.begin(), labels.end(), continues);
  for (std::string& label : labels) {
    if (word_pieces) {
      label = continues(label) ? label.substr(kContinuation.size()) : " " + label;
    } else if (label == word_delimiter) {
      label = " ";
    } else {
      replace(label, kWordStart, " ");
    }
  }
  return labels;
}

std::string mark_unknown(std::string text) {
  for (const char* unknown : {"<unk>", "[unk]"}) replace(text, unknown, kUnknown);
  return text;
}

}  // namespace w2v2
