#include "align.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <future>

#include "../cpu/vectors.h"
#include "../search/arithmetic.h"
#include "lattice.h"

namespace w2v2::align {
namespace {

constexpr i64 kFramesPerThread = 2048;
constexpr float kPadding = -100;

// Finds each frame's best token and its logit. Returns whether all frames have probabilities.
W2V2_FOR_EACH_CPU bool listen(const Clip& clip, int tokens, float* peaks) {
  bool sound = true;
  for (int frame = 0; frame < clip.frames; ++frame) {
    const float* logits = clip.logits + i64(frame) * tokens;
    // Compilers make vector code of a maximum of integers, but not of floats.
    u32 top = 0, broken = 0;
    for (int token = 0; token < tokens; ++token) {
      top = larger(top, sortable(logits[token]));
      broken |= !(logits[token] < INFINITY);
    }
    const float peak = peaks[frame] = from_sortable(top);
    int best = tokens;
    for (int token = 0; token < tokens; ++token) best = smaller(best, logits[token] == peak ? token : tokens);
    clip.heard[frame] = broken || peak == -INFINITY ? tokens : peak == kPadding ? kPadded : best;
    sound &= clip.heard[frame] != tokens;
  }
  return sound;
}

W2V2_FOR_EACH_CPU void weigh(const Clip& clip, int tokens, const float* peaks) {
  for (int frame = 0; frame < clip.frames; ++frame) {
    if (clip.places[frame] < 0) continue;
    const float *logits = clip.logits + i64(frame) * tokens, peak = peaks[frame];
    u64 total = 0;
    for (int token = 0; token < tokens; ++token) total += mass_of(logits[token] - peak);
    const int label = clip.labels[clip.places[frame]];
    const float share = label == tokens || logits[label] == peak ? 1 : std::exp(logits[label] - peak);
    clip.probabilities[frame] = share * kWholeMass / float(i64(total));
  }
}

void align_clip(const Clip& clip, int tokens, int blank, const std::function<void()>& check_in) {
  std::fill_n(clip.places, clip.frames, -1);
  std::fill_n(clip.probabilities, clip.frames, 0.f);
  std::vector<float> peaks(clip.frames);
  if (!listen(clip, tokens, peaks.data()) || !clip.count) return;
  Lattice(clip, peaks.data(), tokens, blank, check_in).solve();
  weigh(clip, tokens, peaks.data());
}

struct Abandoned {};

}  // namespace

void align(const std::vector<Clip>& clips, int tokens, int blank, int threads, const std::function<void()>& check_in) {
  // Work starts on the long clips, so that the short ones fill the gaps at its end.
  std::vector<Clip> queue = clips;
  std::sort(queue.begin(), queue.end(), [](const Clip& a, const Clip& b) { return a.frames > b.frames; });
  std::atomic<size_t> next{0};
  std::atomic<bool> abandoned{false};
  const auto work = [&](const std::function<void()>& check) {
    for (size_t at; !abandoned && (at = next++) < queue.size();) align_clip(queue[at], tokens, blank, check);
  };
  const auto follow = [&] {
    if (abandoned) throw Abandoned{};
  };

  i64 frames = 0;
  for (const Clip& clip : clips) frames += clip.frames;
  const i64 team = std::min({i64(threads), i64(clips.size()), frames / kFramesPerThread});
  std::vector<std::future<void>> helpers;
  try {
    while (i64(helpers.size()) + 1 < team) helpers.push_back(std::async(std::launch::async, work, follow));
    work(check_in);
    for (std::future<void>& helper : helpers) {
      while (helper.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) check_in();
      helper.get();
    }
  } catch (...) {
    abandoned = true;
    throw;
  }
}

}  // namespace w2v2::align
