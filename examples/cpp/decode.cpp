// Beam search with no Python: prints the text of one clip's logits.
//
//   cmake -S examples/cpp -B build/cpp && cmake --build build/cpp
//   build/cpp/decode labels.txt "<pad>" logits.npy 3gram.arpa
#include <algorithm>
#include <fstream>
#include <iostream>
#include <regex>
#include <sstream>

#include "decoder.h"

namespace {

constexpr auto kUsage = R"(usage: decode LABELS BLANK LOGITS [LM]
  LABELS  a text file with each token's label on a line
  BLANK   the label of the blank, such as "<pad>"
  LOGITS  a .npy file of float32 [frames, tokens]
  LM      an ARPA file or a KenLM binary, whose words are in the case of the labels
)";

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path + ": the file cannot be opened");
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return bytes.str();
}

std::vector<std::string> read_labels(const std::string& path) {
  std::istringstream lines(read_file(path));
  std::vector<std::string> labels;
  for (std::string line; std::getline(lines, line);) labels.push_back(line.substr(0, line.find('\r')));
  return labels;
}

// `numpy.save` writes ten bytes, a line that describes the array, and the values.
std::vector<float> read_logits(const std::string& path, size_t tokens) {
  const std::string file = read_file(path);
  const std::string header = file.substr(0, 256), columns = std::to_string(tokens);
  const std::regex expected(R"('descr': '<f4', 'fortran_order': False, 'shape': \((\d{1,9}), )" + columns +
                            R"(\).*\n)");
  std::smatch match;
  if (!std::regex_search(header, match, expected)) {
    throw std::runtime_error(path + ": this is not a .npy file of float32 [frames, " + columns + "] in C order");
  }
  const size_t start = match.position() + match.length(), count = std::stoul(match[1]) * tokens;
  if (file.size() - start < count * sizeof(float)) throw std::runtime_error(path + ": the file is truncated");
  std::vector<float> logits(count);
  std::copy_n(file.data() + start, count * sizeof(float), reinterpret_cast<char*>(logits.data()));
  return logits;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 4 && count != 5) {
    std::cerr << kUsage;
    return 2;
  }
  const std::vector<std::string> labels = read_labels(arguments[1]);
  const size_t blank = std::find(labels.begin(), labels.end(), arguments[2]) - labels.begin();
  const w2v2::Decoder decoder(labels, blank, count == 5 ? w2v2::read_model(arguments[4]) : nullptr);

  const std::vector<float> logits = read_logits(arguments[3], labels.size());
  const auto batch = w2v2::Batch::of(logits.data(), logits.size() / labels.size(), labels.size());
  const w2v2::Results results = w2v2::search_on_cpu(decoder.request(), batch, /*threads=*/1);
  std::cout << decoder.text(results[0][0]) << '\n';
} catch (const std::exception& error) {
  std::cerr << "decode: " << error.what() << '\n';
  return 1;
}
