#include "search.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <memory>
#include <utility>

// Reading frames is vector code, which the wider registers speed up. The results are the same bits.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define W2V2_FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define W2V2_FOR_EACH_CPU
#endif

namespace w2v2 {
namespace {

constexpr u64 kFramesPerThread = 512;

struct Solo {
  static constexpr u32 rank() { return 0; }
  static constexpr u32 size() { return 1; }
  static constexpr int lane() { return 0; }
  static constexpr int lanes() { return 1; }
  static void sync() {}
  static bool any(bool value) { return value; }

  template <class T, class Combine>
  static T across_lanes(T value, Combine) {
    return value;
  }

  static u32 increment(u32* counter) { return (*counter)++; }
  static u32 exchange(u32* place, u32 value) { return std::exchange(*place, value); }
  static void raise(u32* place, u32 value) { *place = larger(*place, value); }
  static void lower(u32* place, u32 value) { *place = smaller(*place, value); }

  template <class Body>
  W2V2_INLINE static void each_pair(u32 columns, u32 rows, Body body) {
    for (u32 column = 0; column < columns; ++column) {
      for (u32 row = 0; row < rows; ++row) body(column * rows + row, column, row);
    }
  }
};

// Memory that is never cleared, so that pages the search does not reach are never touched.
template <class T>
class Scratch {
 public:
  T* at_least(u64 count) {
    if (count > count_) data_.reset(new T[count_ = count]);
    return data_.get();
  }

 private:
  std::unique_ptr<T[]> data_;
  u64 count_ = 0;
};

W2V2_FOR_EACH_CPU Extent read_clip(const Scorer& scorer, ClipLogits& logits, Frame* frames) {
  Extent extent;
  read_frames(Solo{}, logits, scorer.blank, scorer.options.token_min_logp, frames, &extent);
  return extent;
}

class Worker {
 public:
  explicit Worker(const Scorer& scorer) : scorer_(scorer) {}

  // Returns the first broken frame, if there is one.
  u32 search(ClipLogits logits, std::vector<Result>& results) {
    const Options& options = scorer_.options;
    Frame* frames = frames_.at_least(logits.frames);
    const auto [length, first_broken] = read_clip(scorer_, logits, frames);
    if (first_broken != kNoFrame) return first_broken;

    const u64 forks = std::count_if(frames, frames + length, [](const Frame& frame) { return frame.candidates > 1; });
    char* memory = memory_.at_least(Workspace::size(options.beam_width, logits.tokens));
    Beam<Solo> beam({}, scorer_, logits, Workspace(memory, options.beam_width, logits.tokens),
                    detours_.at_least(forks * options.beam_width));
    Scores* scores = scores_.at_least(options.n_best);
    Step* paths = paths_.at_least(u64(options.n_best) * length);
    results = collect(beam.search(frames, length, scores, paths), scores, paths, length, scorer_.blank);
    return kNoFrame;
  }

 private:
  const Scorer scorer_;
  Scratch<char> memory_;
  Scratch<Frame> frames_;
  Scratch<Detour> detours_;
  Scratch<Scores> scores_;
  Scratch<Step> paths_;
};

}  // namespace

Results search_on_cpu(const Request& request, const Batch& batch, int threads) {
  request.check(batch);
  const std::vector<u32> order = batch.longest_first();
  Results results(order.size());
  std::vector<u32> broken(order.size());
  std::atomic<size_t> next{0};
  const auto work = [&] {
    Worker worker(request.scorer());
    for (size_t at; (at = next++) < order.size();) {
      broken[order[at]] = worker.search(batch.logits(order[at]), results[order[at]]);
    }
  };

  u64 frames = 0;
  for (const Batch::Clip& clip : batch.clips) frames += clip.frames;
  const u64 team = std::min({u64(std::max(threads, 1)), u64(order.size()), frames / kFramesPerThread});
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < team) helpers.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();

  throw_if_broken(broken);
  return results;
}

}  // namespace w2v2
