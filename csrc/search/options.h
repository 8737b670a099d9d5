// The settings of a search. Those that pyctcdecode has go by its names and defaults.
#pragma once

#include "../portable.h"

namespace w2v2 {

constexpr int kMaxBeamWidth = 4096;
constexpr int kMaxTokens = 65000;

struct Options {
  int beam_width = 100;
  int n_best = 1;
  float beam_prune_logp = -10;
  float token_min_logp = -5;
  float alpha = 0.5;
  float beta = 1.5;
  float unk_score_offset = -10;
  float hotword_weight = 10;
  bool lm_score_boundary = true;
  // Of the hypotheses that the language model can no longer tell apart, keep only the best, from this frame on.
  bool prune_history = false;
  u32 prune_history_from = 0;
  // Where hypotheses merge, keep the alignment of the worst, as pyctcdecode does, in place of the best.
  bool worst_alignment = false;
};

}  // namespace w2v2
