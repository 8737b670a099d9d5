// The kernel's one argument. Every pointer in it is the device's.
#pragma once

#include "../search/beam.h"

namespace w2v2 {

constexpr int kMaxBlockThreads = 256;

struct JobClip {
  ClipLogits logits;
  u64 first_frame;  // The frames of the clips before it, which places its share of each buffer.
};

struct Outcome {
  Extent extent;
  u32 results;
};

// Block `i` searches `clips[i]`.
struct Job {
  Scorer scorer;
  const JobClip* clips;

  char* workspaces;  // For beams too wide for shared memory.
  Frame* frames;
  Detour* detours;  // `beam_width` a frame.

  Outcome* outcomes;
  Scores* scores;  // `n_best` a clip.
  Step* paths;     // `n_best` a frame.
};

}  // namespace w2v2
