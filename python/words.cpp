// Labels, and the tables of tokens and words that a search reads. Flags by word id are bytes, one each.
#include "search/words.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "search/labels.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace w2v2;

namespace {

std::string_view view(nb::bytes bytes) { return {bytes.c_str(), bytes.size()}; }
std::vector<u8> flags(nb::bytes bytes) { return {bytes.c_str(), bytes.c_str() + bytes.size()}; }

}  // namespace

void bind_words(nb::module_& module) {
  module.def("spell", spell, "labels"_a, "word_delimiter"_a.none());
  module.def("mark_unknown", mark_unknown);
  module.def("spellable", [](nb::bytes lines, const std::string& letters) {
    const std::vector<u8> found = spellable(view(lines), letters);
    return nb::bytes(found.data(), found.size());
  });
  module.def("is_most", [](const NgramModel& model, nb::bytes chosen) { return is_most(model, flags(chosen)); });

  nb::class_<Pieces>(module, "Pieces").def(nb::init<const std::vector<std::string>&, u32>());
  nb::class_<Lexicon>(module, "Lexicon")
      .def("__init__", [](Lexicon* lexicon, std::shared_ptr<const NgramModel> model,
                          nb::bytes listed) { new (lexicon) Lexicon(std::move(model), flags(listed)); })
      .def(
          "add", [](Lexicon& lexicon, nb::bytes lines, nb::bytes chosen) { lexicon.add(view(lines), flags(chosen)); },
          "lines"_a, "chosen"_a = nb::bytes(""));
  nb::class_<Hotwords>(module, "Hotwords").def(nb::init<const std::vector<std::string>&>());
}
