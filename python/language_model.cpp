// `NgramModel` and its readers. A `FormatError` reaches Python as a ValueError.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "lm/model.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace w2v2;

namespace {

template <class T>
using Column = nb::ndarray<nb::numpy, const T, nb::ndim<1>>;

NgramModel read_arpa_stream(nb::callable read, u64 likely_bytes) {
  const ByteSource source = [&read](char* buffer, size_t size) {
    nb::gil_scoped_acquire locked;
    // Reading a plain file runs no Python code, so nothing else would notice Ctrl-C.
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    const auto chunk = nb::cast<nb::bytes>(read(size));
    if (chunk.size() > size) throw nb::value_error("read() returned more bytes than were asked for");
    memcpy(buffer, chunk.data(), chunk.size());
    return chunk.size();
  };
  nb::gil_scoped_release unlocked;
  return read_arpa(source, likely_bytes);
}

NgramModel read_kenlm_buffer(nb::ndarray<const u8, nb::ndim<1>, nb::c_contig, nb::device::cpu> file) {
  nb::gil_scoped_release unlocked;
  return read_kenlm({reinterpret_cast<const char*>(file.data()), file.size()});
}

template <class Bytes>
nb::bytes to_bytes(const Bytes& bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}

std::vector<u64> counts(const NgramModel& model) {
  std::vector<u64> counts = {model.unigrams.size()};
  for (const auto& table : model.tables) counts.push_back(table.size());
  return counts;
}

std::vector<float> score(const NgramModel& model, const std::vector<i64>& ids, bool bos, bool eos) {
  const Ngrams ngrams = model.view();
  Context context = ngrams.start(bos);
  std::vector<float> scores;
  for (const i64 id : ids) {
    if (u64(id) >= model.unigrams.size()) throw std::out_of_range("no word has the id " + std::to_string(id));
    scores.push_back(ngrams.score(context, u32(id)));
    context.push(u32(id));
  }
  if (eos && model.sentence_end != kNoWord) scores.push_back(ngrams.score(context, model.sentence_end));
  return scores;
}

}  // namespace

void bind_language_model(nb::module_& module) {
  // The arrays are views, which a property's default policy ties to the model's life.
  nb::class_<NgramModel>(module, "NgramModel")
      .def_prop_ro("order", [](const NgramModel& model) { return model.view().order; })
      .def_prop_ro("counts", counts)
      .def_prop_ro("words", [](const NgramModel& model) { return to_bytes(model.words); })
      .def("ordinary_lines", [](const NgramModel& model) { return to_bytes(model.ordinary_lines()); })
      .def("default_list", [](const NgramModel& model) { return to_bytes(model.default_list()); })
      .def_prop_ro(
          "has_backoff",
          [](const NgramModel& model) { return Column<u8>(model.has_backoff.data(), {model.has_backoff.size()}); })
      .def_prop_ro("unigram_scores",
                   [](const NgramModel& model) {
                     constexpr i64 kStride = sizeof(Weights) / sizeof(float);
                     return Column<float>(&model.unigrams[0].probability, {model.unigrams.size()}, {}, {kStride});
                   })
      .def("score", score, "ids"_a, "bos"_a, "eos"_a);

  module.attr("KENLM_START") = to_bytes(kKenlmStart);
  module.def("read_arpa", read_arpa_stream, "read"_a, "likely_bytes"_a);
  module.def("read_kenlm", read_kenlm_buffer, "file"_a);
}
