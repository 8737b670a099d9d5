#include "decoder.h"

#include <algorithm>
#include <fstream>
#include <sstream>

namespace w2v2 {
namespace {

NgramModel read_either(std::istream& file, u64 size) {
  const auto read = [&](char* buffer, size_t bytes) { return size_t(file.read(buffer, bytes).gcount()); };
  std::string bytes(kKenlmStart.size(), 0);
  read(bytes.data(), bytes.size());
  file.clear();
  file.seekg(0);
  if (bytes != kKenlmStart) return read_arpa(read, size);
  bytes.resize(size);
  bytes.resize(read(bytes.data(), size));
  return read_kenlm(bytes);
}

std::vector<std::string> scored(std::vector<std::string> pieces) {
  std::transform(pieces.begin(), pieces.end(), pieces.begin(), mark_unknown);
  return pieces;
}

}  // namespace

std::shared_ptr<const NgramModel> read_model(const std::filesystem::path& path) {
  const u64 size = std::filesystem::file_size(path);
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path.string() + ": the file cannot be opened");
  try {
    return std::make_shared<NgramModel>(read_either(file, size));
  } catch (const FormatError& error) {
    throw FormatError(path.string() + ": " + error.what());
  }
}

Decoder::Decoder(const std::vector<std::string>& labels, u32 blank, std::shared_ptr<const NgramModel> model,
                 const std::optional<std::string>& word_delimiter)
    : written_(spell(labels, word_delimiter)), pieces_(scored(written_), blank) {
  if (!model) return;
  const std::string lines = model->ordinary_lines();
  const std::string letters(pieces_.bytes.begin(), pieces_.bytes.end());
  if (!is_most(*model, spellable(lines, letters))) {
    throw std::invalid_argument("the labels cannot spell most words of the language model: is their case the same?");
  }
  lexicon_.emplace(model, model->default_list()).add(lines);
}

std::string Decoder::text(const Result& result) const {
  std::stringstream pieces;
  for (const Run& run : result.runs) pieces << written_.at(run.token);
  std::string text;
  for (std::string word; pieces >> word;) text += text.empty() ? word : ' ' + word;
  return text;
}

}  // namespace w2v2
