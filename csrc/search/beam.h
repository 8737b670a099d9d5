// CTC prefix beam search over one clip, by a team of threads: one thread on the host, or a block on the device.
//
// A hypothesis is a text and the token on its latest frame. Each frame takes three steps, with a barrier after each:
//
//   link     Every pair of a hypothesis and a candidate token is chained by a hash of the hypothesis that it gives.
//   expand   One pair of each set of equals sums their probabilities, spells the token and joins the pool.
//   keep     The pool's best become the beam.
//
// Only pairs with the same token merge, so a frame with many candidates goes through in tiles of whole tokens, and the
// pool is thinned between them. Real frames are mostly far easier. After a frame with one candidate the whole beam ends
// in the same token, nothing merges, and a repeat or a blank costs nothing at all.
//
// A frame's logits are not read again once it is taken, so a clip may come in pieces.
//
// Ties are settled by hashes and never by position, so the result does not depend on the order of the threads.
#pragma once

#include "frames.h"
#include "workspace.h"

namespace w2v2 {

// One frame of an alignment.
struct alignas(8) Step {
  u32 token;
  float log_probability;
};

// A frame on which an alignment takes another token than the best. Alignments are stored as chains of these alone.
struct alignas(16) Detour {
  u32 previous, frame, token;
  float logit;
};

struct Scores {
  double acoustic, total;
};

// What a search keeps of a clip.
struct Trail {
  const Frame* frames;
  Detour* detours;  // With room for `beam_width` more on each frame to be taken that has several candidates.
};

template <class Team>
class Beam {
 public:
  W2V2_INLINE Beam(Team team, const Scorer& scorer, Workspace space)
      : team_(team), scorer_(scorer), space_(space), shared_token_(scorer.blank) {
    each(space_.buckets(), [&](u32 bucket) { space_.heads[bucket] = 0; });
    if (team_.rank() == 0) {
      space_.beam[0] = scorer_.start();
      tally() = {};
      space_.counters->detours = 0;
    }
    team_.sync();
  }

  // Goes on up to frame `end` of `trail`. `logits` starts at frame `origin`, and any frames before that which are not
  // yet taken have one candidate. With `closes`, the clip ends there.
  W2V2_INLINE void take(const ClipLogits& logits, u32 origin, Trail trail, u32 end, bool closes) {
    if (team_.rank() == 0) space_.counters->logits = logits;
    team_.sync();
    origin_ = origin;
    trail_ = trail;
    const Frame closing{0, 0, scorer_.closing, 1};
    Frame next = taken_ < end ? trail.frames[taken_] : closing;
    for (u32 index = taken_; index < end + closes; ++index) {
      const Frame frame = next;
      next = index + 1 < end ? trail.frames[index + 1] : closing;
      const bool spells = frame.token != shared_token_ && frame.token != scorer_.blank;
      if (frame.candidates > 1 || shared_token_ == kMixed || spells) advance(frame, index);
      shared_token_ = frame.candidates > 1 ? kMixed : frame.token;
    }
    taken_ = end;
  }

  // Of a closed clip: writes at most `n_best` results, best first, each with a step for every frame taken in `paths`,
  // and returns their number.
  W2V2_INLINE u32 report(Scores* scores, Step* paths) const {
    const u32 results = smaller(size_, u32(scorer_.options.n_best));
    for (u32 place = 0; place < results; ++place) {
      Step* path = paths + u64(place) * taken_;
      each(taken_, [&](u32 index) { path[index] = {trail_.frames[index].token, -trail_.frames[index].log_sum}; });
    }
    double greedy = 0;
    for (u32 index = 0; index < taken_; ++index) greedy -= trail_.frames[index].log_sum;
    team_.sync();
    each(size_, [&](u32 slot) {
      const Hypothesis& own = space_.beam[slot];
      u32 place = 0;
      for (u32 other = 0; other < size_ && place < results; ++other) {
        const double lead = space_.beam[other].total() - own.total();
        place += lead != 0 ? lead > 0 : space_.beam[other].text > own.text;
      }
      if (place >= results) return;
      scores[place] = {greedy + own.acoustic, greedy + own.total()};
      for (u32 at = own.detour; at != kNoDetour; at = trail_.detours[at].previous) {
        const Detour detour = trail_.detours[at];
        const Frame frame = trail_.frames[detour.frame];
        paths[u64(place) * taken_ + detour.frame] = {detour.token, frame.loss(detour.logit) - frame.log_sum};
      }
    });
    return results;
  }

  // The hypotheses in the workspace's `beam`.
  W2V2_INLINE u32 size() const { return size_; }
  W2V2_INLINE u32 taken() const { return taken_; }

 private:
  static constexpr u32 kMixed = ~0u;

  template <class Body>
  W2V2_INLINE void each(u32 count, Body body) const {
    for (u32 index = team_.rank(); index < count; index += team_.size()) body(index);
  }

