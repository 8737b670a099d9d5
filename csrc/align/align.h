// Forced alignment on the CPU. w2v2_kernels/ops/align describes the problem, and solves it on a GPU.
#pragma once

#include <functional>
#include <vector>

#include "../portable.h"

namespace w2v2::align {

struct Clip {
  const float* logits;  // [frames, tokens]
  int frames;
  const int* labels;  // They must fit the frames. The token after the last is the wildcard.
  int count;

  // The results, one for each frame.
  int* places;
  int* heard;
  float* probabilities;
};

// `check_in` is called now and then on the calling thread, and may throw to end the work.
void align(const std::vector<Clip>& clips, int tokens, int blank, int threads, const std::function<void()>& check_in);

}  // namespace w2v2::align
