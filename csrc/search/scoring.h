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

// One of 32 bits for the letter that starts with these two bytes. The letters of the Latin alphabet each have their
// own.
W2V2_INLINE u32 letter_bit(u8 first, u8 second) { return 1u << (first < 0x80 ? first : second) % 32; }

// All zero for letters that start no word.
struct LexiconPrefix {
  u32 word : 30;          // Its id if the prefix is a whole word of the model, else `kUnknownWord`.
  u32 listed : 1;         // It is a listed word.
  u32 starts_listed : 1;  // It starts one.
  u32 next_letters;       // Those that may follow. Most look-ups would miss, and the cache too; this spares them.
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

// At five times 16 bytes, the threads of a warp copy neighbouring hypotheses through different banks.
struct alignas(16) Hypothesis {
  double acoustic;      // Above that of the greedy path.
  double language;      // Of the finished words.
  u64 text;             // All that is spelled, with one space after each finished word.
  u64 word;             // The unfinished word.
  u64 history;          // The last words: each shifts the others up, until they fall out.
  LexiconPrefix known;  // Of `word`.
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
    Hypothesis empty{};
    empty.text = kNoLetters;
    empty.context = ngrams.start(options.lm_score_boundary);
    empty.detour = kNoDetour;
    start_word(empty);
    return empty;
  }

  // The `text` that `spell` would give.
  W2V2_INLINE static u64 text_after(const Hypothesis& hypothesis, Piece piece) {
    u64 text = hypothesis.text;
    bool in_word = hypothesis.letters > 0;
    W2V2_NO_UNROLL
    for (const u8* byte = piece.first; byte != piece.end; in_word = *byte++ != ' ') {
      if (in_word || *byte != ' ') text = hash_step(text, *byte);
    }
    return text;
  }

  W2V2_INLINE void spell(Hypothesis& hypothesis, Piece piece) const {
    hypothesis.text = text_after(hypothesis, piece);
    for (const u8* byte = piece.first; byte != piece.end;) {
      if (*byte == ' ') {
        if (hypothesis.letters > 0) finish_word(hypothesis);
        ++byte;
        continue;
      }
      // `byte[1]` is in bounds: the closing token's piece is the last, and it has no letters.
      const bool may_be_known = hypothesis.known.next_letters & letter_bit(byte[0], byte[1]);
      for (; byte != piece.end && *byte != ' '; ++byte) {
        hypothesis.word = hash_step(hypothesis.word, *byte);
        hypothesis.letters += starts_letter(*byte) && hypothesis.letters < 0xffff;
      }
      const LexiconPrefix* known = may_be_known ? lexicon.find(hypothesis.word) : nullptr;
      hypothesis.known = known ? *known : LexiconPrefix{};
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
      const u32 word = hypothesis.known.word;
      const float offset = hypothesis.known.listed ? 0 : options.unk_score_offset;
      hypothesis.language += weighted(hypothesis.context, word, offset) + options.beta;
      hypothesis.context.push(word);
    }
    const HotwordPrefix* hot = hotwords.slots ? hotwords.find(hypothesis.word) : nullptr;
    if (hot && hot->whole) hypothesis.language += options.hotword_weight;
    hypothesis.history = (hypothesis.history << (history_shift - 1) << 1) + (hypothesis.word ^ hypothesis.word >> 32);
    start_word(hypothesis);
  }

  W2V2_INLINE void start_word(Hypothesis& hypothesis) const {
    hypothesis.word = kNoLetters;
    hypothesis.known = {kUnknownWord, false, false, ngrams.order ? ~0u : 0};
    hypothesis.letters = 0;
  }

  W2V2_INLINE float pending(const Hypothesis& hypothesis) const {
    const HotwordPrefix* hot = hotwords.slots ? hotwords.find(hypothesis.word) : nullptr;
    if (hot) return options.hotword_weight * hot->share;
    if (!ngrams.order || hypothesis.known.starts_listed) return 0;
    return options.unk_score_offset * larger(1.f, hypothesis.letters * (1.f / 6));
  }
};

}  // namespace w2v2
