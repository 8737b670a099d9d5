// From a clip's logits to what the search needs of each frame. Frames are independent, so a few lanes take one each.
#pragma once

#include "arithmetic.h"
#include "options.h"

namespace w2v2 {

enum class Format : int { kFloat32, kFloat16, kBfloat16, kFloat64 };

constexpr float kPadding = -100;  // What `Trainer` fills frames with.
constexpr float kLeastProbability = 1e-15f, kLeastLogProbability = -34.5387764f;

// One frame's logits, which are adjacent in memory.
struct Row {
  const void* data;
  Format format;
  bool probabilities;

  W2V2_INLINE float operator[](int token) const {
    const float value = stored(token);
    return probabilities && value >= 0 ? logarithm(larger(value, kLeastProbability)) : value;
  }

  W2V2_INLINE float stored(int token) const {
    if (format == Format::kFloat32) return static_cast<const float*>(data)[token];
    if (format == Format::kFloat64) return float(static_cast<const double*>(data)[token]);
    const u32 bits = static_cast<const u16*>(data)[token];
    if (format == Format::kBfloat16) return bits_as<float>(bits << 16);
    const float size = bits_as<float>((bits & 0x7fff) << 13) * 0x1p112f;
    return bits_as<float>(bits_as<u32>(size) | (size >= 0x1p16f ? 0x7f800000 : 0) | (bits & 0x8000) << 16);
  }
};

struct ClipLogits {
  const char* data;
  i64 frame_bytes;
  u32 frames;
  int tokens;
  Format format;
  bool probabilities = true;  // Until a frame shows otherwise.

  W2V2_INLINE Row operator[](u32 frame) const { return {data + frame * frame_bytes, format, probabilities}; }
};

struct alignas(16) Frame {
  float best;      // The largest logit.
  float log_sum;   // Minus the log-probability of the best token.
  u32 token;       // The first token with the largest logit.
  u32 candidates;  // The tokens worth trying, the best included.

  // A token's log-probability less the best token's.
  W2V2_INLINE float loss(float logit) const { return larger(logit - best, kLeastLogProbability + log_sum); }
  W2V2_INLINE bool admits(float logit, float token_min_logp) const { return loss(logit) - log_sum >= token_min_logp; }
};

// What reading a clip finds.
struct Extent {
  u32 frames;        // Up to the last that is not padding.
  u32 first_broken;  // The first frame with NaN, +inf or only -inf.
};
constexpr u32 kNoFrame = ~0u;

// Whether every frame is padding, or has values from zero up that sum to one. Logits fail at their first negative
// value.
template <class Team>
W2V2_INLINE bool holds_probabilities(Team team, const ClipLogits& logits) {
  for (u32 first = 0; first < logits.frames; first += team.size()) {
    bool fits = true;
    if (const u32 frame = first + team.rank(); frame < logits.frames) {
      const Row row = logits[frame];
      float sum = 0;
      int token = 0;
      while (token < logits.tokens && row.stored(token) >= 0) sum += row.stored(token++);
      const bool sums_to_one = sum > 0.99f && sum < 1.01f, zero_padding = sum == 0 && frame > 0;
      fits = (token == logits.tokens && (sums_to_one || zero_padding)) || row.stored(0) == kPadding;
    }
    if (team.any(!fits)) return false;
  }
  return true;
}

// A frame that has no probabilities gets no candidates.
template <class Team>
W2V2_INLINE Frame summarize(Team team, Row row, int tokens, float token_min_logp) {
  const auto highest = [](u32 a, u32 b) { return larger(a, b); };
  const auto sum = [](auto a, auto b) { return a + b; };
  Frame frame{};

  u32 best = 0;
  for (int token = team.lane(); token < tokens; token += team.lanes()) best = larger(best, sortable(row[token]));
  frame.best = from_sortable(team.across_lanes(best, highest));

  u64 mass = 0;
  for (int token = team.lane(); token < tokens; token += team.lanes()) mass += mass_of(row[token] - frame.best);
  frame.log_sum = log_of_mass(team.across_lanes(mass, sum));

  // The best token is counted from the end, so that the first of equals is a maximum, and a broken one beats all.
  u32 admitted = 0, from_end = 0;
  for (int token = team.lane(); token < tokens; token += team.lanes()) {
    const float logit = row[token], below = logit - frame.best;
    admitted += frame.admits(logit, token_min_logp);
    from_end = larger(from_end, (u32(tokens - token) & -u32(below == 0)) | -u32(!(below <= 0)));
  }
  admitted = team.across_lanes(admitted, sum);
  from_end = team.across_lanes(from_end, highest);
  frame.token = tokens - from_end;
  frame.candidates = from_end == ~0u ? 0 : larger(admitted, 1u);
  return frame;
}

// Fills `frames` and `extent`, and settles `logits.probabilities`. Padding before the end counts as a certain blank.
template <class Team>
W2V2_INLINE void read_frames(Team team, ClipLogits& logits, u32 blank, float token_min_logp, Frame* frames,
                             Extent* extent) {
  if (team.rank() == 0) *extent = {0, kNoFrame};
  team.sync();
  logits.probabilities = logits.probabilities && holds_probabilities(team, logits);

  u32 end = 0;
  for (u32 index = team.rank() / team.lanes(); index < logits.frames; index += team.size() / team.lanes()) {
    const Row row = logits[index];
    // With the format a constant, the loops over tokens have no branches and become vector code.
    const auto is = [&](Format format) { return row.format == format && !row.probabilities; };
    const int tokens = logits.tokens;
    const Frame frame = is(Format::kFloat32)    ? summarize(team, {row.data, Format::kFloat32}, tokens, token_min_logp)
                        : is(Format::kFloat16)  ? summarize(team, {row.data, Format::kFloat16}, tokens, token_min_logp)
                        : is(Format::kBfloat16) ? summarize(team, {row.data, Format::kBfloat16}, tokens, token_min_logp)
                                                : summarize(team, row, tokens, token_min_logp);
    if (team.lane() != 0) continue;
    if (frame.candidates == 0) team.lower(&extent->first_broken, index);
    const bool padding = frame.best == kPadding || (row.probabilities && frame.best <= logarithm(kLeastProbability));
    if (!padding) end = index + 1;
    frames[index] = padding ? Frame{kPadding, 0, blank, 1} : frame;
  }
  team.raise(&extent->frames, end);
  team.sync();
}

}  // namespace w2v2
