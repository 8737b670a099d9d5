// Searches one case on both back ends, with the kernel emulated, and fails unless every bit of the results agrees.
// It stands alone because sanitizers need the whole process. tests/support/beam_cases.py writes the cases.
//
//   compare_back_ends FOLDER
//
// It prints the kernel that ran, then the number of results of each clip or else the error about a broken frame.
#include <deque>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

#include "cpu/search.h"
#include "cuda/search.h"
#include "emulator.h"

using namespace w2v2;

namespace {

// Every buffer is an allocation of its own, so that AddressSanitizer knows its bounds.
class EmulatedDevice : public Device {
 public:
  EmulatedDevice(u32 threads, u32 shared_bytes) : threads_(threads), shared_bytes_(shared_bytes) {}

  u32 shared_bytes() override { return shared_bytes_; }
  void* allocate(u64 bytes) override { return buffers_.emplace_back(bytes, char(0xa5)).data(); }
  void* upload(std::string_view data) override { return buffers_.emplace_back(data.begin(), data.end()).data(); }
  void* mirror(std::string_view data) override { return upload(data); }
  void launch(const char* kernel, std::string_view job, u32 blocks, u32, u32 shared_bytes) override {
    std::cout << kernel << '\n';
    emulate(kernel, job.data(), blocks, threads_, shared_bytes);
  }
  const void* download(const void* address, u64 bytes) override {
    return upload({static_cast<const char*>(address), bytes});
  }

 private:
  const u32 threads_, shared_bytes_;
  std::deque<std::vector<char>> buffers_;
};

std::vector<char> read_bytes(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string bytes = text.str();
  return {bytes.begin(), bytes.end()};
}

std::vector<std::string> lines_of(std::istream&& text) {
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  return lines;
}

using Settings = std::map<std::string, double>;

Settings read_settings(const std::string& path) {
  Settings settings;
  std::ifstream file(path);
  for (std::string name, value; file >> name >> value;) settings[name] = std::stod(value);
  return settings;
}

Options options_of(const Settings& settings) {
  Options options;
#define READ(name) options.name = decltype(options.name)(settings.at(#name))
  READ(beam_width), READ(n_best), READ(beam_prune_logp), READ(token_min_logp);
  READ(alpha), READ(beta), READ(unk_score_offset), READ(hotword_weight), READ(lm_score_boundary);
  READ(prune_history), READ(prune_history_from), READ(worst_alignment);
#undef READ
  return options;
}

std::unique_ptr<Lexicon> read_lexicon(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return nullptr;
  const auto source = [&](char* buffer, size_t size) { return size_t(file.read(buffer, size).gcount()); };
  const auto model = std::make_shared<NgramModel>(read_arpa(source, 1 << 20));
  auto lexicon = std::make_unique<Lexicon>(model, model->default_list());
  lexicon->add(model->ordinary_lines());
  return lexicon;
}

struct Findings {
  std::string summary;
  std::string bits;
};

template <class Search>
Findings findings_of(Search search) {
  Findings findings;
  try {
    for (const std::vector<Result>& clip : search()) {
      findings.summary += std::to_string(clip.size()) + ' ';
      for (const auto& [scores, runs] : clip) {
        findings.bits.append(reinterpret_cast<const char*>(&scores), sizeof scores);
        for (const Run& run : runs) findings.bits.append(reinterpret_cast<const char*>(&run), sizeof run);
      }
    }
  } catch (const NonFiniteLogits& error) {
    findings.summary = error.what();
  }
  return findings;
}

}  // namespace

int main(int, char** arguments) {
  const std::string folder = arguments[1];
  const Settings settings = read_settings(folder + "/settings");
  const Pieces pieces(lines_of(std::ifstream(folder + "/pieces")), u32(settings.at("blank")));
  const Hotwords hotwords(lines_of(std::ifstream(folder + "/hotwords")));
  const std::unique_ptr<Lexicon> lexicon = read_lexicon(folder + "/lm.arpa");
  const Request request{pieces, lexicon.get(), &hotwords, options_of(settings)};

  Batch batch{{}, i64(settings.at("frame_bytes")), int(pieces.tokens()), Format(int(settings.at("format")))};
  std::deque<std::vector<char>> clips;
  while (clips.size() < settings.at("clips")) {
    const std::vector<char>& logits = clips.emplace_back(read_bytes(folder + "/clip" + std::to_string(clips.size())));
    batch.clips.push_back({logits.data(), u32(logits.size() / batch.frame_bytes)});
  }

  EmulatedDevice device(u32(settings.at("threads")), u32(settings.at("shared_bytes")));
  const Findings expected = findings_of([&] { return search_on_cpu(request, batch, 4); });
  const Findings found = findings_of([&] { return search_on_device(request, batch, device); });
  std::cout << found.summary << '\n';
  if (found.summary == expected.summary && found.bits == expected.bits) return 0;
  std::cerr << "the results differ from the C++ back end's: " << expected.summary << '\n';
  return 1;
}
