// A hypothesis, and what a token does to it. The rules are pyctcdecode's.
//
//   total = acoustic + language + pending
//   a finished word adds    alpha ln(10) (log10 P(word | context) + unk_score_offset if it is not listed) + beta,
//                           and hotword_weight if it is a hotword
//   an unfinished word has  hotword_weight x the share of it spoken, if it starts a hotword;
//                           else unk_score_offset x max(1, letters / 6), if it starts no listed word
//
// Texts and words exist only as hashes. A table with every prefix of every word serves as a trie over their letters,
// in which a token of any length is one look-up.
#pragma once

#include "../lm/ngrams.h"
#include "options.h"

namespace w2v2 {

constexpr u64 kNoLetters = 0x243f6a8885a308d3ull;
W2V2_INLINE u64 hash_step(u64 hash, u32 value) { return ((hash ^ hash >> 32) + value) * 0x9e3779b97f4a7c15ull; }
W2V2_INLINE bool starts_letter(u8 utf8) { return (utf8 & 0xc0) != 0x80; }

struct LexiconPrefix {
  u32 word;            // Its id if the prefix is a whole word of the model, else `kUnknownWord`.
  bool listed;         // It is a listed word.
  bool starts_listed;  // It starts one.
};

struct HotwordPrefix {
  float share;  // Its length over that of the shortest hotword that it starts.
  bool whole;
};

// A token's text in UTF-8, with a space wherever a word ends.
struct Piece {
  const u8 *first, *end;

  W2V2_INLINE bool empty() const { return first == end; }
  W2V2_INLINE bool opens_with_space() const { return !empty() && *first == ' '; }
};

// At 72 bytes, the threads of a warp read neighbouring hypotheses from different banks.
struct Hypothesis {
  double acoustic;  // Above that of the greedy path.
  double language;  // Of the finished words.
  u64 text;         // All that is spelled, with one space after each finished word.
  u64 word;         // The unfinished word.
  u64 history;      // The last words: each shifts the others up, until they fall out.
  Context context;
  float pending;
  u32 detour;  // The last place where its alignment left the greedy path.
  u16 token;   // On the latest frame.
  u16 letters;

  W2V2_INLINE double total() const { return acoustic + language + pending; }
};
constexpr u32 kNoDetour = ~0u;

struct Scorer {
  Options options;
  u32 blank;
  u32 closing;  // The token after the last. It is a space, and ends the clip.
  const u32* piece_offsets;
  const u8* piece_bytes;
  Ngrams ngrams;
  Table<LexiconPrefix> lexicon;
  Table<HotwordPrefix> hotwords;
  int history_shift;  // 64 over the number of words in a history, rounded up.

  W2V2_INLINE Piece piece(u32 token) const {
    return {piece_bytes + piece_offsets[token], piece_bytes + piece_offsets[token + 1]};
  }

  W2V2_INLINE Hypothesis start() const {
    return {0, 0, kNoLetters, kNoLetters, 0, ngrams.start(options.lm_score_boundary), 0, kNoDetour, u16(blank), 0};
  }

  // The `text` that `spell` would give.
  W2V2_INLINE static u64 text_after(const Hypothesis& hypothesis, Piece piece) {
    u64 text = hypothesis.text;
    bool in_word = hypothesis.letters > 0;
    for (const u8* byte = piece.first; byte != piece.end; in_word = *byte++ != ' ') {
      if (in_word || *byte != ' ') text = hash_step(text, *byte);
    }
    return text;
  }

  W2V2_INLINE void spell(Hypothesis& hypothesis, Piece piece) const {
    hypothesis.text = text_after(hypothesis, piece);
    for (const u8* byte = piece.first; byte != piece.end; ++byte) {
      if (*byte != ' ') {
        hypothesis.word = hash_step(hypothesis.word, *byte);
        hypothesis.letters += starts_letter(*byte) && hypothesis.letters < 0xffff;
      } else if (hypothesis.letters > 0) {
        finish_word(hypothesis);
      }
    }
    hypothesis.pending = hypothesis.letters > 0 ? pending(hypothesis) : 0;
  }

  W2V2_INLINE void close(Hypothesis& hypothesis) const {
    if (ngrams.order && options.lm_score_boundary && ngrams.sentence_end != kNoWord) {
      hypothesis.language += weighted(hypothesis.context, ngrams.sentence_end, 0);
    }
  }

 private:
  W2V2_INLINE double weighted(const Context& context, u32 word, float offset) const {
    constexpr float kLimit = 1000;  // A model may say -inf, which an alpha of zero would turn into NaN.
    const float log10 = smaller(larger(-kLimit, ngrams.score(context, word)), kLimit);
    return options.alpha * 2.302585092994046 * (double(log10) + offset);
  }

  W2V2_INLINE void finish_word(Hypothesis& hypothesis) const {
    if (ngrams.order) {
      const LexiconPrefix* known = lexicon.find(hypothesis.word);
      const u32 word = known ? known->word : kUnknownWord;
      const float offset = known && known->listed ? 0 : options.unk_score_offset;
      hypothesis.language += weighted(hypothesis.context, word, offset) + options.beta;
      hypothesis.context.push(word);
    }
    const HotwordPrefix* hot = hotwords.slots ? hotwords.find(hypothesis.word) : nullptr;
    if (hot && hot->whole) hypothesis.language += options.hotword_weight;
    hypothesis.history = (hypothesis.history << (history_shift - 1) << 1) + (hypothesis.word ^ hypothesis.word >> 32);
    hypothesis.word = kNoLetters;
    hypothesis.letters = 0;
  }

  W2V2_INLINE float pending(const Hypothesis& hypothesis) const {
    const HotwordPrefix* hot = hotwords.slots ? hotwords.find(hypothesis.word) : nullptr;
    if (hot) return options.hotword_weight * hot->share;
    if (!ngrams.order) return 0;
    const LexiconPrefix* known = lexicon.find(hypothesis.word);
    return known && known->starts_listed ? 0 : options.unk_score_offset * larger(1.f, hypothesis.letters * (1.f / 6));
  }
};

}  // namespace w2v2
