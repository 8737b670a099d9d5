#include "request.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

namespace w2v2 {
namespace {

template <class... Parts>
void require(bool holds, const Parts&... message) {
  if (holds) return;
  std::ostringstream text;
  (text << ... << message);
  throw std::invalid_argument(text.str());
}

}  // namespace

std::vector<u32> Batch::longest_first() const {
  std::vector<u32> order(clips.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](u32 a, u32 b) { return clips[a].frames > clips[b].frames; });
  return order;
}

void check(const Options& options) {
  const int width = options.beam_width;
  require(width >= 1 && width <= kMaxBeamWidth, "beam_width must be from 1 to ", kMaxBeamWidth, ", not ", width);
  require(options.n_best >= 1 && options.n_best <= width, "n_best must be from 1 to the beam_width of ", width,
          ", not ", options.n_best);
  require(options.beam_prune_logp <= 0, "beam_prune_logp must be zero or less, not ", options.beam_prune_logp);
  require(!std::isnan(options.token_min_logp), "token_min_logp must not be NaN");
  const std::pair<const char*, float> weights[] = {{"alpha", options.alpha},
                                                   {"beta", options.beta},
                                                   {"unk_score_offset", options.unk_score_offset},
                                                   {"hotword_weight", options.hotword_weight}};
  for (const auto& [name, weight] : weights) {
    require(std::abs(weight) <= 1e6f, name, " must be from -1e6 to 1e6, not ", weight);
  }
}

void Request::check(const Batch& batch) const {
  w2v2::check(options);
  const int width = options.beam_width;
  require(pieces.blank < u32(batch.tokens) && u32(batch.tokens) <= pieces.tokens(), "the logits have ", batch.tokens,
          " tokens, but the vocabulary has ", pieces.tokens());
  for (const Batch::Clip& clip : batch.clips) {
    require(u64(clip.frames) * width < kNoDetour, "a clip of ", clip.frames, " frames is too long for a beam_width of ",
            width, ": their product must be less than 2^32");
  }
}

Scorer Request::scorer() const {
  Scorer scorer{options, pieces.blank, pieces.tokens(), pieces.offsets.data(), pieces.bytes.data()};
  if (lexicon) {
    scorer.ngrams = lexicon->model->view();
    scorer.lexicon = lexicon->prefixes.view();
  }
  if (hotwords && hotwords->prefixes.size()) scorer.hotwords = hotwords->prefixes.view();
  const int history_words = std::max(1, scorer.ngrams.order - 1);
  scorer.history_shift = (64 + history_words - 1) / history_words;
  return scorer;
}

NonFiniteLogits::NonFiniteLogits(u32 clip, u32 frame)
    : invalid_argument("the logits of clip " + std::to_string(clip) + " are NaN or infinite at frame " +
                       std::to_string(frame)),
      clip(clip),
      frame(frame) {}

void throw_if_broken(const std::vector<u32>& first_broken) {
  for (u32 clip = 0; clip < first_broken.size(); ++clip) {
    if (first_broken[clip] != kNoFrame) throw NonFiniteLogits(clip, first_broken[clip]);
  }
}

std::vector<Result> collect(u32 results, const Scores* scores, const Step* paths, u32 length, u32 blank) {
  std::vector<Result> found(results);
  // A run ends on every other frame, with no pattern, so each frame is written and a count says which ones stay.
  std::vector<Run> runs(length + 1);
  for (u32 place = 0; place < results; ++place) {
    const Step* path = paths + u64(place) * length;
    u32 count = 0, start = 0;
    for (u32 index = 0; index < length; ++index) {
      const bool ends = index + 1 == length || path[index + 1].token != path[index].token;
      runs[count] = {path[index].token, start, index + 1, 0};
      count += ends & (path[index].token != blank);
      start = ends ? index + 1 : start;
    }
    for (u32 at = 0; at < count; ++at) {
      Run& run = runs[at];
      float peak = path[run.start].log_probability;
      for (u32 index = run.start + 1; index < run.end; ++index) peak = std::max(peak, path[index].log_probability);
      run.confidence = std::exp(peak);
    }
    found[place] = {scores[place], {runs.begin(), runs.begin() + count}};
  }
  return found;
}

}  // namespace w2v2
