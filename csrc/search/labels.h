// From a vocabulary's labels to the text that its tokens write. All text is UTF-8.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace w2v2 {

// Each label's piece of text, with a space wherever a word ends. Subwords may be marked with "▁" or with "##".
std::vector<std::string> spell(std::vector<std::string> labels, const std::optional<std::string>& word_delimiter);

// With "<unk>" and "[unk]", in either case, as the one letter that pyctcdecode writes and scores for them.
std::string mark_unknown(std::string text);

}  // namespace w2v2
