#include "lattice.h"

#include <algorithm>
#include <limits>

#include "../cpu/vectors.h"

namespace w2v2::align {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr double kFirstBound = 64 * kUnitsPerNat;
constexpr int kLanes = 8;             // A step takes whole vectors, so arrays have this much room at their end.
constexpr i64 kPlacesKept = 1 << 20;  // A stretch with no more than these keeps all its rows,
constexpr int kStretches = 32;        // and a longer one is cut into this many.
constexpr i64 kPlacesPerCheck = 1 << 26;

struct Frame {
  const float* logits;
  float peak;
  int least;  // What any label costs at least.
  int blank, wildcard;
};

W2V2_INLINE int cost_of(float peak, float logit) { return int(smaller(peak - logit, kMostNats) * kUnitsPerNat); }

// Takes `vectors * kLanes` places one frame on. The place before them is read too.
W2V2_FOR_EACH_CPU void step(const Frame frame, int tokens, int vectors, const int* __restrict labels,
                            const double* __restrict on_blank, const double* __restrict on_label,
                            double* __restrict next_blank, double* __restrict next_label) {
  for (int at = 0; at < vectors * kLanes; ++at) {
    const int label = labels[at];
    const int own = cost_of(frame.peak, frame.logits[smaller(label, tokens - 1)]);
    const int cost = larger(label == tokens ? frame.wildcard : own, frame.least);
    const double stay = on_blank[at], to_blank = smaller(stay, on_label[at - 1]);
    next_blank[at] = to_blank + frame.blank;
    next_label[at] = smaller(on_label[at], label != labels[at - 1] ? to_blank : stay) + cost;
  }
}

}  // namespace

Lattice::Lattice(const Clip& clip, const float* peaks, int tokens, int blank, const std::function<void()>& check_in)
    : clip_(clip),
      peaks_(peaks),
      tokens_(tokens),
      blank_(blank),
      check_in_(check_in),
      labels_(clip.count + 2 + kLanes, blank),
      work_(4 * labels_.size()) {
  std::copy_n(clip.labels, clip.count, labels_.begin() + 1);
}

void Lattice::solve() {
  const Rows start{{{0, 1, 0}}, {0, kNever}};
  // One more frame, of padding, gathers both final states in the last blank.
  State state{clip_.count, false};
  for (Cost bound = kFirstBound; !trace(start, 0, 0, clip_.frames + 1, bound, state);) bound *= 2;
}

Lattice::Cost Lattice::Rows::cost(size_t row, State state) const {
  const auto [low, high, offset] = rows[row];
  if (state.place < low || state.place >= high) return kNever;
  return costs[offset + (state.on_label ? high - low : 0) + (state.place - low)];
}

bool Lattice::trace(const Rows& from, size_t row, int first, int end, Cost bound, State& state) {
  const int frames = end - first;
  const bool whole = i64(frames) * smaller(frames, state.place + 1 - from.rows[row].low) <= kPlacesKept;
  const int stride = whole ? 1 : (frames - 1) / kStretches + 1;
  const size_t stretches = (frames - 1) / stride + 1;
  const Rows kept = sweep(from, row, first, end, stride, bound, state.place);
  if (kept.rows.size() <= stretches || kept.cost(stretches, state) > bound) return false;

  for (size_t at = stretches; at--;) {
    const int frame = first + int(at) * stride;
    if (whole) {
      if (frame < clip_.frames) clip_.places[frame] = state.on_label ? state.place : -1;
      state = step_back(kept, at, state);
    } else {
      trace(kept, at, frame, smaller(frame + stride, end), kept.cost(at + 1, state), state);
    }
  }
  return true;
}

// On a tie a path stays where it is, or else comes from the blank.
Lattice::State Lattice::step_back(const Rows& kept, size_t row, State state) const {
  const State blank{state.place, false}, before{state.place - 1, true};
  const bool skips = !state.on_label || labels_[state.place + 1] != labels_[state.place];
  const State other = skips && kept.cost(row, before) < kept.cost(row, blank) ? before : blank;
  return kept.cost(row, other) < kept.cost(row, state) ? other : state;
}

Lattice::Rows Lattice::sweep(const Rows& from, size_t row, int first, int end, int stride, Cost bound, int goal) {
  const size_t room = labels_.size();
  Cost *on_blank = &work_[1], *on_label = on_blank + room, *next_blank = on_label + room,
       *next_label = next_blank + room;
  auto [low, high, offset] = from.rows[row];
  std::copy_n(&from.costs[offset], high - low, on_blank + low);
  std::copy_n(&from.costs[offset + (high - low)], high - low, on_label + low);

  Rows kept;
  kept.rows.reserve((end - first) / stride + 2);
  for (int at = first, due = first;; ++at) {
    // A path gains at most one place a frame, and never goes back.
    low = larger(low, goal - (end - at));
    high = smaller(high, goal + 1);
    while (low < high && smaller(on_blank[low], on_label[low]) > bound) ++low;
    while (low < high && smaller(on_blank[high - 1], on_label[high - 1]) > bound) --high;
    if (low >= high) return kept;

    if (at == due || at == end) {
      due += stride;
      kept.rows.push_back({low, high, kept.costs.size()});
      kept.costs.insert(kept.costs.end(), on_blank + low, on_blank + high);
      kept.costs.insert(kept.costs.end(), on_label + low, on_label + high);
    }
    if (at == end) return kept;

    Frame frame{clip_.logits, peaks_[0], kOnPadding, 0, 0};
    if (at < clip_.frames && clip_.heard[at] != kPadded) {
      const float* logits = clip_.logits + i64(at) * tokens_;
      const int wildcard = clip_.heard[at] == blank_ ? kWildcardOnBlank : kWildcardOnSpeech;
      frame = {logits, peaks_[at], 0, cost_of(peaks_[at], logits[blank_]), wildcard};
    }
    on_label[low - 1] = on_blank[high] = on_label[high] = kNever;
    ++high;
    step(frame, tokens_, (high - low - 1) / kLanes + 1, &labels_[low + 1], on_blank + low, on_label + low,
         next_blank + low, next_label + low);
    std::swap(on_blank, next_blank);
    std::swap(on_label, next_label);

    if ((unchecked_ += high - low) > kPlacesPerCheck) {
      unchecked_ = 0;
      check_in_();
    }
  }
}

}  // namespace w2v2::align
