#include "search.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <memory>
#include <optional>
#include <utility>

#include "vectors.h"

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
  T* data() const { return data_.get(); }
  u64 size() const { return size_; }

  // The first `kept` items stay. Growing by half again keeps the copies linear in time.
  T* at_least(u64 count, u64 kept = 0) {
    if (count > size_) {
      std::unique_ptr<T[]> grown(new T[count + kept / 2]);
      std::copy_n(data(), kept, grown.get());
      data_ = std::move(grown);
      size_ = count + kept / 2;
    }
    return data();
  }

 private:
  std::unique_ptr<T[]> data_;
  u64 size_ = 0;
};

W2V2_FOR_EACH_CPU Extent read_clip(const Scorer& scorer, ClipLogits& logits, Frame* frames) {
  Extent extent;
  read_frames(Solo{}, logits, scorer.blank, scorer.options.token_min_logp, frames, &extent);
  return extent;
}

}  // namespace

// Searches one clip after another, each in any number of pieces, in the same memory.
class Worker {
 public:
  explicit Worker(const Scorer& scorer)
      : scorer_(scorer), space_(memory_.at_least(Workspace::size(width(), scorer.closing)), width(), scorer.closing) {
    start();
  }

  // Returns the clip's first broken frame if this piece has one, and then takes none of it.
  u32 feed(ClipLogits logits) {
    if (u64(read_) + logits.frames > kMaxFrames) throw std::invalid_argument("a clip must have fewer than 2^31 frames");
    Frame* piece = frames_.at_least(read_ + logits.frames, read_) + read_;
    logits.probabilities = probabilities_;
    const auto [length, first_broken] = read_clip(scorer_, logits, piece);
    if (first_broken != kNoFrame) return read_ + first_broken;
    if (logits.probabilities != probabilities_ && beam_->taken() > 0) {
      throw std::invalid_argument("the earlier pieces hold probabilities, and this one does not");
    }

    const u64 forks = std::count_if(piece, piece + length, [](const Frame& frame) { return frame.candidates > 1; });
    make_room(forks * width());
    // Padding waits for a frame to follow it, since at the end of a clip it does not count.
    if (length > 0) take(logits, read_ + length, false);
    read_ += logits.frames;
    probabilities_ = logits.probabilities;
    return kNoFrame;
  }

  // Ends the clip, and starts the next.
  std::vector<Result> finish() {
    const u32 length = beam_->taken(), n_best = scorer_.options.n_best;
    Scores* scores = scores_.at_least(n_best);
    Step* paths = paths_.at_least(u64(n_best) * length);
    take({}, length, true);
    const u32 results = beam_->report(scores, paths);
    start();
    return collect(results, scores, paths, length, scorer_.blank);
  }

 private:
  static constexpr u32 kMaxFrames = ~0u / 2;

  u32 width() const { return scorer_.options.beam_width; }

  void start() {
    beam_.emplace(Solo{}, scorer_, space_);
    read_ = 0;
    probabilities_ = true;
  }

  void take(const ClipLogits& logits, u32 end, bool closes) {
    beam_->take(logits, read_, {frames_.data(), detours_.data()}, end, closes);
  }

  void make_room(u64 more) {
    u32& used = space_.counters->detours;
    if (used + more <= smaller<u64>(detours_.size(), kNoDetour)) return;
    used = drop_dead_detours(used);
    if (used + more > kNoDetour) throw std::invalid_argument("the clip is too long for this beam_width");
    // As much to spare as is in use, so that the detours made before the next sweep pay for it.
    detours_.at_least(2 * u64(used) + more, used);
  }

  // Nearly all belong to hypotheses that have since been pruned. Returns how many are left.
  u32 drop_dead_detours(u32 count) {
    Detour* detours = detours_.data();
    Hypothesis *first = space_.beam, *end = first + beam_->size();
    std::vector<u32> places(count, kNoDetour);
    for (const Hypothesis* hypothesis = first; hypothesis != end; ++hypothesis) {
      for (u32 at = hypothesis->detour; at != kNoDetour && places[at] == kNoDetour; at = detours[at].previous) {
        places[at] = at;
      }
    }
    const auto move = [&](u32& at) { at = at == kNoDetour ? at : places[at]; };
    u32 left = 0;
    for (u32 at = 0; at < count; ++at) {
      if (places[at] == kNoDetour) continue;
      move(detours[at].previous);
      detours[places[at] = left++] = detours[at];
    }
    for (Hypothesis* hypothesis = first; hypothesis != end; ++hypothesis) move(hypothesis->detour);
    return left;
  }

  const Scorer scorer_;
  Scratch<char> memory_;
  const Workspace space_;
  Scratch<Frame> frames_;
  Scratch<Detour> detours_;
  Scratch<Scores> scores_;
  Scratch<Step> paths_;
  std::optional<Beam<Solo>> beam_;
  u32 read_;            // Frames, padding included.
  bool probabilities_;  // Every piece so far has held them.
};

Stream::Stream(const Request& request) : request_(request) {
  check(request.options);
  worker_ = std::make_unique<Worker>(request.scorer());
}

Stream::~Stream() = default;

void Stream::feed(const Batch& pieces) {
  request_.check(pieces);
  for (size_t piece = 0; piece < pieces.clips.size(); ++piece) throw_if_broken({worker_->feed(pieces.logits(piece))});
}

std::vector<Result> Stream::finish() { return worker_->finish(); }

Results search_on_cpu(const Request& request, const Batch& batch, int threads) {
  request.check(batch);
  const std::vector<u32> order = batch.longest_first();
  Results results(order.size());
  std::vector<u32> broken(order.size());
  std::atomic<size_t> next{0};
  const auto work = [&] {
    Worker worker(request.scorer());
    for (size_t at; (at = next++) < order.size();) {
      broken[order[at]] = worker.feed(batch.logits(order[at]));
      results[order[at]] = worker.finish();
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
