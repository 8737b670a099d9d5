// The tables that `Scorer` reads about tokens and words, built on the host. All text is UTF-8.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "../lm/model.h"
#include "../owned_table.h"
#include "scoring.h"

namespace w2v2 {

// The text that each token writes, with a space wherever a word ends.
struct Pieces {
  Pieces(const std::vector<std::string>& pieces, u32 blank);
  u32 tokens() const { return u32(offsets.size()) - 2; }

  u32 blank;
  std::vector<u32> offsets;
  std::vector<u8> bytes;
};

// An n-gram model, and how the tokens spell its words.
struct Lexicon {
  // Without a list of known words, all the model's are known once they end, and none before.
  Lexicon(std::shared_ptr<const NgramModel> model, bool has_list) : model(std::move(model)), has_list(has_list) {}

  // `spellings` and `listed` go by word id, and `words` are added in their order. If two have the same spelling, it
  // stays with the first. A word that is not listed counts as unknown, but keeps its n-grams.
  void add(const std::vector<std::string_view>& spellings, const std::vector<bool>& listed,
           const std::vector<u32>& words);

  std::shared_ptr<const NgramModel> model;
  bool has_list;
  OwnedTable<LexiconPrefix> prefixes;
};

struct Hotwords {
  explicit Hotwords(const std::vector<std::string>& words);

  OwnedTable<HotwordPrefix> prefixes;
};

}  // namespace w2v2
