// What a caller asks of either back end, and what comes back.
#pragma once

#include <stdexcept>
#include <vector>

#include "beam.h"
#include "words.h"

namespace w2v2 {

// The logits of some clips, in the memory of the back end that is to search them.
struct Batch {
  struct Clip {
    const char* data;
    u32 frames;
  };
  std::vector<Clip> clips;
  i64 frame_bytes;
  int tokens;
  Format format;

  // One clip, whose frames follow each other in memory.
  static Batch of(const float* logits, u32 frames, int tokens) {
    return {{{reinterpret_cast<const char*>(logits), frames}}, i64(sizeof(float)) * tokens, tokens, Format::kFloat32};
  }

  ClipLogits logits(size_t clip) const { return {clips[clip].data, frame_bytes, clips[clip].frames, tokens, format}; }

  // Work starts on the long clips, so that the short ones fill the gaps at its end.
  std::vector<u32> longest_first() const;
};

// Throws `std::invalid_argument` for an option that is out of range.
void check(const Options& options);

struct Request {
  const Pieces& pieces;
  const Lexicon* lexicon;    // May be null.
  const Hotwords* hotwords;  // May be null.
  Options options;

  // Throws `std::invalid_argument` for what the search cannot take.
  void check(const Batch& batch) const;

  // Its tables are the host's.
  Scorer scorer() const;
};

// A frame has no probabilities: a logit is NaN or +inf, or all are -inf.
struct NonFiniteLogits : std::invalid_argument {
  NonFiniteLogits(u32 clip, u32 frame);
  u32 clip, frame;
};

// Given the first broken frame of each clip, or `kNoFrame`.
void throw_if_broken(const std::vector<u32>& first_broken);

// A stretch of frames on which an alignment holds one token, other than the blank.
struct Run {
  u32 token, start, end;
  float confidence;  // The highest probability that the token reaches there.
};

struct Result {
  Scores scores;
  std::vector<Run> runs;
};

// For each clip, its results from the best down.
using Results = std::vector<std::vector<Result>>;

// One clip's results, from what `Beam::report` wrote.
std::vector<Result> collect(u32 results, const Scores* scores, const Step* paths, u32 length, u32 blank);

}  // namespace w2v2
