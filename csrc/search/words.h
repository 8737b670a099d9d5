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
  // `listed` goes by word id. A word that is not listed counts as unknown, but keeps its n-grams. If `listed` is empty,
  // all the model's words are known once they end, and none before.
  Lexicon(std::shared_ptr<const NgramModel> model, std::vector<u8> listed);

  // Adds the spellings in `lines`, which has one for each word id, or only the `chosen` among them. If two words have
  // the same spelling, it stays with the one of an earlier call, or else with the likelier.
  void add(std::string_view lines, const std::vector<u8>& chosen = {});

  std::shared_ptr<const NgramModel> model;
  std::vector<u8> listed;
  OwnedTable<LexiconPrefix> prefixes;
};

// For each line, whether it is a word made of `letters`.
std::vector<u8> spellable(std::string_view lines, std::string_view letters);

// Whether the `chosen` words have half or more of the probability of the model's ordinary words.
bool is_most(const NgramModel& model, const std::vector<u8>& chosen);

struct Hotwords {
  explicit Hotwords(const std::vector<std::string>& words);

  OwnedTable<HotwordPrefix> prefixes;
};

}  // namespace w2v2
