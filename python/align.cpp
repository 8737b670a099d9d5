// Forced alignment on the CPU.
#include "align/align.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>

namespace nb = nanobind;
using namespace w2v2;

namespace {

template <class T, class Shape>
using Array = nb::ndarray<T, Shape, nb::c_contig, nb::device::cpu>;

void check_signals() {
  nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals()) throw nb::python_error();
}

void align_clips(Array<const float, nb::ndim<2>> logits, Array<const int64_t, nb::shape<-1, 4>> table,
                 Array<const int, nb::ndim<1>> labels, int blank, int threads, Array<int, nb::shape<3, -1>> out) {
  const u64 tokens = logits.shape(1), total = out.shape(1);
  const auto require = [](bool holds) {
    if (!holds) throw nb::value_error("the clips, labels and logits do not fit each other");
  };
  require(u64(blank) < tokens);
  require(std::all_of(labels.data(), labels.data() + labels.size(), [&](int label) { return u64(label) <= tokens; }));

  std::vector<align::Clip> clips;
  for (u64 at = 0, origin = 0; at < table.shape(0); ++at) {
    const u64 row = table(at, 0), frames = u32(table(at, 1)), first = table(at, 2), count = u32(table(at, 3));
    require(row + frames <= logits.shape(0) && first + count <= labels.size() && origin + frames <= total);
    const int* own = labels.data() + first;
    u64 needed = count;
    for (u64 place = 1; place < count; ++place) needed += own[place] == own[place - 1];
    require(needed <= frames);
    int* results = out.data() + origin;
    clips.push_back({logits.data() + row * tokens, int(frames), own, int(count), results, results + total,
                     reinterpret_cast<float*>(results + 2 * total)});
    origin += frames;
  }
  nb::gil_scoped_release unlocked;
  align::align(clips, int(tokens), blank, threads, check_signals);
}

}  // namespace

void bind_align(nb::module_& module) { module.def("align", align_clips); }
