// The cheapest path through one clip's lattice, exactly, without visiting or storing most of it.
//
// Time: no step has a negative cost, so a state that costs more than a bound is on no path within that bound. A sweep
// keeps the band of places that are within it. If the band reaches the end, its path is the best of all. If it dies
// out, the bound is doubled. The band's width thus follows the mismatch between text and speech.
//
// Memory: a long sweep keeps only a few of its rows. From the last to the first, each stretch between two of them is
// then solved in the same way, now with its final state and that state's cost known, which leaves a very thin band.
#pragma once

#include <functional>
#include <vector>

#include "align.h"

namespace w2v2::align {

// As in w2v2_kernels/ops/align, whose paths are the same as these.
constexpr float kUnitsPerNat = 1 << 20, kMostNats = 1024;
constexpr int kOnPadding = 2047 << 20, kWildcardOnSpeech = 2 << 20, kWildcardOnBlank = 1 << 10;
constexpr int kPadded = -1;

class Lattice {
 public:
  // `peaks` has each frame's highest logit, and `clip.heard` is filled in. `check_in` is called now and then.
  Lattice(const Clip& clip, const float* peaks, int tokens, int blank, const std::function<void()>& check_in);

  // Writes `clip.places`.
  void solve();

 private:
  // Whole units, of which a double holds any path's sum exactly. Unlike int64, it has a vector minimum.
  using Cost = double;

  struct State {
    int place;
    bool on_label;
  };

  // The costs of the places from `low` to `high` before some frame: the blanks', then the labels'.
  struct Row {
    int low, high;
    size_t offset;
  };

  struct Rows {
    std::vector<Row> rows;
    std::vector<Cost> costs;
    Cost cost(size_t row, State state) const;
  };

  // Finds the path from row `row` of `from`, before frame `first`, to `state` before frame `end`, and moves `state` to
  // its start. Returns false if there is none within `bound`.
  bool trace(const Rows& from, size_t row, int first, int end, Cost bound, State& state);

  // The row before every `stride`th frame, and the last. It stops short if the band dies out.
  Rows sweep(const Rows& from, size_t row, int first, int end, int stride, Cost bound, int goal);

  State step_back(const Rows& kept, size_t row, State state) const;

  const Clip clip_;
  const float* const peaks_;
  const int tokens_, blank_;
  const std::function<void()>& check_in_;
  std::vector<int> labels_;
  std::vector<Cost> work_;
  i64 unchecked_ = 0;
};

}  // namespace w2v2::align