  W2V2_INLINE Tally& tally() const { return space_.counters->tallies[turn_]; }
  W2V2_INLINE u32 width() const { return scorer_.options.beam_width; }
  W2V2_INLINE Row row(u32 index) const { return space_.counters->logits[index - origin_]; }
  W2V2_INLINE static u64 id_of(u64 text, u32 token) { return hash_step(text, token + 256); }

  W2V2_INLINE void advance(const Frame& frame, u32 index) {
    if (frame.candidates > 1) list_tokens(frame, row(index));
    pooled_ = 0;
    bar_ = 0;
    float best = 0;
    for (u32 first = 0, columns; first < frame.candidates; first += columns) {
      columns = frame.candidates - first;
      if (columns * size_ > space_.tile) columns = space_.tile / size_;
      if (pooled_ + columns * size_ > space_.capacity) thin_pool();

      const auto token = [&](u32 column) { return first + column ? space_.tokens[first + column] : frame.token; };
      const auto loss = [&](u32 token) { return token == frame.token ? 0 : frame.loss(row(index)[token]); };
      if (frame.candidates > 1 || may_merge(scorer_.piece(frame.token))) {
        team_.each_pair(columns, size_, [&](u32 pair, u32 column, u32 parent) { link(pair, parent, token(column)); });
        team_.sync();
      }
      team_.each_pair(columns, size_, [&](u32 pair, u32 column, u32 parent) {
        expand(pair, parent, token(column), loss(token(column)));
      });
      team_.sync();

      stamp_ += space_.tile;
      pooled_ = tally().pooled;
      best = from_sortable(tally().best);
      bar_ = larger(bar_, u64(sortable(best + scorer_.options.beam_prune_logp)) << 32);
    }
    const Options& options = scorer_.options;
    if (options.prune_history && index >= options.prune_history_from && frame.token != scorer_.closing) prune_history();
    keep(frame, index);
    reference_ += best;
  }

  // The best token goes first, where it raises the bar for the later tiles.
  W2V2_INLINE void list_tokens(const Frame& frame, Row row) {
    each(space_.counters->logits.tokens, [&](u32 token) {
      if (token != frame.token && frame.admits(row[token], scorer_.options.token_min_logp)) {
        space_.tokens[1 + team_.increment(&tally().listed)] = u16(token);
      }
    });
    team_.sync();
  }

  // Hypotheses that end in the same token have different texts. These stay different, unless a space comes, which
  // levels "a" and "a ".
  W2V2_INLINE bool may_merge(Piece piece) const {
    return size_ > 1 && (shared_token_ == kMixed || piece.opens_with_space());
  }

  W2V2_INLINE bool repeats(const Hypothesis& parent, u32 token) const {
    return token == (shared_token_ == kMixed ? parent.token : shared_token_);
  }

  // A head is a pair's number plus the tile's stamp, so that those of earlier tiles are out of range without clearing.
  W2V2_INLINE void chain(u32 pair, u64 id) {
    space_.ids[pair] = id;
    space_.links[pair] = team_.exchange(&space_.heads[id >> space_.bucket_shift], stamp_ + pair) - stamp_;
  }

  template <class Body>
  W2V2_INLINE void each_equal(u32 pair, Body body) const {
    const u64 id = space_.ids[pair];
    for (u32 other = space_.heads[id >> space_.bucket_shift] - stamp_; other < space_.tile;
         other = space_.links[other]) {
      if (other != pair && space_.ids[other] == id) body(other);
    }
  }

  W2V2_INLINE void link(u32 pair, u32 parent, u32 token) {
    const Piece piece = scorer_.piece(token);
    if (!may_merge(piece)) return;
    const Hypothesis& hypothesis = space_.beam[parent];
    chain(pair, id_of(repeats(hypothesis, token) ? hypothesis.text : Scorer::text_after(hypothesis, piece), token));
  }

  // Whether `a`, and not `b`, gives its alignment to the hypothesis that both lead to.
  W2V2_INLINE bool leads(const Hypothesis& a, const Hypothesis& b) const {
    const double lead = scorer_.options.worst_alignment ? b.total() - a.total() : a.acoustic - b.acoustic;
    return lead != 0 ? lead > 0 : a.text != b.text ? a.text > b.text : a.token > b.token;
  }

  W2V2_INLINE void expand(u32 pair, u32 parent, u32 token, float loss) {
    const Piece piece = scorer_.piece(token);
    const Hypothesis& own = space_.beam[parent];
    double acoustic = own.acoustic;
    if (may_merge(piece)) {
      const auto parent_of = [&](u32 other) -> const Hypothesis& { return space_.beam[parent + other - pair]; };
      bool alone = true, leader = true;
      each_equal(pair, [&](u32 other) {
        alone = false;
        leader &= leads(own, parent_of(other));
        acoustic = larger(acoustic, parent_of(other).acoustic);
      });
      if (!leader) return;
      if (!alone) {
        u64 mass = mass_of(float(own.acoustic - acoustic));
        each_equal(pair, [&](u32 other) { mass += mass_of(float(parent_of(other).acoustic - acoustic)); });
        acoustic += log_of_mass(mass);
      }
    }

    Hypothesis child = own;
    child.acoustic = acoustic + loss;
    child.token = u16(token);
    if (!piece.empty() && !repeats(own, token)) scorer_.spell(child, piece);
    if (token == scorer_.closing) scorer_.close(child);

    const u32 rank = sortable(float(child.total() - reference_));
    const u64 key = u64(rank) << 32 | id_of(child.text, token) >> 32;
    if (key < bar_) return;
    team_.raise(&tally().best, rank);
    const u32 slot = team_.increment(&tally().pooled);
    space_.pool[slot] = child;
    space_.keys[slot] = key;
  }

