// The way in for a C++ program: labels and a language model, made ready for a search.
//
//   const Decoder decoder(labels, blank, read_model("3gram.arpa"));
//   const Results results = search_on_cpu(decoder.request(), Batch::of(logits, frames, tokens), 1);
//   std::cout << decoder.text(results[0][0]);
#pragma once

#include <filesystem>

#include "cpu/search.h"
#include "search/labels.h"

namespace w2v2 {

// An ARPA file or a KenLM binary, uncompressed. Errors name the file.
std::shared_ptr<const NgramModel> read_model(const std::filesystem::path& path);

// Threads may share one.
class Decoder {
 public:
  // Matching letter case takes Unicode's tables, so that is for the caller: write `labels`, and hotwords, in the case
  // of the model's words. If the labels cannot spell most of those, this throws `std::invalid_argument`.
  Decoder(const std::vector<std::string>& labels, u32 blank, std::shared_ptr<const NgramModel> model = nullptr,
          const std::optional<std::string>& word_delimiter = "|");

  // For `search_on_cpu`, `search_on_device` or a `Stream`. It points to this decoder and to `hotwords`.
  Request request(const Options& options = {}, const Hotwords* hotwords = nullptr) const {
    return {pieces_, lexicon_ ? &*lexicon_ : nullptr, hotwords, options};
  }

  // Its words, with one space between them.
  std::string text(const Result& result) const;

 private:
  std::vector<std::string> written_;
  Pieces pieces_;
  std::optional<Lexicon> lexicon_;
};

}  // namespace w2v2
