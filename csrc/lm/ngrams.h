// A back-off n-gram model in the one flat form that the host and the device both read. Scores are log10.
//
//   P(word | context) = the n-gram's own probability if the model has it,
//                       else backoff(context) + P(word | context without its oldest word)
//
// Every order is looked up by itself, so a pruned model may lack an n-gram's prefix or suffix.
#pragma once

#include "../table.h"

namespace w2v2 {

constexpr int kMaxOrder = 6;
constexpr u32 kUnknownWord = 0;
constexpr u32 kNoWord = ~0u;

struct Weights {
  float probability, backoff;
};

// An n-gram's key starts as the id of its last word, and takes in the others from the newest to the oldest.
// KenLM's probing binaries hold these keys in place of the words, which is what fixes the formula.
W2V2_INLINE u64 with_older_word(u64 key, u32 word) {
  return key * 8978948897894561157ull ^ (u64(word) + 1) * 17894857484156487943ull;
}

// The words so far, newest first, then `kNoWord`.
struct Context {
  u32 words[kMaxOrder - 1];

  W2V2_INLINE void push(u32 word) {
    W2V2_UNROLL
    for (int age = kMaxOrder - 2; age > 0; --age) words[age] = words[age - 1];
    words[0] = word;
  }
};

struct Ngrams {
  int order;  // Zero if there is no model.
  u32 sentence_start, sentence_end;
  const Weights* unigrams;               // By word id.
  Table<Weights> tables[kMaxOrder - 1];  // From the 2-grams up.

  W2V2_INLINE Context start(bool at_boundary) const {
    Context context;
    W2V2_UNROLL
    for (int age = 0; age < kMaxOrder - 1; ++age) context.words[age] = kNoWord;
    if (at_boundary) context.push(sentence_start);
    return context;
  }

  W2V2_INLINE float score(const Context& context, u32 word) const {
    float probability = unigrams[word].probability;
    u64 key = word, context_key = context.words[0];
    W2V2_UNROLL
    for (int age = 0; age < kMaxOrder - 1; ++age) {
      const u32 older = context.words[age];
      if (age + 1 >= order || older == kNoWord) break;
      key = with_older_word(key, older);
      if (age > 0) context_key = with_older_word(context_key, older);
      if (const Weights* ngram = tables[age].find(key)) {
        probability = ngram->probability;
      } else if (const Weights* shorter = age > 0 ? tables[age - 1].find(context_key) : &unigrams[older]) {
        probability += shorter->backoff;
      }
    }
    return probability;
  }
};

}  // namespace w2v2