  // Raises the bar until no more than a beam of the pool reaches it: a radix selection, with one barrier a digit.
  W2V2_INLINE void raise_bar() {
    auto& histograms = space_.counters->histograms;
    each(kKeyDigits * kDigits, [&](u32 bin) { histograms[bin / kDigits][bin % kDigits] = 0; });
    team_.sync();
    u64 prefix = 0;
    u32 wanted = width();
    for (int shift = 64 - kDigitBits; shift >= 0; shift -= kDigitBits) {
      u32* bins = histograms[shift / kDigitBits];
      each(pooled_, [&](u32 slot) {
        const u64 key = space_.keys[slot], digit = (key ^ prefix) >> shift;
        if (key >= bar_ && digit < kDigits) team_.increment(&bins[digit]);
      });
      team_.sync();
      u64 digit = kDigits - 1;
      while (digit > 0 && bins[digit] < wanted) wanted -= bins[digit--];
      prefix |= digit << shift;
      if (bins[digit] <= wanted) break;
    }
    bar_ = larger(bar_, prefix);
  }

  // Moves the best to the front of the pool, and drops the rest. Each round reads before any thread writes.
  W2V2_INLINE void thin_pool() {
    raise_bar();
    if (team_.rank() == 0) tally().pooled = 0;
    for (u32 first = 0; first < pooled_; first += team_.size()) {
      const u32 from = first + team_.rank();
      const u64 key = from < pooled_ ? space_.keys[from] : 0;
      Hypothesis moved;
      if (key >= bar_) moved = space_.pool[from];
      team_.sync();
      if (key < bar_) continue;
      const u32 slot = team_.increment(&tally().pooled);
      space_.pool[slot] = moved;
      space_.keys[slot] = key;
    }
    team_.sync();
    pooled_ = tally().pooled;
  }

  W2V2_INLINE void prune_history() {
    if (pooled_ > width()) thin_pool();
    pooled_ = smaller(pooled_, width());
    each(pooled_, [&](u32 slot) {
      const Hypothesis& hypothesis = space_.pool[slot];
      chain(slot, id_of(hash_step(hypothesis.history, 0) ^ hypothesis.word, hypothesis.token));
    });
    team_.sync();
    each(pooled_, [&](u32 slot) {
      each_equal(slot, [&](u32 other) {
        if (space_.keys[other] > space_.keys[slot]) space_.pool[slot].token = kDropped;
      });
    });
    stamp_ += space_.tile;
  }

  W2V2_INLINE void keep(const Frame& frame, u32 index) {
    if (pooled_ > width()) raise_bar();
    if (team_.rank() == 0) space_.counters->tallies[turn_ ^ 1] = {};
    each(pooled_, [&](u32 from) {
      const Hypothesis& hypothesis = space_.pool[from];
      if (space_.keys[from] < bar_ || hypothesis.token == kDropped) return;
      const u32 slot = team_.increment(&tally().kept);
      if (slot >= width()) return;  // Two keys were equal in all their 64 bits.
      space_.beam[slot] = hypothesis;
      if (hypothesis.token == frame.token) return;
      const u32 detour = team_.increment(&space_.counters->detours);
      trail_.detours[detour] = {hypothesis.detour, index, hypothesis.token, row(index)[hypothesis.token]};
      space_.beam[slot].detour = detour;
    });
    team_.sync();
    size_ = smaller(tally().kept, width());
    turn_ ^= 1;
  }

  static constexpr u16 kDropped = 0xffff;

  const Team team_;
  const Scorer& scorer_;
  const Workspace space_;

  // Every thread has its own copy of these, and all copies are equal.
  Trail trail_{};
  u32 origin_ = 0;        // The frame at which the logits start.
  u32 taken_ = 0;         // Frames so far.
  u32 shared_token_;      // The token that the whole beam ends in, whatever its hypotheses say, or `kMixed`.
  u32 size_ = 1;          // Of the beam.
  u32 pooled_ = 0;        // The size of the pool at the last barrier.
  u64 bar_ = 0;           // The lowest key that can still be kept.
  double reference_ = 0;  // The best total. Keys are measured from it, so that a float holds them after an hour too.
  u32 stamp_ = 1;
  u32 turn_ = 0;
};

}  // namespace w2v2
